"""Elementwise activations that batch normalization can fuse.

An instance is called as `f(x)` and has `f.backward(dy, x)`. Half-precision input is worked on in
float32. At a kink the derivative is the one from the left, and NaN in gives NaN out.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jbn._src import checks
from jbn._src.autodiff import with_custom_vjp

# Past this |x| the smooth gates are exactly 0 or 1 even in float64; clipping avoids inf * 0.
_SATURATED = 1e3


@dataclasses.dataclass(frozen=True)
class Activation(abc.ABC):
    """Base class. `value` and `pull` are the formulas, which XLA and the kernels both trace."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is float:
                name = f"{type(self).__name__}'s {field.name}"
                object.__setattr__(self, field.name, checks.number(name, getattr(self, field.name)))

    @abc.abstractmethod
    def value(self, x: Array) -> Array:
        """The activation of `x`, which is float32 or float64."""

    @abc.abstractmethod
    def pull(self, dy: Array, x: Array) -> Array:
        """`dy` times the derivative at `x`, both float32 or both float64."""

    def __call__(self, x: ArrayLike) -> Array:
        """Returns the activation of `x`, in `x`'s type."""
        return _call(self, checks.float_array("x", x))

    def backward(self, dy: ArrayLike, x: ArrayLike) -> Array:
        """Returns `dy` times the derivative at `x`, in `x`'s type."""
        x = checks.float_array("x", x)
        return _backward(self, checks.shaped_like("dy", dy, "x", x), x)


@functools.partial(jax.jit, static_argnums=0)
def _call(activation: Activation, x: Array) -> Array:
    def forward(x: Array, _: None, saving: bool) -> tuple[Array, None, Array]:
        # These round nothing, and XLA folds ReLU into a convolution only in that one's own type.
        is_exact = type(activation) in (Identity, Relu)
        wide = x if is_exact else x.astype(checks.working_type(x.dtype))
        return activation.value(wide).astype(x.dtype), None, x

    return with_custom_vjp(forward, lambda x, dy: _backward(activation, dy, x), x)[0]


@functools.partial(jax.jit, static_argnums=0)
def _backward(activation: Activation, dy: Array, x: Array) -> Array:
    wide = checks.working_type(x.dtype)
    return activation.pull(dy.astype(wide), x.astype(wide)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Gated(Activation):
    """An activation with two slopes, so that one bit of `x` decides its derivative."""

    def gate(self, x: Array) -> Array:
        """Where the slope is 1."""
        return x > 0

    def pull_closed(self, dy: Array) -> Array:
        """`dy` times the slope where the gate is closed."""
        return jnp.zeros_like(dy)

    def pull_gated(self, dy: Array, gate: Array) -> Array:
        """`dy` times the derivative, from the gate alone."""
        return jnp.where(gate, dy, self.pull_closed(dy))

    def pull(self, dy: Array, x: Array) -> Array:
        return self.pull_gated(dy, self.gate(x))


def _sigmoid_and_slope(x: Array) -> tuple[Array, Array]:
    """The logistic function and its derivative, from the tail, where nothing cancels."""
    lower = lax.logistic(-jnp.abs(x))
    upper = 1 - lower
    return jnp.where(x >= 0, upper, lower), lower * upper


def _unsaturated(x: Array) -> Array:
    return jnp.clip(x, -_SATURATED, _SATURATED)


@dataclasses.dataclass(frozen=True)
class Identity(Activation):
    """x"""

    def value(self, x: Array) -> Array:
        return x

    def pull(self, dy: Array, x: Array) -> Array:
        return dy


@dataclasses.dataclass(frozen=True)
class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""

    def value(self, x: Array) -> Array:
        return lax.logistic(x)

    def pull(self, dy: Array, x: Array) -> Array:
        return dy * _sigmoid_and_slope(x)[1]


@dataclasses.dataclass(frozen=True)
class Tanh(Activation):
    """beta * tanh(alpha * x)"""

    alpha: float = 1.0
    beta: float = 1.0

    def value(self, x: Array) -> Array:
        return self.beta * jnp.tanh(self.alpha * x)

    def pull(self, dy: Array, x: Array) -> Array:
        return dy * (4 * self.alpha * self.beta * _sigmoid_and_slope(2 * self.alpha * x)[1])


@dataclasses.dataclass(frozen=True)
class Relu(Gated):
    """max(0, x)"""

    def value(self, x: Array) -> Array:
        return jax.nn.relu(x)


@dataclasses.dataclass(frozen=True)
class Softplus(Activation):
    """log(1 + exp(x))"""

    def value(self, x: Array) -> Array:
        return jnp.where(x < 0, 0.0, x) + jnp.log1p(jnp.exp(-jnp.abs(x)))

    def pull(self, dy: Array, x: Array) -> Array:
        return dy * lax.logistic(x)


@dataclasses.dataclass(frozen=True)
class Abs(Gated):
    """|x|"""

    def value(self, x: Array) -> Array:
        return jnp.where(x > 0, x, 0.0 - x)

    def pull_closed(self, dy: Array) -> Array:
        return -dy


@dataclasses.dataclass(frozen=True)
class Power(Activation):
    """(shift + scale * x) ** exponent, and 0 where the base is not positive"""

    shift: float = 0.0
    scale: float = 1.0
    exponent: float = 1.0

    def _raised(self, x: Array, exponent: float) -> Array:
        base = self.shift + self.scale * x
        return jnp.where(base > 0, jnp.where(base > 0, base, 1.0) ** exponent, jax.nn.relu(base))

    def value(self, x: Array) -> Array:
        return self._raised(x, self.exponent)

    def pull(self, dy: Array, x: Array) -> Array:
        return dy * (self.exponent * self.scale * self._raised(x, self.exponent - 1))


@dataclasses.dataclass(frozen=True)
class ClippedRelu(Gated):
    """min(ceiling, max(0, x))"""

    ceiling: float = 6.0

    def value(self, x: Array) -> Array:
        y = jax.nn.relu(x)
        return jnp.where(y > self.ceiling, self.ceiling, y)

    def gate(self, x: Array) -> Array:
        return (x > 0) & (x <= self.ceiling)


@dataclasses.dataclass(frozen=True)
class LeakyRelu(Gated):
    """x if x > 0, else slope * x"""

    slope: float = 0.01

    def value(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.slope * x)

    def pull_closed(self, dy: Array) -> Array:
        return self.slope * dy


@dataclasses.dataclass(frozen=True)
class Elu(Activation):
    """x if x > 0, else alpha * (exp(x) - 1)"""

    alpha: float = 1.0

    def value(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.alpha * jnp.expm1(jnp.where(x > 0, 0.0, x)))

    def pull(self, dy: Array, x: Array) -> Array:
        return jnp.where(x > 0, dy, dy * (self.alpha * jnp.exp(jnp.where(x > 0, 0.0, x))))


@dataclasses.dataclass(frozen=True)
class Silu(Activation):
    """x * sigmoid(x)"""

    def value(self, x: Array) -> Array:
        return jnp.maximum(x, -_SATURATED) * lax.logistic(x)

    def pull(self, dy: Array, x: Array) -> Array:
        sigmoid, slope = _sigmoid_and_slope(x)
        return dy * (sigmoid + _unsaturated(x) * slope)


@dataclasses.dataclass(frozen=True)
class Gelu(Activation):
    """x * P(N(0, 1) < x), with the tanh approximation of P if `approximate`"""

    approximate: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.approximate, bool):
            raise TypeError(f"Gelu's approximate must be a bool, got {self.approximate!r}")

    # The approximation (1 + tanh(u)) / 2 is sigmoid(2u), which keeps the left tail.
    _LINEAR = math.sqrt(8 / math.pi)
    _CUBIC = 0.044715 * _LINEAR

    def _logit(self, x: Array) -> Array:
        return x * (self._LINEAR + self._CUBIC * (x * x))

    def _probability(self, x: Array) -> Array:
        return (
            lax.logistic(self._logit(x)) if self.approximate else lax.erfc(x * -math.sqrt(0.5)) / 2
        )

    def value(self, x: Array) -> Array:
        return jnp.maximum(x, -_SATURATED) * self._probability(x)

    def pull(self, dy: Array, x: Array) -> Array:
        x = _unsaturated(x)
        if not self.approximate:
            return dy * (self._probability(x) + x * jnp.exp(x * x / -2) / math.sqrt(2 * math.pi))
        probability, slope = _sigmoid_and_slope(self._logit(x))
        return dy * (probability + x * (slope * (self._LINEAR + 3 * self._CUBIC * (x * x))))


