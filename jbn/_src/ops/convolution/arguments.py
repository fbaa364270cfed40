"""Checks convolution's arguments and brings them to a `Geometry`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jbn._src import checks
from jbn._src.steps.geometry import Geometry, Shape, dimension_numbers, reach

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

_LAYOUTS = {3: ("NWC", "NCW"), 4: ("NHWC", "NCHW"), 5: ("NDHWC", "NCDHW")}
_SAME = ("SAME", "SAME_LOWER")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_below(size: Any, low: int) -> bool:
    return not jax.export.is_symbolic_dim(size) and size < low


def _size(name: str, value: Any, low: int) -> Any:
    if jax.export.is_symbolic_dim(value):
        return value
    if not checks.is_integer(value):
        raise TypeError(f"{name} takes Python ints, got {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    return int(value)


def _each_dimension(name: str, value: Any, count: int) -> Sequence[Any]:
    if not _is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} entries, one a spatial dimension, got {value}")
    return value


def _sizes(name: str, value: Any, count: int, low: int) -> Shape:
    return tuple(_size(name, size, low) for size in _each_dimension(name, value, count))


def shape_of(name: str, value: Any) -> Shape:
    if not _is_sequence(value):
        raise TypeError(f"{name} must be a sequence of ints, got {value!r}")
    return tuple(_size(name, size, 0) for size in value)


def _pairs(padding: Any, count: int) -> tuple[tuple[int, int], ...]:
    """The padding that does not depend on the input's size."""
    if isinstance(padding, str):
        checks.one_of("padding", padding, (*_SAME, "VALID"))
        return ((0, 0),) * count
    entries = _each_dimension("padding", padding, count)
    pairs = [entry if _is_sequence(entry) else (entry, entry) for entry in entries]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must hold ints or (low, high) pairs, got {padding}")
    return tuple((_size("padding", low, 0), _size("padding", high, 0)) for low, high in pairs)


def _precision(precision: Any) -> tuple[lax.Precision, lax.Precision] | None:
    if precision is None:
        # A step is lowered later, when a `default_matmul_precision` block may have ended.
        default = jax.config.jax_default_matmul_precision
        names_an_algorithm = default in lax.DotAlgorithmPreset.__members__  # For dots alone.
        return None if default is None or names_an_algorithm else _precision(default)
    try:
        first, second = precision if _is_sequence(precision) else (precision, precision)
        return lax.Precision(first), lax.Precision(second)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision must be None, a lax.Precision, its name or a pair, got {precision!r}"
        ) from error


