"""What the convolution kernels share: launching over named refs, and the epilogue."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn.formulas.convolution import Convolution
from jbn.formulas.geometry import PRODUCTS
from jbn.formulas.sweep import Values
from jbn.kernels import substitutes

Refs = dict[str, Any]

_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    reduction_scratch_bytes=8192,
    # `commit_smem` and `wait_smem_to_gmem` are the barriers that the kernels need.
    unsafe_no_auto_barriers=True,
    approx_math=True,
)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    """Splits a flat index into one for each of `sizes`; the last changes fastest."""
    found = []
    for size in reversed(sizes[1:]):
        found.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return [index, *reversed(found)]


def fetch(source: Any, destination: Any, barrier: Any) -> None:
    """Starts a copy to shared memory. What lies outside the tensor arrives as zeros."""
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def epilogue(convolution: Convolution, product: Array, tensors: Values, channel: Values) -> Values:
    """The outputs for a tile of the product, in their stored types."""
    values = {PRODUCTS[convolution.direction]: product}
    if convolution.epilogue:
        tensors = {name: tile.astype(jnp.float32) for name, tile in tensors.items()}
        values = substitutes.call(convolution.epilogue, product, tensors, channel)
    return {name: values[name].astype(dtype) for name, dtype in convolution.out_types.items()}


def launch(
    name: str, body: Callable[..., None], grid: Sequence[int], ins: Refs, outs: Refs, scratch: Refs
) -> Refs:
    """Runs `body(indices, ins, outs, scratch)` in one warpgroup for each index of `grid`."""
    groups = (ins, outs, scratch)
    operands, out_types, scratch_types = map(jax.tree.leaves, groups)

    def kernel(*refs: Any) -> None:
        indices = unravel(lax.axis_index("block"), grid)
        body(indices, *jax.tree.unflatten(jax.tree.structure(groups), refs))

    kernel.__name__ = name
    arrays = plgpu.kernel(
        kernel,
        out_type=out_types,
        scratch_types=scratch_types,
        grid=(math.prod(grid),),
        grid_names=("block",),
        compiler_params=_PARAMS,
    )(*operands)
    return dict(jax.tree.unflatten(jax.tree.structure(outs), arrays))
