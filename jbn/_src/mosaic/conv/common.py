"""What the convolution kernels share: launching, per-channel values, the epilogue and totals."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.calling import Refs, call_kernel
from jbn._src.mosaic.norm import runner
from jbn._src.mosaic.tiles import Tile, store
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.sweep import State, Sums, Values


def unravel(index: Array, sizes: Sequence[int]) -> list[Array]:
    """Splits a flat index into one for each of `sizes`; the last changes fastest."""
    found = []
    for size in reversed(sizes[1:]):
        found.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return [index, *reversed(found)]


def prefill(start: Callable[[Array], None], count: Any) -> None:
    """Calls `start(index)` for the first `count` slots of a ring."""
    # A bound that the compiler cannot see keeps this a loop. Unrolled, a long run of copies
    # spills uniform registers, and with ptxas 13 such a kernel has faulted.
    zero = lax.axis_index("warpgroup") >> 8
    pl.loop(jnp.int32(0), count + zero)(start)


def fetch(source: Any, destination: Any, barrier: Any) -> None:
    """Starts a copy to shared memory. What lies outside the tensor arrives as zeros."""
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["stacks"], meta_fields=["names"])
@dataclasses.dataclass(frozen=True)
class Vectors:
    """Per-channel values, as the rows of some arrays."""

    stacks: list[Any]
    names: tuple[str, ...]

    @classmethod
    def of(cls, channel: Values, multiple: int, repeats: int = 1) -> "Vectors":
        """Each vector `repeats` times over, and zeros up to a `multiple` of channels."""
        rows = [vector.astype(jnp.float32)[None] for vector in channel.values()]
        overhang = -rows[0].size * repeats % multiple if rows else 0
        if rows and (overhang or repeats > 1):  # As one stack, they take one launch.
            rows = [jnp.pad(jnp.tile(jnp.concatenate(rows), repeats), ((0, 0), (0, overhang)))]
        return cls(rows, tuple(channel))

    def items(self) -> list[tuple[str, Any]]:
        """Inside a kernel, each name with its ref."""
        rows = [stack.at[row] for stack in self.stacks for row in range(stack.shape[0])]
        return list(zip(self.names, rows, strict=True))


def widened(tiles: Any) -> Any:
    return jax.tree.map(lambda tile: tile.astype(jnp.float32), tiles)


def results(convolution: Convolution, product: Array, tensors: Values, channel: Values) -> Values:
    """`Convolution.results` for a tile of the product."""
    return substitutes.call(convolution.results, *widened((product, tensors)), channel)


def epilogue(convolution: Convolution, product: Array, tensors: Values, channel: Values) -> Values:
    """The outputs for a tile of the product, in their stored types."""
    values = results(convolution, product, tensors, channel)
    return {name: values[name].astype(dtype) for name, dtype in convolution.stored.items()}


def partial_totals(convolution: Convolution, parts: int, channels: int) -> list[Any]:
    """The types in which `parts` workers each store their state of `convolution.totals`."""
    fields = convolution.reduction.fields if convolution.reduction else 0
    return [jax.ShapeDtypeStruct((parts, channels), jnp.float32)] * fields


def add_totals(
    convolution: Convolution,
    state: State,
    tiles: Sequence[tuple[Values, Array | None]],
    channel: Values,
) -> State:
    reduction = convolution.reduction
    return list(substitutes.call(reduction.add, state, tiles, channel)) if reduction else state


def store_totals(convolution: Convolution, state: State, tile: Tile, refs: Sequence[Any]) -> None:
    """Merges `state` down the rows of its tile."""
    if reduction := convolution.reduction:
        merged = substitutes.call(
            functools.partial(reduction.merge, across=tile.across(0)), [state]
        )
        for ref, total in zip(refs, merged, strict=True):
            store(ref, total)


def finished_totals(convolution: Convolution, partials: Sequence[Array], channels: int) -> Values:
    """The per-channel results, in one more launch."""
    sweep = convolution.totals
    if not (sweep and sweep.finish):
        return {}
    if isinstance(sweep.reduction, Sums):  # XLA needs one launch too, and compiles it sooner.
        return sweep.finish([partial[:, :channels].sum(0) for partial in partials], {})
    found = runner.finish_partials(sweep, partials)
    return {name: vector[:channels] for name, vector in found.items()}


def launch(
    name: str,
    body: Callable[..., None],
    grid: Sequence[int],
    ins: Refs,
    outs: Refs,
    scratch: Refs,
    warpgroups: int = 1,
) -> Refs:
    """Runs `body(indices, ins, outs, scratch)` in each warpgroup of a block, over `grid`."""

    def indexed(*refs: Refs) -> None:
        body(unravel(lax.axis_index("block"), grid), *refs)

    return call_kernel(
        name,
        indexed,
        ins,
        outs,
        scratch,
        math.prod(grid),
        warpgroups,
        reduction_scratch_bytes=8192 if warpgroups == 1 else 0,
    )
