"""The sizes of a convolution, and the three directions in which it can be computed."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

Shape = tuple[int, ...]
Direction = Literal["forward", "data", "weights"]


def dimension_numbers(rank: int, channels_last: bool) -> lax.ConvDimensionNumbers:
    """Where a layout keeps (batch, channels, *space), and a kernel's (out, in, *window)."""
    if not channels_last:
        return lax.ConvDimensionNumbers(*[tuple(range(rank))] * 3)
    data = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(data, (rank - 1, rank - 2, *range(rank - 2)), data)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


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
        fully_split: Whether `x` and `dy` are known to be sharded over every axis of their mesh.
    """

    input_shape: Shape
    kernel_shape: Shape
    channels_last: bool
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int = 1
    precision: lax.PrecisionLike = None
    fully_split: bool = False

    @property
    def dimension_numbers(self) -> lax.ConvDimensionNumbers:
        return dimension_numbers(len(self.input_shape), self.channels_last)

    @property
    def lax_parameters(self) -> dict[str, Any]:
        """Those of `lax`'s primitive for this convolution."""
        return {
            "window_strides": self.stride,
            "padding": self.padding,
            "lhs_dilation": (1,) * len(self.stride),
            "rhs_dilation": self.dilation,
            "dimension_numbers": self.dimension_numbers,
            "feature_group_count": self.groups,
            "batch_group_count": 1,
            "precision": self.precision,
        }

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

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads the same input pixel alone."""
        return max(*self.window, *self.stride) == 1 and not any(map(any, self.padding))

    def with_batch(self, batch: int) -> "Geometry":
        return dataclasses.replace(self, input_shape=(batch, *self.input_shape[1:]))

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
