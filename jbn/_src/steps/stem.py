"""A stride-2 convolution of an image with few channels, as a stride-1 one over blocks of pixels.

Three channels leave the tensor cores nearly idle. A block of 2 by 8 pixels has 48, and gives four
adjacent outputs at once, so both sides of the matrix product are wide. No pixel is stored twice.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn._src.autodiff import transposed
from jbn._src.steps.geometry import Direction, Geometry, Shape, ceil_div
from jbn._src.steps.sweep import Values

Product = Callable[[Direction, Geometry, Values], Array]

_MOST_CHANNELS = 4


def applies(geometry: Geometry, dtype: Any) -> bool:
    """Whether this is such a convolution, in a type that tensor cores take."""
    return (
        geometry.channels_last
        and (geometry.stride, geometry.dilation, geometry.groups) == ((2, 2), (1, 1), 1)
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
        fronts = tuple(low for low, _ in self.geometry.padding)
        return self._in_blocks(x, 1, fronts, self.inner.input_shape)

    def _taps(self, kernel: Array) -> Array:
        shape = (*self.inner.kernel_shape[:3], self.geometry.out_channels)
        copies = [self._in_blocks(kernel, 0, (0, 2 * n), shape) for n in range(self.outputs)]
        return jnp.concatenate(copies, axis=3)

    def _pixels(self, y: Array) -> Array:
        y = y.reshape(*y.shape[:2], y.shape[2] * self.outputs, self.geometry.out_channels)
        return y[:, :, : self.geometry.output_space[1]]

    def rearranged(self, operands: Values) -> Values:
        """The operands of the `inner` convolution."""
        rearrange: dict[str, Callable[[Array], Array]] = {
            "x": self._blocks,
            "kernel": self._taps,
            "dy": functools.partial(transposed, self._pixels, self.inner.output_shape),
        }
        return {name: rearrange[name](operand) for name, operand in operands.items()}

    def product(self, inner_product: Product, direction: Direction, operands: Values) -> Array:
        """One direction of the convolution, from the same direction of the `inner` one."""
        if direction == "weights":  # Or XLA keeps the forward pass's blocks, a copy of `x`.
            operands = lax.optimization_barrier(operands)
        result = inner_product(direction, self.inner, self.rearranged(operands))
        if direction == "forward":
            return self._pixels(result)
        if direction == "data":
            return transposed(self._blocks, self.geometry.input_shape, result)
        return transposed(self._taps, self.geometry.kernel_shape, result, replicated=True)
