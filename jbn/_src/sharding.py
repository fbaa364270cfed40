"""Runs an operation on each device's part of a batch that is sharded over Explicit mesh axes.

XLA cannot split a kernel, but inside `shard_map` there is nothing left to split.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each dimension of `x`, the Explicit mesh axes that split it, or `None`."""
    return tuple(jax.typeof(x).sharding.spec)


def splits_examples(x: Array) -> bool:
    """Whether Explicit mesh axes split a dimension of `x` other than the batch."""
    return any(spec_of(x)[1:])


def parts(x: Array, axis: int) -> int:
    """Into how many parts Explicit mesh axes split a dimension of `x`."""
    sizes = jax.typeof(x).sharding.mesh.shape
    return math.prod(sizes[name] for name in jax.tree.leaves(spec_of(x)[axis]))


def is_fully_split(arrays: Sequence[Array], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether `arrays` are split alike over every mesh axis, in a way that divides `shapes`."""
    counts = [parts(arrays[0], axis) for axis in range(arrays[0].ndim)]
    return (
        len(set(map(spec_of, arrays))) == 1
        and math.prod(counts) == jax.typeof(arrays[0]).sharding.mesh.size
        and all(n % count == 0 for shape in shapes for n, count in zip(shape, counts, strict=True))
    )


def mesh_of(*types: Any) -> AbstractMesh:
    """The mesh in context, or else that of the first type with one. It may be empty."""
    meshes = (jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def as_auto(function: Callable[..., Array], like: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)` with Explicit axes left to XLA, and the sharding of `like(*args)`."""
    mesh = mesh_of(*map(jax.typeof, args))
    if not mesh.explicit_axes:
        return function(*args)
    result = NamedSharding(mesh, jax.make_jaxpr(like)(*args).out_avals[0].sharding.spec)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)(*args)


def may_be_split(sharding: NamedSharding) -> bool:
    """Whether a type with this sharding may lie in parts on devices. Auto axes do not tell."""
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    return any(sharding.spec) or any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _placed(tree: Any, batch: NamedSharding | None) -> Any:
    """Each array with its first dimension split as that of `batch`, and otherwise whole."""

    def place(x: Array) -> Array:
        spec = tuple(batch.spec[0] if batch and axis == 0 else None for axis in range(x.ndim))
        if spec_of(x) == spec:
            return x
        return jax.reshard(x, (batch or jax.typeof(x).sharding).update(spec=spec))

    return jax.tree.map(place, tree)


def over_batch(
    function: Callable[[Hashable, Any, Any], tuple[Any, Any]], batched: Any, shared: Any
) -> tuple[Any, Any]:
    """Calls `function(axis_name, batched, shared)` on each device's examples.

    Whatever Explicit axes split, other than the batch, is gathered first.

    Args:
        function: Returns `(batched, shared)` results, and takes its shapes from the arrays it is
            handed. It must merge the shared results over `axis_name`. That is `None` where it gets
            the whole batch: if that is in one part, or the mesh has Auto or Manual axes.
        batched: A pytree of arrays whose first dimension is the batch.
        shared: A pytree of arrays that every device needs whole. Their gradients are summed.
    """
    shared = _placed(shared, None)
    leader = next((x for x in jax.tree.leaves(batched) if spec_of(x)[0]), None)
    if leader is None:
        return function(None, _placed(batched, None), shared)
    batch = jax.typeof(leader).sharding
    if parts(leader, 0) == 1:  # Nothing moves, but a kernel takes no type that names a mesh axis.
        batched, shared = function(None, _placed(batched, None), shared)
        return _placed(batched, batch), shared
    if set(batch.mesh.axis_types) != {AxisType.Explicit}:
        return function(None, _placed(batched, batch), shared)
    specs = (P(batch.spec[0]), P())
    local = functools.partial(function, batch.spec[0])
    mapped = jax.shard_map(local, mesh=batch.mesh, in_specs=specs, out_specs=specs)
    return mapped(_placed(batched, batch), shared)
