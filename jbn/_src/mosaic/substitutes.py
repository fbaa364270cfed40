"""Lets kernels trace ordinary `jax.numpy` formulas, by replacing some operations.

Mosaic GPU cannot lower most of these. It has `tanh` only slow or coarse, and divides slowly.
All stay within about 1e-6 on the GPU's approximate `exp2`, `log2` and `rsqrt`.
float64 has no such instructions, and gets `EXACT_SUBSTITUTES`. Only primitives are replaced,
each on its whole domain, so a user's own activation keeps its meaning.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, jaxprs_in_params

from jbn._src.mosaic.target import require
from jbn.activations import Activation

# A least-squares fit of log(exp(z * z) * erfc(z) / t) in t = 2 / (2 + z), for z in [0, 11].
# Its error, which is the relative error of erfc, is below 1e-6.
_ERFC_SERIES = (
    -1.26519138, 0.992922007, 0.439927049, -0.239692599, 0.862726328,
    -1.79914206, 1.49187883, -0.563989465, 0.0805611313,
)  # fmt: skip
_ERFC_FRACTIONS = 24  # Enough for 1e-14, from 2 on.
_EXPM1_SERIES = (1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720)
_LOG1P_SERIES = (1.0, -1 / 2, 1 / 3, -1 / 4, 1 / 5, -1 / 6, 1 / 7)


def _polynomial(series: Sequence[float], x: Array) -> Array:
    total = x * series[-1] + series[-2]
    return functools.reduce(lambda total, term: total * x + term, series[-3::-1], total)


def _reciprocal(positive: Array) -> Array:
    return jnp.square(lax.rsqrt(positive))


def _expm1(x: Array, near: float = 0.25) -> Array:
    return jnp.where(jnp.abs(x) < near, x * _polynomial(_EXPM1_SERIES, x), jnp.exp(x) - 1)


def _log1p(x: Array, near: float = 0.125) -> Array:
    return jnp.where(jnp.abs(x) < near, x * _polynomial(_LOG1P_SERIES, x), jnp.log(1 + x))


def _tanh(x: Array) -> Array:
    tail = _expm1(-2 * jnp.abs(x))
    negated = tail * _reciprocal(2 + tail)
    return jnp.where(x < 0, negated, -negated)


def _erfc(x: Array) -> Array:
    t = _reciprocal(1 + jnp.abs(x) * 0.5)
    tail = t * jnp.exp(_polynomial(_ERFC_SERIES, t) - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _pow(base: Array, exponent: Any) -> Array:
    if isinstance(exponent, jax.core.Tracer):
        exponent = exponent.astype(jnp.result_type(base))
        is_whole, is_odd = (jnp.round(e) == e for e in (exponent, (exponent - 1) * 0.5))
        size = jnp.where((exponent == 0) | (jnp.abs(base) == 1), 1.0, _raised(base, exponent))
        return jnp.where(
            base < 0, jnp.where(is_whole, jnp.where(is_odd, -size, size), jnp.nan), size
        )
    exponent = float(exponent)
    if exponent in (0, 1, 2, 3, 4):
        return functools.reduce(jnp.multiply, [base] * int(exponent), jnp.ones_like(base))
    size = _raised(base, exponent)
    if not exponent.is_integer():
        return jnp.where(base < 0, jnp.nan, size)
    return jnp.where(base < 0, -size, size) if exponent % 2 else size


def _raised(base: Array, exponent: Any) -> Array:
    return lax.exp2(jnp.log2(jnp.abs(base)) * exponent)


def _max(a: Array, b: Any) -> Array:
    """As a select, a ReLU folds into the conversion to half precision."""
    is_zero = not isinstance(b, jax.core.Tracer) and b == 0
    return jnp.where(a <= 0, 0.0, a) if is_zero else lax.max(a, b)


SUBSTITUTES: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "erfc": _erfc,
    "expm1": _expm1,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "logistic": lambda x: _reciprocal(1 + jnp.exp(-x)),
    "max": _max,
    "pow": _pow,
    "stop_gradient": lambda x: x,
    "tanh": _tanh,
}


def _exact_erfc(x: Array) -> Array:
    """In the tail, where `erf` cancels, by the even part of Laplace's continued fraction."""
    z = jnp.minimum(x, 30.0)
    numerator, denominator = jnp.ones_like(z), jnp.zeros_like(z)
    for n in reversed(range(_ERFC_FRACTIONS)):
        term = (z * z + (2 * n + 0.5)) * numerator - (n + 0.5) * (n + 1) * denominator
        numerator, denominator = term, numerator
    tail = jnp.exp(-z * z) * z * denominator / (numerator * math.sqrt(math.pi))
    return jnp.where(x > 2, tail, 1 - lax.erf(x))


EXACT_SUBSTITUTES: dict[str, Callable[..., Array]] = SUBSTITUTES | {
    "erfc": _exact_erfc,
    "expm1": functools.partial(_expm1, near=2**-7),
    "log1p": functools.partial(_log1p, near=2**-7),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "tanh": jnp.tanh,
}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
_ELEMENTWISE = """abs add and broadcast_in_dim clamp convert_element_type cos div eq erf exp exp2
    ge gt integer_pow le log lt min mul ne neg not or round rsqrt select_n sign sin sqrt square sub
    xor"""
_LOWERABLE = {*_CALLS, *SUBSTITUTES, *_ELEMENTWISE.split()}


def users_activations(value: Any) -> list[Activation]:
    """Those that jbn does not define, anywhere inside a step or a kernel."""
    if isinstance(value, Activation):
        return [] if type(value).__module__.startswith("jbn.") else [value]
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return (
        [f for part in value for f in users_activations(part)] if isinstance(value, tuple) else []
    )


def _primitives(jaxpr: Any) -> set[str]:
    inner = (_primitives(j) for e in jaxpr.eqns for j in jaxprs_in_params(e.params))
    return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner)


def require_lowerable(step: Any) -> None:
    """A tile is not the tensor, so a user's activation must be elementwise as well as lowerable."""
    x = jax.ShapeDtypeStruct((2, 2), jnp.float32)
    for f in users_activations(step):
        traced = jax.make_jaxpr(lambda x, f=f: (f.value(x), f.pull(x, x)))(x)
        lacking = sorted(_primitives(traced.jaxpr) - _LOWERABLE) + ["an array"] * bool(
            traced.consts
        )
        require(not lacking, f"{type(f).__name__} uses {', '.join(lacking)}, which kernels lack")


def _evaluate(closed: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read(equation.invars)
        dtype = equation.invars[0].aval.dtype if operands else jnp.dtype(bool)
        if primitive.name in SUBSTITUTES and jnp.issubdtype(dtype, jnp.floating):
            substitute = (EXACT_SUBSTITUTES if dtype == jnp.float64 else SUBSTITUTES)[
                primitive.name
            ]
            if dtype.itemsize < 4:
                operands = [jnp.asarray(operand, jnp.float32) for operand in operands]
            results = [substitute(*operands).astype(equation.outvars[0].aval.dtype)]
        elif primitive.name in _CALLS:
            inner = equation.params["jaxpr" if primitive.name == "jit" else "call_jaxpr"]
            results = _evaluate(inner, operands)
        else:
            result = primitive.bind(*operands, **equation.params)
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def call(formula: Callable[..., Any], *args: Any) -> Any:
    """`formula(*args)` on pytrees of float32 or float64 arrays, with the substitutes in place."""
    closed, shapes = jax.make_jaxpr(formula, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(closed, jax.tree.leaves(args)))