@dataclasses.dataclass(frozen=True)
class GeometryArguments:
    """The options that every convolution takes, as the caller gave them."""

    stride: Sizes
    padding: Padding
    dilation: Sizes
    groups: int
    layout: str | None
    precision: lax.PrecisionLike

    def of_input(
        self, shape: Shape, kernel_shape: Shape, names: tuple[str, str] = ("x", "kernel")
    ) -> Geometry:
        """The convolution of an input of this shape. Errors call the two shapes `names`."""
        geometry = self.unfitted(shape, kernel_shape, names)
        per_group = kernel_shape[geometry.dimension_numbers.rhs_spec[1]]
        if geometry.in_channels != per_group * geometry.groups:
            raise ValueError(
                f"{names[0]} {shape} has {geometry.in_channels} channels, but {names[1]} "
                f"{kernel_shape} takes {per_group * geometry.groups}: {per_group} in each of "
                f"groups={geometry.groups}, as {_kernel_layout(geometry)}"
            )
        spans = reach(geometry.window, geometry.dilation)
        if self._is_same:
            kind = str(self.padding)
            pads = lax.padtype_to_pads(geometry.input_space, spans, geometry.stride, kind)
            geometry = dataclasses.replace(geometry, padding=_pairs(pads, len(spans)))
        if any(_is_below(size, 1) for size in (*geometry.input_space, *geometry.output_space)):
            raise ValueError(
                f"{names[0]} {shape} leaves no output: its spatial size is {geometry.input_space} "
                f"with padding {geometry.padding}, and the window {geometry.window} spans {spans} "
                f"at dilation {geometry.dilation}"
            )
        return geometry

    def of_output(self, shape: Shape, kernel_shape: Shape, output_padding: Sizes) -> Geometry:
        """The convolution whose output has this shape, the shape of `conv_transpose`'s `x`."""
        mirror = self.unfitted(shape, kernel_shape, ("x", "kernel"))
        if mirror.in_channels != mirror.out_channels:
            raise ValueError(
                f"x {shape} has {mirror.in_channels} channels, but the transpose of kernel "
                f"{kernel_shape} takes {mirror.out_channels}: out in {_kernel_layout(mirror)}"
            )
        extras = _sizes("output_padding", output_padding, len(mirror.stride), 0)
        if self._is_same and any(extras):
            raise ValueError(f"output_padding must be 0 with {self.padding} padding, got {extras}")
        if any(extra >= step for extra, step in zip(extras, mirror.stride, strict=True)):
            raise ValueError(f"output_padding must be below stride {mirror.stride}, got {extras}")
        spans = reach(mirror.window, mirror.dilation)
        sizes = zip(mirror.input_space, mirror.stride, spans, mirror.padding, extras, strict=True)
        space = tuple(
            size * step if self._is_same else (size - 1) * step + span - sum(pads) + extra
            for size, step, span, pads, extra in sizes
        )
        if any(_is_below(size, 1) for size in (*mirror.input_space, *space)):
            raise ValueError(
                f"x {shape} leaves no output: the window {mirror.window}, stride {mirror.stride} "
                f"and padding {mirror.padding} give the spatial size {space}"
            )
        channels = kernel_shape[mirror.dimension_numbers.rhs_spec[1]] * mirror.groups
        rest = (*space, channels) if mirror.channels_last else (channels, *space)
        return self.of_input((mirror.batch, *rest), kernel_shape)

    @property
    def _is_same(self) -> bool:
        return isinstance(self.padding, str) and self.padding in _SAME

    def unfitted(self, shape: Shape, kernel_shape: Shape, names: tuple[str, str]) -> Geometry:
        """Checks all but the sizes in `shape`, and leaves SAME padding at zero."""
        rank, count = len(shape), len(shape) - 2
        if rank not in _LAYOUTS:
            raise ValueError(
                f"{names[0]} must have rank 3, 4 or 5 (batch, channels and 1 to 3 spatial "
                f"dimensions), got shape {shape}"
            )
        checks.one_of(f"layout for {names[0]} {shape}", self.layout, (None, *_LAYOUTS[rank]))
        geometry = Geometry(
            shape,
            kernel_shape,
            channels_last=self.layout != _LAYOUTS[rank][1],
            stride=_sizes("stride", self.stride, count, 1),
            padding=_pairs(self.padding, count),
            dilation=_sizes("dilation", self.dilation, count, 1),
            groups=_size("groups", self.groups, 1),
            precision=_precision(self.precision),
        )
        if len(kernel_shape) != rank or 0 in kernel_shape:
            raise ValueError(
                f"{names[1]} must have {rank} positive sizes, {_kernel_layout(geometry)}, for "
                f"{names[0]} {shape}, got {kernel_shape}"
            )
        if geometry.out_channels % geometry.groups:
            raise ValueError(
                f"groups must divide the {geometry.out_channels} output channels of {names[1]} "
                f"{kernel_shape}, got {geometry.groups}"
            )
        return geometry


def of_kernel(kernel_shape: Shape, layout: str | None) -> Geometry:
    """A convolution with such a kernel, for what does not depend on the input."""
    given = GeometryArguments(1, "SAME", 1, 1, layout, None)
    inner = given.unfitted(kernel_shape, kernel_shape, ("kernel", "kernel"))
    padding = tuple((0, size - 1) for size in inner.window)
    return dataclasses.replace(inner, input_shape=(1,) * len(kernel_shape), padding=padding)


def of_pooling(
    shape: Shape, window: Sizes, stride: Sizes | None, padding: Padding, layout: str | None
) -> Geometry:
    """The depthwise convolution that has a pooling's sizes."""
    given = GeometryArguments(1, padding, 1, 1, layout, None)
    plain = given.unfitted(shape, (1,) * len(shape), ("x", "window"))
    sizes, channels = _sizes("window", window, len(shape) - 2, 1), plain.in_channels
    given = dataclasses.replace(given, stride=sizes if stride is None else stride, groups=channels)
    kernel_shape = (*sizes, 1, channels) if plain.channels_last else (channels, 1, *sizes)
    geometry = given.of_input(shape, kernel_shape)
    # `plain` leaves out SAME padding, which is always small enough and may be symbolic.
    if any(max(pads) >= size for pads, size in zip(plain.padding, sizes, strict=True)):
        raise ValueError(f"padding must be less than the window {sizes}, got {geometry.padding}")
    return geometry


def _kernel_layout(geometry: Geometry) -> str:
    return "(*window, in/groups, out)" if geometry.channels_last else "(out, in/groups, *window)"


def layout_of(numbers: lax.ConvDimensionNumbers) -> str | None:
    """The name of the layout that lax's `numbers` describe, if jbn has it."""
    rank = len(numbers.lhs_spec)
    for name, channels_last in zip(_LAYOUTS.get(rank, ()), (True, False), strict=False):
        if numbers == dimension_numbers(rank, channels_last):
            return name
    return None


def like_output(name: str, value: Any, geometry: Geometry) -> Array:
    return checks.with_shape(name, value, "the convolution's output", geometry.output_shape)


def vector_of(name: str, value: Any, shape: Shape, axis: int) -> Array:
    """Returns a vector with one value for each channel of a result of this shape."""
    return checks.per_channel(name, value, "the output", shape, (axis,)).reshape(shape[axis])
