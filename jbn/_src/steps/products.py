"""A convolution's three products, by `lax`."""

import functools

from jax import Array, lax
from jax.typing import DTypeLike

from jbn._src.autodiff import transposed
from jbn._src.steps.geometry import Direction, Geometry


def by_lax(
    direction: Direction, geometry: Geometry, source: Array, other: Array, dtype: DTypeLike
) -> Array:
    """One direction's product in `dtype`, from two operands of one float type.

    They are `x` and the kernel (forward), `dy` and the kernel (data), or `x` and `dy` (weights).
    """
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=geometry.stride,
        padding=geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=geometry.dimension_numbers,
        feature_group_count=geometry.groups,
        precision=geometry.precision,
    )
    if direction == "forward":
        return convolve(source, other).astype(dtype)
    if direction == "data":
        linear = functools.partial(convolve, rhs=other)
        return transposed(linear, geometry.input_shape, source).astype(dtype)
    linear = functools.partial(convolve, source)
    return transposed(linear, geometry.kernel_shape, other, replicated=True).astype(dtype)
