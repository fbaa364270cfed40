"""Exchanges a few scalars among the blocks of a cluster, through their shared memory."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn.kernels.grid import Grid
from jbn.kernels.tiles import Tile, store

AXIS = "part"
_LOAD_FROM_BLOCK = """{
    .reg .b32 remote;
    mapa.shared::cluster.u32 remote, $1, $2;
    ld.volatile.shared::cluster.f32 $0, [remote];
}"""


def scratch_types(grid: Grid, scalars: int) -> dict[str, Any]:
    barrier = plgpu.ClusterBarrier(collective_axes=(AXIS,), num_arrivals=grid.warpgroups)
    return {"offered": plgpu.SMEM((scalars,), jnp.float32), "ready": barrier, "done": barrier}


@plgpu.inline_mgpu()
def _warpgroup_barrier(_: Any) -> None:
    mgpu.warpgroup_barrier()


def _synchronize(barrier: Any) -> None:
    _warpgroup_barrier()  # A few threads arrive on a cluster's barrier, for all the others.
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _gather(ref: Any, row: Tile) -> Array:
    """Each lane reads `ref` in another block; `plgpu.cluster_ref` would take a load for each."""
    result_type = plgpu.ShapeDtypeStruct(row.shape, jnp.float32, layout=row.layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), row.layout), return_type=result_type)
    def gather(_: Any, ref: Any, blocks: Any) -> Any:
        block = mgpu.utils.bitcast(blocks.registers.item(), blocks.mlir_dtype)
        value = mgpu.utils.inline_ptx(
            _LOAD_FROM_BLOCK,
            mgpu.utils.memref_ptr(ref),
            block,
            result_types=ref.type.element_type,
            has_side_effects=True,
        )
        return mgpu.FragmentedArray.splat(value, row.shape, row.layout.to_mgpu())

    return gather(ref, row.indices(1))


def exchange(
    scalars: Sequence[Array], row: Tile, warpgroup: Array, scratch: dict[str, Any]
) -> list[Array]:
    """Returns each of the `scalars` of every block, as a `row` with a column for each block."""

    @pl.when(warpgroup == 0)
    def _() -> None:
        for number, scalar in enumerate(scalars):
            store(scratch["offered"].at[number], scalar)

    _synchronize(scratch["ready"])
    return [_gather(scratch["offered"].at[number], row) for number in range(len(scalars))]


def leave(scratch: dict[str, Any]) -> None:
    """Waits for the other blocks, since this one's shared memory goes with it.

    It comes last, when they have used what they read: an earlier arrival can overtake their loads.
    """
    _synchronize(scratch["done"])
