"""A stride-2 convolution of an image with few channels, as a stride-1 one over 2x2 blocks.

cuDNN leaves the tensor cores nearly idle on three channels. A block of four pixels has enough.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

MOST_CHANNELS = 4


def _in_blocks(array: Array, first: int, front: Sequence[int]) -> Array:
    """Moves 2x2 blocks of axes `first` and the next, after `front` zeros, into the third."""
    before, after = array.shape[:first], array.shape[first + 3 :]
    widths = [(0, 0)] * array.ndim
    # An even number of channels makes a block a multiple of eight.
    for axis, low in enumerate((*front, 0), first):
        widths[axis] = (low, (low + array.shape[axis]) % 2)
    array = jnp.pad(array, widths)
    height, width, channels = array.shape[first : first + 3]
    array = array.reshape(*before, height // 2, 2, width // 2, 2, channels, *after)
    array = array.swapaxes(first + 1, first + 2)
    return array.reshape(*before, height // 2, width // 2, 4 * channels, *after)


def convolve(
    x: Array,
    kernel: Array,
    padding: Sequence[tuple[int, int]],
    precision: lax.PrecisionLike = None,
) -> Array:
    """The stride-2 convolution of NHWC `x` with an HWIO `kernel`."""
    # After odd padding a window starts inside a block, so it gains a zero tap in front.
    blocks, taps = _in_blocks(x, 1, (0, 0)), _in_blocks(kernel, 0, [low % 2 for low, _ in padding])
    block_padding = []
    for axis, (low, high) in enumerate(padding):
        steps = (low + x.shape[axis + 1] + high - kernel.shape[axis]) // 2
        front = (low + 1) // 2
        block_padding.append((front, steps + taps.shape[axis] - blocks.shape[axis + 1] - front))
    return lax.conv_general_dilated(
        blocks,
        taps,
        (1, 1),
        block_padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision,
    )
