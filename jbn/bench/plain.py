"""Batch norm and the activations as one would write them in JAX without jbn."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "identity": jax.nn.identity,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "abs": jnp.abs,
    "power": jax.nn.relu,  # What Power's default parameters come to.
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "hard_swish": jax.nn.hard_swish,
}

EPSILON = 1e-5


def normalize(
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None = None,
    *,
    batch_axes: tuple[int, ...],
) -> jax.Array:
    """Batch norm up to its activation, in the parameters' type."""
    spread = partial(jnp.expand_dims, axis=batch_axes)
    z = (x - spread(mean)) * spread(scale * jax.lax.rsqrt(var + EPSILON)) + spread(bias)
    return z if residual is None else z + residual


def silence_kinks(dy: jax.Array, z: jax.Array, activation: str) -> jax.Array:
    """Zeroes `dy` where rounding could move `z` across a jump in the activation's derivative.

    Either side's gradient is right there, so no reference could check it. Times do not change.
    """
    slope = jax.grad(lambda z: ACTIVATIONS[activation](z).sum())
    margin = 2**-5  # Four times bfloat16's spacing at 1.
    jump = jnp.abs(slope(z + margin) - slope(z - margin))
    return jnp.where(jump > 4 * margin, 0, dy)
