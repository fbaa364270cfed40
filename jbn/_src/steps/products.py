"""A convolution's three products, by `lax`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jbn._src import sharding
from jbn._src.autodiff import transposed
from jbn._src.steps import padding
from jbn._src.steps.geometry import Direction, Geometry
from jbn._src.steps.partitioning import Guard


def by_lax(
    direction: Direction,
    geometry: Geometry,
    source: Array,
    other: Array,
    dtype: DTypeLike,
    *,
    guarded: bool = True,
) -> Array:
    """One direction's product in `dtype`, from two operands of one float type.

    They are `x` and the kernel (forward), `dy` and the kernel (data), or `x` and `dy` (weights).
    A wider result of float16 operands does not pass through float16.
    Unless `guarded`, it holds JAX's own primitives alone.
    """
    if source.dtype == jnp.float16 and jnp.dtype(dtype).itemsize > 2:
        is_sharded = any(sharding.spec_of(source) + sharding.spec_of(other))
        if geometry.is_pointwise and geometry.groups == 1 and not is_sharded:
            return _pointwise(direction, geometry, source, other).astype(dtype)
        # cuDNN has no float32 result for float16 operands, but TF32 holds them exactly.
        geometry = dataclasses.replace(geometry, precision=lax.Precision.HIGH)
        source, other = source.astype(jnp.float32), other.astype(jnp.float32)
    product = functools.partial(_product, direction, geometry)
    guard = Guard("activations" if direction == "weights" else "kernel", geometry.fully_split)
    return (guard(product, source, other) if guarded else product(source, other)).astype(dtype)


def _product(direction: Direction, geometry: Geometry, source: Array, other: Array) -> Array:
    convolve = functools.partial(
        padding.convolve,
        stride=geometry.stride,
        padding=geometry.padding,
        lhs_dilation=(1,) * len(geometry.stride),
        rhs_dilation=geometry.dilation,
        numbers=geometry.dimension_numbers,
        feature_group_count=geometry.groups,
        precision=geometry.precision,
    )
    if direction == "forward":
        return convolve(source, other)
    if direction == "data":
        return transposed(functools.partial(convolve, rhs=other), geometry.input_shape, source)
    linear = functools.partial(convolve, source)
    return transposed(linear, geometry.kernel_shape, other, replicated=True)


def _pointwise(direction: Direction, geometry: Geometry, source: Array, other: Array) -> Array:
    """A matrix product, which takes half-precision operands to a float32 result."""
    product = functools.partial(
        jnp.einsum, precision=geometry.precision, preferred_element_type=jnp.float32
    )
    space = "dhw"[: len(geometry.window)]
    x, y, kernel = f"n{space}i", f"n{space}o", "io"
    if not geometry.channels_last:
        x, y, kernel = f"ni{space}", f"no{space}", "oi"
    if direction == "weights":
        return product(f"{x},{y}->{kernel}", source, other).reshape(geometry.kernel_shape)
    matrix = other.squeeze(geometry.dimension_numbers.rhs_spec[2:])
    given, result = (x, y) if direction == "forward" else (y, x)
    return product(f"{given},{kernel}->{result}", source, matrix)


def corrected(
    original: Callable[[Array, Array], Array], lhs: Array, rhs: Array, *, guarded: bool
) -> Array:
    """`original(lhs, rhs)`, a call of `lax.conv_general_dilated`, kept from XLA's faults."""
    traced = jax.make_jaxpr(original)(lhs, rhs)  # `lax` checks and normalizes the arguments.
    if 0 in (*traced.out_avals[0].shape, *lhs.shape, *rhs.shape):
        return original(lhs, rhs)
    params = traced.eqns[-1].params

    def convolve(lhs: Array, rhs: Array) -> Array:
        return padding.convolve(
            lhs,
            rhs,
            params["window_strides"],
            params["padding"],
            params["lhs_dilation"],
            params["rhs_dilation"],
            params["dimension_numbers"],
            feature_group_count=params["feature_group_count"],
            batch_group_count=params["batch_group_count"],
            precision=params["precision"],
            preferred_element_type=params["preferred_element_type"],
        )

    run = functools.partial(Guard("kernel"), convolve) if guarded else convolve
    return sharding.as_auto(run, original, lhs, rhs)
