"""Launches a Mosaic GPU kernel on pytrees of refs, and hands it per-channel values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.autodiff import Tree, flatten

CLUSTER_AXIS = "part"


def unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    """Splits a flat index into one for each of `sizes`. The last changes fastest, and the first
    size is not used."""
    found = []
    for size in reversed(sizes[1:]):
        found.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return [index, *reversed(found)]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["stacks"], meta_fields=["tree"])
@dataclasses.dataclass(frozen=True)
class Vectors:
    """A pytree of per-channel values, as the rows of some arrays."""

    stacks: list[Any]
    tree: Any

    @classmethod
    def of(cls, vectors: Any, *, tiled: int = 1, repeated: int = 1, multiple: int = 1) -> "Vectors":
        """Each value `repeated`, each vector `tiled`, and then zeros up to a `multiple`."""
        leaves, tree = flatten(vectors)
        rows = [vector.reshape(1, -1) for vector in leaves]
        overhang = -rows[0].size * tiled * repeated % multiple if rows else 0
        if rows and (overhang or tiled * repeated > 1):  # As one stack, they take one launch.
            stack = jnp.concatenate(rows)[:, None, :, None]
            stack = jnp.broadcast_to(stack, (len(rows), tiled, rows[0].size, repeated))
            stack = stack.reshape(len(rows), -1)
            rows = [jnp.pad(stack, ((0, 0), (0, overhang))) if overhang else stack]
        return cls(rows, tree)

    def map(self, load: Callable[[Any], Array]) -> Any:
        """Inside a kernel, the pytree of `load(ref)`."""
        refs = [stack.at[row] for stack in self.stacks for row in range(stack.shape[0])]
        return self.tree.unflatten(map(load, refs))


def launch(
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    ins: Any,
    outs: Tree,
    scratch: Any,
    *,
    warpgroups: int = 1,
    cluster: int | None = None,
    approximates: bool = True,
    **compiler_params: Any,
) -> Tree:
    """Runs `body(block, ins, outs, scratch)` for each `block` of `grid`, in each of its warpgroups.

    Returns arrays of the types in `outs`.
    """
    groups = (ins, outs, scratch)
    operands, out_types, scratch_types = map(jax.tree.leaves, groups)

    def kernel(*refs: Any) -> None:
        block = unravel(lax.axis_index("block"), grid)
        body(block, *jax.tree.unflatten(jax.tree.structure(groups), refs))

    kernel.__name__ = name
    arrays = plgpu.kernel(
        kernel,
        out_type=out_types,
        scratch_types=scratch_types,
        grid=(math.prod(grid),),
        grid_names=("block",),
        cluster=(cluster,) if cluster else (),
        cluster_names=(CLUSTER_AXIS,) if cluster else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # The kernels place their own; `commit_smem` and `wait_smem_to_gmem` are barriers too.
            unsafe_no_auto_barriers=True,
            approx_math=approximates,  # `substitutes` replaces the coarsest instructions.
            **compiler_params,
        ),
    )(*operands)
    return jax.tree.unflatten(jax.tree.structure(outs), arrays)
