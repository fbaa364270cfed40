"""The way into float64."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def as_float64(value: ArrayLike) -> jax.Array:
    """Widens `value`, and refuses to run where JAX would quietly hand back float32."""
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise RuntimeError(
            "jbn.reference computes in float64, but JAX's 64-bit mode is off. Call it inside "
            "`with jax.enable_x64(True):`, placed around any jit, grad or vmap."
        )
    return jnp.asarray(value, jnp.float64)
