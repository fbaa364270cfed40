"""Barriers that change no value, and keep XLA from fusing where one platform would lose by it."""

from typing import Any

from jax import Array, lax


def unchanged(values: Any) -> Any:
    return values


def afresh(values: Any) -> Any:
    """Makes a GPU compute again from `values`, where it would store a whole tensor of terms."""
    if values is None:
        return None
    return lax.platform_dependent(values, cuda=lax.optimization_barrier, default=unchanged)


def settled(value: Array) -> Array:
    """Makes a CPU store `value`. It would compute it again inside each loop, and not vectorize."""
    return lax.platform_dependent(value, cpu=lax.optimization_barrier, default=unchanged)
