"""A convolution step: one of three products, then an elementwise epilogue.

`x`, `kernel` and `dy` are the three sides of one trilinear form, and each direction computes one
side from the other two. `run_with_xla` here and the kernels are the two ways to run a step.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn import checks
from jbn.activations import Activation, Identity, Relu
from jbn.formulas import stem
from jbn.formulas.sweep import Values

Shape = tuple[int, ...]
Direction = Literal["forward", "data", "weights"]
Epilogue = Callable[[Array, Values, Values], Values]

OPERANDS: Mapping[Direction, tuple[str, str]] = {
    "forward": ("x", "kernel"),
    "data": ("dy", "kernel"),
    "weights": ("dy", "x"),
}
PRODUCTS: Mapping[Direction, str] = {"forward": "y", "data": "dx", "weights": "dkernel"}


def dimension_numbers(rank: int, channels_last: bool) -> lax.ConvDimensionNumbers:
    """Where a layout keeps (batch, channels, *space), and a kernel's (out, in, *window)."""
    if not channels_last:
        return lax.ConvDimensionNumbers(*[tuple(range(rank))] * 3)
    data = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(data, (rank - 1, rank - 2, *range(rank - 2)), data)


def reach(window: Sequence[int], dilation: Sequence[int]) -> Shape:
    """How many input positions a dilated window spans, in each dimension."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The forward convolution that all three directions belong to.

    Attributes:
        input_shape: `(batch, *space, in)` if `channels_last`, else `(batch, in, *space)`.
        kernel_shape: `(*window, in / groups, out)`, or else `(out, in / groups, *window)`.
        stride: One for each spatial dimension, as is `dilation`.
        padding: Zeros before and after each spatial dimension; never negative.
    """

    input_shape: Shape
    kernel_shape: Shape
    channels_last: bool
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int = 1
    precision: lax.PrecisionLike = None

    @property
    def dimension_numbers(self) -> lax.ConvDimensionNumbers:
        return dimension_numbers(len(self.input_shape), self.channels_last)

    @property
    def channel_axis(self) -> int:
        return self.dimension_numbers.lhs_spec[1]

    @property
    def batch(self) -> int:
        return self.input_shape[0]

    @property
    def in_channels(self) -> int:
        return self.input_shape[self.channel_axis]

    @property
    def out_channels(self) -> int:
        return self.kernel_shape[self.dimension_numbers.rhs_spec[0]]

    @property
    def window(self) -> Shape:
        return tuple(self.kernel_shape[axis] for axis in self.dimension_numbers.rhs_spec[2:])

    @property
    def input_space(self) -> Shape:
        return tuple(self.input_shape[axis] for axis in self.dimension_numbers.lhs_spec[2:])

    @property
    def output_space(self) -> Shape:
        spans = reach(self.window, self.dilation)
        sizes = zip(self.input_space, self.padding, spans, self.stride, strict=True)
        return tuple((size + sum(pads) - span) // step + 1 for size, pads, span, step in sizes)

    @property
    def output_shape(self) -> Shape:
        if self.channels_last:
            return (self.batch, *self.output_space, self.out_channels)
        return (self.batch, self.out_channels, *self.output_space)

    def spread(self, vector: Array) -> Array:
        """One value per channel, shaped to broadcast against the input or the output."""
        others = [axis for axis in range(len(self.input_shape)) if axis != self.channel_axis]
        return jnp.expand_dims(vector, others)

    def describe(self, dtype: Any) -> str:
        """The shapes, and those of stride, dilation and groups that are not 1."""
        words = [f"{dtype}{list(self.input_shape)} * {list(self.kernel_shape)}"]
        given = {"stride": self.stride, "dilation": self.dilation, "groups": (self.groups,)}
        words += [f"{name} {'x'.join(map(str, v))}" for name, v in given.items() if max(v) > 1]
        return " ".join(words)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """What to compute. Its two `OPERANDS` have one float type.

    Attributes:
        epilogue: An elementwise formula from the product, the other tensors and the per-channel
            values, all float32 or wider, to the outputs. `None` outputs the product itself, under
            its name in `PRODUCTS`.
        out_types: The outputs that are stored, and the type of each.
    """

    direction: Direction
    geometry: Geometry
    epilogue: Epilogue | None
    out_types: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class BiasActivation:
    """The epilogue `z = product + bias + residual`, `y = activation(z)`."""

    activation: Activation

    def __call__(self, product: Array, tensors: Values, channel: Values) -> Values:
        z = self._sum(product, tensors, channel)
        return {"y": self.activation.value(z), "z": z}

    def in_own_type(self, product: Array, tensors: Values, channel: Values) -> Values:
        """The same in the form that XLA folds into the cuDNN call, which adds in float32."""
        z = self._sum(product, tensors, channel)
        if self.activation == Identity():
            return {"y": z, "z": z}
        return {"y": jax.nn.relu(z) if self.activation == Relu() else self.activation(z), "z": z}

    @staticmethod
    def _sum(product: Array, tensors: Values, channel: Values) -> Array:
        for term in (channel.get("bias"), tensors.get("residual")):
            product = product if term is None else product + term.astype(product.dtype)
        return product


def convolve_directly(geometry: Geometry, x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=geometry.dimension_numbers,
        feature_group_count=geometry.groups,
        precision=geometry.precision,
    )


def convolve_as_stem(geometry: Geometry, x: Array, kernel: Array) -> Array:
    return stem.convolve(x, kernel, geometry.padding, geometry.precision)


def is_stem(geometry: Geometry, dtype: Any) -> bool:
    """Whether `convolve_as_stem` applies, and is the faster on a GPU."""
    return (
        geometry.channels_last
        and (geometry.stride, geometry.dilation, geometry.groups) == ((2, 2), (1, 1), 1)
        and jnp.dtype(dtype).itemsize == 2
        and all(isinstance(size, int) for size in geometry.input_shape[1:])
        and geometry.in_channels <= stem.MOST_CHANNELS
    )


def product_of(
    convolve: Callable[..., Array],
    direction: Direction,
    geometry: Geometry,
    tensors: Values,
) -> Array:
    """`convolve`, or its transpose in `x` or in `kernel`, in the operands' type."""
    if direction == "forward":
        return convolve(geometry, tensors["x"], tensors["kernel"])
    like = jax.typeof(tensors["dy"])  # Carries the sharding and the varying axes along.
    if direction == "data":
        linear = functools.partial(convolve, geometry, kernel=tensors["kernel"])
        unknown = like.update(shape=geometry.input_shape)
    else:
        linear = functools.partial(convolve, geometry, tensors["x"])
        unknown = like.update(shape=geometry.kernel_shape, sharding=like.sharding.update(spec=()))
    return jax.linear_transpose(linear, unknown)(tensors["dy"])[0]


def run_with_xla(convolution: Convolution, tensors: Values, channel: Values) -> Values:
    """Returns the output tensors, from `lax.conv_general_dilated`."""
    direction, geometry = convolution.direction, convolution.geometry
    operands = {name: tensors[name] for name in OPERANDS[direction]}
    directly, as_stem = (
        functools.partial(product_of, convolve, direction, geometry)
        for convolve in (convolve_directly, convolve_as_stem)
    )
    if is_stem(geometry, tensors[OPERANDS[direction][0]].dtype):
        product = lax.platform_dependent(operands, cuda=as_stem, default=directly)
    else:
        product = directly(operands)

    others = {name: tensor for name, tensor in tensors.items() if name not in operands}
    arguments = (product, others, {name: geometry.spread(v) for name, v in channel.items()})
    if convolution.epilogue is None:
        values = {PRODUCTS[direction]: product}
    elif isinstance(convolution.epilogue, BiasActivation):
        values = convolution.epilogue.in_own_type(*arguments)
    else:
        wide = checks.working_type(product.dtype)
        values = convolution.epilogue(*jax.tree.map(lambda a: a.astype(wide), arguments))
    return {name: values[name].astype(dtype) for name, dtype in convolution.out_types.items()}
