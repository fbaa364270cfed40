"""Runs an equation that has a body, such as a scan, with another function for that body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jbn._src.fuse.graph import bind, convolves

Body = Callable[..., tuple[Any, ...]]
BodyOf = Callable[[Any], Body]


def _jit(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    jaxpr = equation.params["jaxpr"]
    fused = jax.make_jaxpr(body_of(jaxpr))(*(var.aval for var in jaxpr.invars))
    return bind(equation.replace(params=equation.params | {"jaxpr": fused}), *args)


def _remat(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    options = {name: equation.params[name] for name in ("prevent_cse", "policy")}
    return jax.checkpoint(body_of(equation.params["jaxpr"]), **options)(*args)


def _shard_map(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    params = equation.params
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    body = body_of(params["jaxpr"])
    return jax.shard_map(body, axis_names=params["newly_manual_axes"], **options)(*args)


def _scan(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    jaxpr = equation.params["jaxpr"]
    body = body_of(jaxpr)

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        """The parameters that give these counts differ between JAX's versions."""
        ranks = ([len(getattr(v.aval, "shape", ())) for v in side] for side in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unstacked(equation.outvars, jaxpr.outvars)
    end = unstacked(equation.invars, jaxpr.invars)

    def step(carry: tuple[Any, ...], xs: tuple[Any, ...]) -> tuple[Any, Any]:
        results = body(*args[: end - carried], *carry, *xs)
        return results[:carried], results[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, tuple(args[end - carried : end]), tuple(args[end:]), **options)
    return *carry, *ys


def _cond(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    return lax.switch(args[0], [body_of(jaxpr) for jaxpr in equation.params["branches"]], *args[1:])


def _while(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    params = equation.params
    first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test, body = body_of(params["cond_jaxpr"]), body_of(params["body_jaxpr"])
    return lax.while_loop(
        lambda carry: test(*args[:first], *carry)[0],
        lambda carry: body(*args[first:end], *carry),
        tuple(args[end:]),
    )


_RUNNERS = {
    "jit": _jit,
    "remat2": _remat,
    "shard_map": _shard_map,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}


def can_enter(equation: Any) -> bool:
    """Whether `equation` holds a convolution, and JAX's public functions can rebuild it."""
    name, params = equation.primitive.name, equation.params
    if name not in _RUNNERS or params.get("differentiated") or params.get("branches_platforms"):
        return False
    is_batched_loop = name == "while" and params["cond_jaxpr"].out_avals[0].shape
    return not is_batched_loop and convolves(equation)


def run_with(equation: Any, body_of: BodyOf, args: Sequence[Any]) -> Sequence[Any]:
    return _RUNNERS[equation.primitive.name](equation, body_of, args)
