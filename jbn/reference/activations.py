"""The activations in float64, written so that autodiff gets kinks, tails and infinities right."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from jbn import activations
from jbn.reference.precision import as_float64

Elementwise = Callable[[jax.Array], jax.Array]
ActivationLike = activations.Activation | str | Elementwise | None

# Beyond this, every gate below is exactly 0 or 1 in float64.
_SATURATED = 1000.0
_BUILT_IN = frozenset(map(type, activations.NAMES.values()))


def activate(activation: ActivationLike, x: ArrayLike) -> jax.Array:
    """Applies an activation in float64.

    Args:
        activation: An instance from `jbn.activations`, its name, None for the identity, or any
            other elementwise function, which is called as it is. Of a subclass, only `value` is
            used, so that its hand-written derivative can be checked.
        x: The input.
    """
    x = as_float64(x)
    if activation is None:
        return x
    if isinstance(activation, str):
        activation = activations.NAMES[activation]
    return jnp.where(jnp.isnan(x), x, _formula(activation)(x))


def _formula(activation: Elementwise) -> Elementwise:
    match activation:
        case activations.Activation() if type(activation) not in _BUILT_IN:
            return activation.value
        case activations.Identity():
            return _identity
        case activations.Sigmoid():
            return _sigmoid
        case activations.Tanh(alpha=alpha, beta=beta):
            return lambda x: beta * _tanh(alpha * x)
        case activations.Relu():
            return _split(jnp.zeros_like, 0, _identity)
        case activations.Softplus():
            return _split(lambda x: jnp.log1p(jnp.exp(x)), 0, lambda x: x + jnp.log1p(jnp.exp(-x)))
        case activations.Abs():
            return _split(jnp.negative, 0, _identity)
        case activations.Power(shift=shift, scale=scale, exponent=exponent):
            power = _split(jnp.zeros_like, 0, lambda base: base ** float(exponent))
            return lambda x: power(shift + scale * x)
        case activations.ClippedRelu(ceiling=ceiling):
            capped = _split(_identity, ceiling, lambda x: jnp.full_like(x, ceiling))
            return _split(lambda x: jnp.full_like(x, min(0, ceiling)), 0, capped)
        case activations.LeakyRelu(slope=slope):
            return _split(lambda x: slope * x, 0, _identity)
        case activations.Elu(alpha=alpha):
            return _split(lambda x: alpha * _expm1(x), 0, _identity)
        case activations.Silu():
            return _gated(_sigmoid)
        case activations.Gelu(approximate=True):
            # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
            return _gated(lambda x: _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
        case activations.Gelu():
            return _gated(lambda x: erfc(-x / math.sqrt(2)) / 2)
        case activations.HardSwish():
            return _split(jnp.zeros_like, -3, _split(lambda x: x * (x + 3) / 6, 3, _identity))
        case _:
            return activation


def _split(left: Elementwise, at: float, right: Elementwise) -> Elementwise:
    """`left` up to and including `at`, so that a kink has the left derivative; then `right`."""

    def piecewise(x: jax.Array) -> jax.Array:
        # Each side sees only its own range: an overflow in the unused one would poison gradients.
        above = x > at
        return jnp.where(above, right(jnp.where(above, x, at + 1)), left(jnp.where(above, at, x)))

    return piecewise


def _gated(gate: Elementwise) -> Elementwise:
    """x * gate(x), with its limits in place of 0 * inf."""
    return _split(jnp.zeros_like, -_SATURATED, _split(lambda x: x * gate(x), _SATURATED, _identity))


def _identity(x: jax.Array) -> jax.Array:
    return x


_sigmoid = _split(lambda x: jnp.exp(x) / (1 + jnp.exp(x)), 0, lambda x: 1 / (1 + jnp.exp(-x)))


def _tanh(x: jax.Array) -> jax.Array:
    # JAX differentiates tanh and expm1 through their results, which rounds the tails away.
    return jnp.where(jnp.abs(x) < 1, jnp.tanh(x), 2 * _sigmoid(2 * x) - 1)


_expm1 = _split(lambda x: jnp.exp(x) - 1, -1, jnp.expm1)
