"""Argument checks that every operation shares. Each error names the argument."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def array(name: str, value: Any) -> jax.Array:
    """Returns `value` as a JAX array."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error


def is_float(dtype: np.dtype) -> bool:
    """Tells whether `dtype` is one of the four float types."""
    return dtype in _FLOATS


def float_array(name: str, value: Any) -> jax.Array:
    """Returns `value` as an array of one of the four float types."""
    result = array(name, value)
    if not is_float(result.dtype):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {result.dtype}")
    return result


def with_shape(name: str, value: Any, owner: str, shape: tuple[int, ...]) -> jax.Array:
    """Returns `value` as a float array that has exactly `shape`, which is that of `owner`."""
    result = float_array(name, value)
    if result.shape != shape:
        raise ValueError(f"{name} must have the shape of {owner}, {shape}, got {result.shape}")
    return result


def shaped_like(name: str, value: Any, other_name: str, other: jax.Array) -> jax.Array:
    """Returns `value` as a float array that has exactly the shape of `other`."""
    return with_shape(name, value, other_name, other.shape)


def per_channel(
    name: str, value: Any, owner: str, shape: tuple[int, ...], axes: tuple[int, ...]
) -> jax.Array:
    """Returns a float array with the sizes of `axes` in `shape`, or its broadcast form."""
    result = float_array(name, value)
    plain = tuple(shape[axis] for axis in axes)
    broadcast = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    if result.shape not in (plain, broadcast):
        raise ValueError(
            f"{name} must have shape {plain} or {broadcast} for {owner} {shape}, got {result.shape}"
        )
    return result


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value`, which must be known at trace time, as a float in [low, high]."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python number, got a traced array; mark it static")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {value}")
    return float(value)


def one_of(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    """Raises unless `value` is among `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def working_type(*dtypes: DTypeLike) -> np.dtype:
    """The type that arithmetic on these types runs in: float32 or wider."""
    return np.dtype(np.float64 if any(np.dtype(d) == np.float64 for d in dtypes) else np.float32)
