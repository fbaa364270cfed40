"""Hand-written gradients that survive every JAX transform.

`jax.custom_vjp` alone refuses forward mode. `with_custom_vjp` restores it: the tangent map is the
transpose of the backward rule, held in a primitive whose own transpose is that rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

FlatFunction = Callable[..., Sequence[jax.Array]]
flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten  # mypy cannot read PyTreeDef.


def primitive_like(name: str, function_of: Callable[..., FlatFunction]) -> Primitive:
    """A primitive that evaluates and differentiates as `function_of(**params)` does."""

    def evaluate(*args: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*args)

    def result_types(*avals: Any, **params: Any) -> list[Any]:
        return jax.make_jaxpr(function_of(**params))(*avals).out_avals

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        moving = [not isinstance(t, ad.Zero) for t in tangents]
        function = _of_some(function_of(**params), primals, moving)
        return jax.jvp(function, _pick(primals, moving), _pick(tangents, moving))

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = jvp
    return primitive


def vmap_over(axis: Any, function: FlatFunction, dims: Sequence[int | None]) -> FlatFunction:
    """`function` mapped over the axis that a batching rule was handed; every result is batched."""
    return jax.vmap(function, tuple(dims), axis_size=axis.size, spmd_axis_name=axis.spmd_name)


def _pick(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [value for value, keep in zip(values, chosen, strict=True) if keep]


def _of_some(f: Callable[..., Any], args: Sequence[Any], free: Sequence[bool]) -> Any:
    """`f` as a function of its `free` arguments, the others fixed at `args`."""

    def partial(*values: Any) -> Any:
        given = iter(values)
        return f(*(next(given) if is_free else a for a, is_free in zip(args, free, strict=True)))

    return partial


# Operands are `saved` values, then tangents. `push(*saved, *tangents)` is linear in the tangents
# and `pull(*saved, *cotangents)` is its transpose.
_linear_p = primitive_like("jbn_linear", lambda push, **_: push)


def _lower_linear(ctx: Any, *args: Any, push: FlatFunction, **_: Any) -> Any:
    return mlir.lower_fun(push, multiple_results=True)(ctx, *args)


def _transpose_linear(
    cotangents: Sequence[Any], *args: Any, pull: FlatFunction, saved: int, **_: Any
) -> list[Any]:
    results = pull(*args[:saved], *map(ad.instantiate_zeros, cotangents))
    pairs = zip(results, args[saved:], strict=True)
    return [None] * saved + [r if ad.is_undefined_primal(t) else None for r, t in pairs]


def _batch_linear(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    push: FlatFunction,
    pull: FlatFunction,
    saved: int,
) -> tuple[Any, list[int | None]]:
    if all(dim is None for dim in dims):
        results = _linear_p.bind(*args, push=push, pull=pull, saved=saved)
        return results, [None] * len(results)

    def batched_pull(*operands: jax.Array) -> list[jax.Array]:
        pull_dims = (*dims[:saved], *[0] * (len(operands) - saved))
        pairs = zip(vmap_over(axis, pull, pull_dims)(*operands), dims[saved:], strict=True)
        return [c.sum(0) if dim is None else jnp.moveaxis(c, 0, dim) for c, dim in pairs]

    results = _linear_p.bind(
        *args, push=vmap_over(axis, push, dims), pull=batched_pull, saved=saved
    )
    return results, [0] * len(results)


mlir.register_lowering(_linear_p, _lower_linear)
ad.primitive_transposes[_linear_p] = _transpose_linear
batching.fancy_primitive_batchers[_linear_p] = _batch_linear


def _batch_together(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None]
) -> tuple[Any, list[int | None]]:
    batched = any(dim is not None for dim in dims)
    if batched:
        args = vmap_over(axis, lambda *values: values, dims)(*args)
    return _together_p.bind(*args), [0 if batched else None] * len(args)


_together_p = primitive_like("jbn_together", lambda: lambda *values: values)
mlir.register_lowering(_together_p, lambda _, *values: values)
batching.fancy_primitive_batchers[_together_p] = _batch_together


def batched_together(tree: Any) -> Any:
    """Under vmap, makes every leaf batched if any is."""
    leaves, structure = flatten(tree)
    return structure.unflatten(_together_p.bind(*leaves))


def _push_forward(vjp: Any, out: Any, tangents: Sequence[jax.Array]) -> Any:
    """Applies the transpose of `vjp`, a pytree from `jax.vjp`, to `tangents`."""
    saved, vjp_tree = flatten(vjp)
    out_leaves, out_tree = flatten(out)
    out_types, split = [jax.typeof(leaf) for leaf in out_leaves], len(saved)

    def pull(*args: jax.Array) -> list[jax.Array]:
        return list(vjp_tree.unflatten(args[:split])(out_tree.unflatten(args[split:])))

    def push(*args: jax.Array) -> list[jax.Array]:
        zeros = [ad.instantiate_zeros(ad.Zero(t)) for t in out_types]
        _, transposed = jax.vjp(functools.partial(pull, *args[:split]), *zeros)
        return list(transposed(list(args[split:])))

    return out_tree.unflatten(_linear_p.bind(*saved, *tangents, push=push, pull=pull, saved=split))


def transposed(
    linear: Callable[[jax.Array], jax.Array],
    shape: tuple[int, ...],
    cotangent: jax.Array,
    *,
    replicated: bool = False,
) -> jax.Array:
    """The transpose of `linear`, a function of an array of `shape`, applied to `cotangent`.

    That array has the cotangent's type and, unless it is `replicated`, its sharding.
    """
    like = jax.typeof(cotangent)
    sharding = like.sharding.update(spec=()) if replicated else like.sharding
    return jax.linear_transpose(linear, like.update(shape=shape, sharding=sharding))(cotangent)[0]


def vary_together(tree: Any, like: Any = ()) -> Any:
    """Under `shard_map`, makes each leaf vary over every axis that any leaf, or `like`, does."""

    def axes(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    everywhere = frozenset().union(*map(axes, jax.tree.leaves((tree, like))))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(everywhere - axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def vary_at_once(vectors: dict[str, jax.Array], like: Any) -> dict[str, jax.Array]:
    """`vary_together` for vectors of one shape, whose gradients then share one all-reduce."""
    varied = vary_together(vectors, like)
    if all(varied[name] is vector for name, vector in vectors.items()):
        return vectors
    stacked = vary_together(jnp.stack(list(vectors.values())), like)
    return dict(zip(vectors, stacked, strict=True))


def as_gradient_of(primal_type: Any, gradient: jax.Array) -> jax.Array:
    """Gives `gradient` the float type and the explicit sharding of its primal."""
    gradient = gradient.astype(primal_type.dtype)
    if jax.typeof(gradient).sharding.spec != primal_type.sharding.spec:
        return jax.reshard(
            gradient, jax.typeof(gradient).sharding.update(spec=primal_type.sharding.spec)
        )
    return gradient


def _moving(function: Callable[[Any], Any], primal: Any, tangent: Any) -> tuple[Any, Any, Any]:
    """`function` of the leaves whose tangent is not zero, those leaves, and their tangents."""
    leaves, tree = flatten(primal)
    dots = tree.flatten_up_to(tangent)
    # A zero tangent that reached a primitive would be kept for the backward pass.
    moving = [not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in dots]
    partial = _of_some(lambda *args: function(tree.unflatten(args)), leaves, moving)
    return partial, _pick(leaves, moving), _pick(dots, moving)


def with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any], *args: Any) -> Any:
    """`fast(*args)`. Where that is differentiated, the equal `plain` runs in its place."""

    def jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        return jax.jvp(*_moving(lambda args: plain(*args), primals[0], tangents[0]))

    function = jax.custom_jvp(lambda args: fast(*args))
    function.defjvp(jvp, symbolic_zeros=True)
    return function(args)


def with_custom_vjp(
    forward: Callable[..., tuple[Any, Any, Any]],
    backward: Callable[[Any, Any], dict[str, jax.Array]],
    inputs: dict[str, jax.Array],
) -> tuple[Any, Any]:
    """Calls a `jax.custom_vjp` function that also has forward mode and higher derivatives.

    Neither rule may hold a collective. Under vmap, every leaf of `out` must be batched as soon as
    one input is, or JAX sums its tangents.

    Args:
        forward: `forward(inputs, saving=...)` returns `(out, aux, saved)`. `aux` has no
            derivative, and `saved` is ignored unless `saving`.
        backward: `backward(saved, cotangent)` returns gradients by their inputs' names. Inputs
            that it leaves out have none.
        inputs: Arrays by name.

    Returns:
        `(out, aux)`.
    """
    inputs = vary_together(inputs)
    types = {name: jax.typeof(value) for name, value in inputs.items()}

    @jax.custom_vjp
    def reversible(inputs: Any) -> tuple[Any, Any]:
        return forward(inputs, saving=False)[:2]

    def forward_rule(inputs: Any) -> tuple[tuple[Any, Any], Any]:
        out, aux, saved = forward(inputs, saving=True)
        return (out, aux), saved

    def backward_rule(saved: Any, cotangents: tuple[Any, Any]) -> tuple[Any]:
        found = backward(saved, cotangents[0])
        return ({k: as_gradient_of(t, found[k]) if k in found else None for k, t in types.items()},)

    def jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
        function, values, dots = _moving(reversible, primals[0], tangents[0])
        out, vjp, aux = jax.vjp(function, *values, has_aux=True)
        out_dot = _push_forward(vjp, out, dots)
        return (out, aux), (out_dot, zero_from_primal(aux, symbolic_zeros=True))

    reversible.defvjp(forward_rule, backward_rule)
    both_modes = jax.custom_jvp(lambda inputs: reversible(inputs))
    both_modes.defjvp(jvp, symbolic_zeros=True)
    return both_modes(inputs)
