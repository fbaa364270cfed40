"""Hand-written gradients that survive every JAX transform.

`jax.custom_vjp` alone refuses forward mode. `with_custom_vjp` restores it: the tangent map is the
transpose of the backward rule, held in a primitive whose own transpose is that rule.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")
FlatFunction = Callable[..., Sequence[jax.Array]]
flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten  # mypy cannot read PyTreeDef.


def new_primitive(name: str, *, multiple_results: bool = True) -> Primitive:
    """A primitive that runs under jit when it is called eagerly."""

    def evaluate(*args: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*args)

    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(evaluate)
    return primitive


def jvp_of(function: FlatFunction, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The JVP rule of a primitive that computes `function`."""
    moving = [not isinstance(t, ad.Zero) for t in tangents]
    partial = _of_some(function, primals, moving)
    return jax.jvp(partial, _pick(primals, moving), _pick(tangents, moving))


def _pick(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [value for value, keep in zip(values, chosen, strict=True) if keep]


def _of_some(f: Callable[..., Any], args: Sequence[Any], free: Sequence[bool]) -> Any:
    """`f` as a function of its `free` arguments, the others fixed at `args`."""

    def partial(*values: Any) -> Any:
        given = iter(values)
        return f(*(next(given) if is_free else a for a, is_free in zip(args, free, strict=True)))

    return partial


# Operands are `saved` values, then tangents. `push(*saved, *tangents)` is linear in the tangents
# and `pull(*saved, *cotangents)` is its transpose. Known `types` spare a slow trace of `push`.
_linear_p = new_primitive("jbn_linear")


@_linear_p.def_abstract_eval
def _linear_types(*avals: Any, push: FlatFunction, types: Any, **_: Any) -> Sequence[Any]:
    return types or jax.make_jaxpr(push)(*avals).out_avals


def _lower_linear(ctx: Any, *args: Any, push: FlatFunction, **_: Any) -> Any:
    return mlir.lower_fun(push, multiple_results=True)(ctx, *args)


def _transpose_linear(
    cotangents: Sequence[Any], *args: Any, pull: FlatFunction, saved: int, **_: Any
) -> list[Any]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    results = pull(*args[:saved], *map(ad.instantiate_zeros, cotangents))
    pairs = zip(results, args[saved:], strict=True)
    return [None] * saved + [r if ad.is_undefined_primal(t) else None for r, t in pairs]


def _batch_linear(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Any, list[int | None]]:
    if all(dim is None for dim in dims):
        results = _linear_p.bind(*args, **params)
        return results, [None] * len(results)
    saved = params["saved"]
    mapped = functools.partial(jax.vmap, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def pull(*operands: jax.Array) -> list[jax.Array]:
        pull_dims = (*dims[:saved], *[0] * (len(operands) - saved))
        pairs = zip(mapped(params["pull"], pull_dims)(*operands), dims[saved:], strict=True)
        return [c.sum(0) if dim is None else jnp.moveaxis(c, 0, dim) for c, dim in pairs]

    push = mapped(params["push"], tuple(dims))
    results = _linear_p.bind(*args, push=push, pull=pull, saved=saved, types=None)
    return results, [0] * len(results)


mlir.register_lowering(_linear_p, _lower_linear)
ad.primitive_jvps[_linear_p] = lambda primals, tangents, push, **_: jvp_of(push, primals, tangents)
ad.primitive_transposes[_linear_p] = _transpose_linear
batching.fancy_primitive_batchers[_linear_p] = _batch_linear


def batched_with(tree: Tree, vector: jax.Array) -> Tree:
    """Under vmap, makes every leaf batched if `vector` is. XLA folds it away."""
    marker = lax.stop_gradient(vector).sum()
    return jax.tree.map(lambda leaf: jnp.where(True, leaf, marker.astype(leaf.dtype)), tree)


def _push_forward(vjp: Any, out: Any, tangents: Sequence[jax.Array]) -> Any:
    """Applies the transpose of `vjp`, a pytree from `jax.vjp`, to `tangents`."""
    saved, vjp_tree = flatten(vjp)
    out_leaves, out_tree = flatten(out)
    out_types, split = tuple(jax.typeof(leaf).to_tangent_aval() for leaf in out_leaves), len(saved)

    def pull(*args: jax.Array) -> list[jax.Array]:
        return list(vjp_tree.unflatten(args[:split])(out_tree.unflatten(args[split:])))

    def push(*args: jax.Array) -> list[jax.Array]:
        zeros = [ad.instantiate_zeros(ad.Zero(t)) for t in out_types]
        _, transposed = jax.vjp(functools.partial(pull, *args[:split]), *zeros)
        return list(transposed(list(args[split:])))

    dots = _linear_p.bind(*saved, *tangents, push=push, pull=pull, saved=split, types=out_types)
    return out_tree.unflatten(dots)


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


def vary_together(tree: Tree, like: Any = ()) -> Tree:
    """Under `shard_map`, makes each leaf vary over every axis that any leaf, or `like`, does."""

    def axes(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    everywhere = frozenset().union(*map(axes, jax.tree.leaves((tree, like))))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(everywhere - axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def vary_at_once(vectors: Tree, like: Any) -> Tree:
    """`vary_together` for vectors of one shape, whose gradients then share one all-reduce."""
    leaves, structure = flatten(vectors)
    if all(map(operator.is_, vary_together(leaves, like), leaves)):
        return vectors
    return structure.unflatten(jnp.unstack(vary_together(jnp.stack(leaves), like)))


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
    backward: Callable[[Any, Any], Tree],
    inputs: Tree,
    constants: Any = None,
) -> tuple[Any, Any]:
    """Calls a `jax.custom_vjp` function that also has forward mode and higher derivatives.

    Neither rule may hold a collective. Under vmap, every leaf of `out` must be batched as soon as
    one argument is, or JAX sums its tangents.

    Args:
        forward: `forward(inputs, constants, saving=...)` returns `(out, aux, saved)`. `aux` has no
            derivative, and `saved` is ignored unless `saving`.
        backward: `backward(saved, cotangent)` returns the gradients, in the structure of `inputs`.
        inputs: A pytree of float arrays.
        constants: A pytree of arrays that get no gradient, because they have none or because one
            of `inputs` receives it for them. Higher derivatives still see how they move.

    Returns:
        `(out, aux)`.
    """
    inputs, constants = vary_together((inputs, constants))
    types = jax.tree.map(jax.typeof, inputs)

    @jax.custom_vjp
    def reversible(inputs: Tree, constants: Any) -> tuple[Any, Any]:
        return forward(inputs, constants, saving=False)[:2]

    def forward_rule(inputs: Tree, constants: Any) -> tuple[tuple[Any, Any], Any]:
        out, aux, saved = forward(inputs, constants, saving=True)
        return (out, aux), saved

    def backward_rule(saved: Any, cotangents: tuple[Any, Any]) -> tuple[Tree, None]:
        return jax.tree.map(as_gradient_of, types, backward(saved, cotangents[0])), None

    def jvp(primals: tuple[Tree, Any], tangents: tuple[Tree, Any]) -> tuple[Any, Any]:
        function, values, dots = _moving(
            lambda inputs: reversible(inputs, primals[1]), primals[0], tangents[0]
        )
        if not values:
            results = both_modes(*primals)
            return results, zero_from_primal(results, symbolic_zeros=True)
        out, vjp, aux = jax.vjp(function, *values, has_aux=True)
        out_dot = _push_forward(vjp, out, dots)
        return (out, aux), (out_dot, zero_from_primal(aux, symbolic_zeros=True))

    reversible.defvjp(forward_rule, backward_rule)
    both_modes = jax.custom_jvp(lambda inputs, constants: reversible(inputs, constants))
    both_modes.defjvp(jvp, symbolic_zeros=True)
    return both_modes(inputs, constants)