@dataclasses.dataclass(frozen=True)
class HardSwish(Activation):
    """x * min(6, max(0, x + 3)) / 6"""

    def value(self, x: Array) -> Array:
        return jnp.where(x > 3, x, jnp.where(x <= -3, 0.0, x * (x + 3) * (1 / 6)))

    def pull(self, dy: Array, x: Array) -> Array:
        return jnp.where(x > 3, dy, jnp.where(x <= -3, 0.0, dy * (x * (1 / 3) + 0.5)))


NAMES: dict[str, Activation] = {
    "identity": Identity(),
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
    "relu": Relu(),
    "softplus": Softplus(),
    "abs": Abs(),
    "power": Power(),
    "relu6": ClippedRelu(),
    "leaky_relu": LeakyRelu(),
    "elu": Elu(),
    "silu": Silu(),
    "gelu": Gelu(),
    "hard_swish": HardSwish(),
}

# JAX's relu6, leaky_relu, hard_swish and abs are left out: their derivative at a kink differs.
_SAME_IN_JAX = ("identity", "sigmoid", "tanh", "relu", "softplus", "elu", "silu", "gelu")

ActivationLike = Activation | str | Callable[[Array], Array] | None


def resolve(activation: Any) -> tuple[Activation, Callable[[Array], Array] | None]:
    """Splits an `activation=` argument into the part that fuses and a callable to apply after."""
    if activation is None:
        return Identity(), None
    if isinstance(activation, Activation):
        return activation, None
    if isinstance(activation, str):
        checks.one_of("activation", activation, tuple(NAMES))
        return NAMES[activation], None
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(
            f"activation must be an instance like Relu(), a name or a function, got {activation!r}"
        )
    for name in _SAME_IN_JAX:
        if activation is getattr(jax.nn, name):
            return NAMES[name], None
    return Identity(), activation


def apply_unfused(function: Callable[[Array], Array] | None, y: Array) -> Array:
    """Applies the callable that `resolve` left over, if any. The result has the type of `y`."""
    if function is None:
        return y
    return checks.shaped_like("activation's result", function(y), "its input", y).astype(y.dtype)
