"""A stride-2 convolution of an image with few channels, as a stride-1 one over blocks of pixels.

Three channels leave the tensor cores nearly idle. A block of 2 by 8 pixels has 48, and gives four
adjacent outputs at once, so both sides of the matrix product are wide. No pixel is stored twice.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn._src.autodiff import transposed
from jbn._src.steps.geometry import Direction, Geometry, Shape, ceil_div

_MOST_CHANNELS = 4


def is_stem(geometry: Geometry, dtype: Any) -> bool:
    """Whether this is such a convolution, in a type that tensor cores take."""
    return (
        geometry.channels_last
        and (geometry.stride, geometry.dilation, geometry.groups) == ((2, 2), (1, 1), 1)
        and min(geometry.window) > 1
        and jnp.dtype(dtype).itemsize == 2
        and all(isinstance(size, int) for size in geometry.input_shape[1:])
        and geometry.in_channels <= _MOST_CHANNELS
    )


@dataclasses.dataclass(frozen=True)
class Stem:
    """Blocks of 2 by `2 * outputs` pixels, each of which yields `outputs` adjacent ones.

    Each weight has a copy for each of those, so with several, the inner weight gradient must come
    in float32 for its sum to be rounded once.
    """

    geometry: Geometry
    outputs: int

    @property
    def _block(self) -> tuple[int, int, int]:
        """Rows, columns and channels. Tensor cores want their product to be a multiple of 8."""
        channels = self.geometry.in_channels
        return 2, 2 * self.outputs, channels + channels * self.outputs % 2

    @property
    def inner(self) -> Geometry:
        """The convolution over blocks. They hold the padding."""
        geometry, (height, width, channels) = self.geometry, self._block
        rows, columns = geometry.output_space
        down, across = (
            ceil_div(geometry.window[0], height),
            ceil_div(geometry.window[1] + width - 2, width),
        )
        cells = (rows + down - 1, ceil_div(columns, self.outputs) + across - 1)
        return dataclasses.replace(
            geometry,
            input_shape=(geometry.batch, *cells, height * width * channels),
            kernel_shape=(
                down,
                across,
                height * width * channels,
                self.outputs * geometry.out_channels,
            ),
            stride=(1, 1),
            padding=((0, 0), (0, 0)),
        )

    def _in_blocks(self, array: Array, first: int, fronts: Shape, shape: Shape) -> Array:
        """Moves blocks of axis `first` and the next, after `fronts` zeros, into the third."""
        (height, width, channels), (down, across) = self._block, shape[first : first + 2]
        widths = [(0, 0, 0)] * array.ndim
        sizes = zip((*fronts, 0), (down * height, across * width, channels), strict=True)
        for axis, (front, size) in enumerate(sizes, first):
            widths[axis] = (front, size - front - array.shape[axis], 0)
        array = lax.pad(array, jnp.zeros((), array.dtype), widths)
        array = array.reshape(
            *shape[:first], down, height, across, width * channels, *shape[first + 3 :]
        )
        return array.swapaxes(first + 1, first + 2).reshape(shape)

    def _blocks(self, x: Array) -> Array:
        geometry = self.geometry
        fronts = tuple(low for low, _ in geometry.padding)
        # A pixel that no window reads must not meet the zeros among the weights.
        sides = zip(geometry.output_space, geometry.window, fronts, strict=True)
        rows, columns = (max(2 * (size - 1) + window - low, 0) for size, window, low in sides)
        x = x[:, :rows, :columns]
        return self._in_blocks(x, 1, fronts, self.inner.input_shape)

    def _taps(self, kernel: Array) -> Array:
        shape = (*self.inner.kernel_shape[:3], self.geometry.out_channels)
        copies = [self._in_blocks(kernel, 0, (0, 2 * n), shape) for n in range(self.outputs)]
        return jnp.concatenate(copies, axis=3)

    def _pixels(self, y: Array) -> Array:
        y = y.reshape(*y.shape[:2], y.shape[2] * self.outputs, self.geometry.out_channels)
        return y[:, :, : self.geometry.output_space[1]]

    def outputs_in_blocks(self, y: Array) -> Array:
        """A tensor of the output's shape, in that of the `inner` convolution's."""
        return transposed(self._pixels, self.inner.output_shape, y)

    def rearranged(self, direction: Direction, source: Array, other: Array) -> tuple[Array, Array]:
        """The two sides of the `inner` convolution."""
        if direction == "weights":  # The barrier keeps XLA from saving the forward pass's blocks.
            x, dy = lax.optimization_barrier((source, other))
            return self._blocks(x), self.outputs_in_blocks(dy)
        rearrange = self._blocks if direction == "forward" else self.outputs_in_blocks
        return rearrange(source), self._taps(other)

    def restored(self, direction: Direction, product: Array) -> Array:
        """One direction's product, from that of the `inner` convolution."""
        if direction == "forward":
            return self._pixels(product)
        if direction == "data":
            return transposed(self._blocks, self.geometry.input_shape, product)
        return transposed(self._taps, self.geometry.kernel_shape, product, replicated=True)

    @property
    def runs(self) -> tuple[int, int]:
        """How many adjacent inner channels, in and out, belong to one pixel."""
        return self._block[2], self.geometry.out_channels

    def connects(self, taps: Sequence[Array], pixel: Array, output: Array) -> Array:
        """Whether an inner tap's `pixel` of a block lies in the window of its `output`."""
        (height, width, _), (rows, columns) = self._block, self.geometry.window
        row = taps[0] * height + lax.div(pixel, jnp.int32(width))
        column = taps[1] * width + lax.rem(pixel, jnp.int32(width)) - 2 * output
        return (row < rows) & (column >= 0) & (column < columns)
