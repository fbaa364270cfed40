"""Padding that XLA computes correctly, in a convolution and in all of its derivatives.

On a CPU, XLA reads out of bounds for negative padding. Each derivative is another convolution whose
padding is a difference of sizes, so ordinary padding can turn negative there. `lax` also refuses
symbolic padding. In such cases the input is padded first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jbn._src.steps.geometry import Shape, reach


class _Axis(NamedTuple):
    """Along one spatial dimension, the extents of the dilated input, window and output."""

    size: int
    span: int
    starts: int
    low: int
    high: int

    @property
    def is_safe(self) -> bool:
        """Whether no derivative, of any order, has negative padding in front."""
        if any(map(jax.export.is_symbolic_dim, self)):
            return False
        shorter, longer = sorted((self.span, self.starts))
        return self.high >= 0 and 0 <= self.low < shorter and self.size + self.low >= longer


def convolve(
    lhs: Array,
    rhs: Array,
    stride: Shape,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    numbers: lax.ConvDimensionNumbers,
    **options: Any,
) -> Array:
    """`lax.conv_general_dilated`, for sizes that leave an output."""
    space = numbers.lhs_spec[2:]
    sizes = reach([lhs.shape[axis] for axis in space], lhs_dilation)
    spans = reach([rhs.shape[axis] for axis in numbers.rhs_spec[2:]], rhs_dilation)
    axes = [
        _Axis(size, span, (size + low + high - span) // step * step + 1, low, high)
        for size, span, step, (low, high) in zip(sizes, spans, stride, padding, strict=True)
    ]
    if not all(axis.is_safe for axis in axes):
        widths = [(0, 0, 0)] * lhs.ndim
        for index, axis, gap in zip(space, axes, lhs_dilation, strict=True):
            # Up to the last window's end: a symbolic remainder would be the derivatives' padding.
            widths[index] = (axis.low, axis.starts + axis.span - 1 - axis.size - axis.low, gap - 1)
        lhs = lax.pad(lhs, np.zeros((), lhs.dtype), widths)
        padding, lhs_dilation = [(0, 0)] * len(space), (1,) * len(space)
    return lax.conv_general_dilated(
        lhs, rhs, stride, padding, lhs_dilation, rhs_dilation, numbers, **options
    )
