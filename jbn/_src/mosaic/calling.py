"""Calls a Mosaic GPU kernel on pytrees of refs."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

Refs = dict[str, Any]

CLUSTER_AXIS = "part"


def call_kernel(
    name: str,
    body: Callable[..., None],
    ins: Refs,
    outs: Refs,
    scratch: Any,
    blocks: int,
    warpgroups: int,
    *,
    cluster: int | None = None,
    approximates: bool = True,
    **compiler_params: Any,
) -> Refs:
    """Runs `body(ins, outs, scratch)` over the axes "block", "warpgroup" and `CLUSTER_AXIS`.

    Returns arrays of the types in `outs`.
    """
    groups = (ins, outs, scratch)
    operands, out_types, scratch_types = map(jax.tree.leaves, groups)

    def kernel(*refs: Any) -> None:
        body(*jax.tree.unflatten(jax.tree.structure(groups), refs))

    kernel.__name__ = name
    arrays = plgpu.kernel(
        kernel,
        out_type=out_types,
        scratch_types=scratch_types,
        grid=(blocks,),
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
    return dict(jax.tree.unflatten(jax.tree.structure(outs), arrays))
