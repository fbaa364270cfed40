"""Keeps a NaN or an infinity from spreading through zeros that jbn put among the weights.

Narrow groups, folded pixels and the stem run as dense products with such zeros, and zero times
infinity is NaN. A warpgroup that has seen one computes its tiles again, masking the source for each
run of output channels. On finite data this costs a few instructions a tile.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.conv.boxes import MMA_ROWS
from jbn._src.mosaic.conv.gemm.loads import Loads, Outs
from jbn._src.mosaic.conv.gemm.turn import Turn, as_product
from jbn._src.mosaic.launcher import unravel
from jbn._src.mosaic.pipeline import fetch
from jbn._src.mosaic.tiles import Tile, store
from jbn._src.steps.convolution import Convolution

_PROBED = 8  # Columns. A value that is not finite reaches every column of its row.


class Sparsity(Protocol):
    """Which weights are real, by runs of adjacent input and output channels."""

    @property
    def runs(self) -> tuple[int, int]:
        """The channels in a run, in and out."""

    def connects(self, taps: Sequence[Array], in_run: Array, out_run: Array, /) -> Array: ...


@dataclasses.dataclass(frozen=True)
class BlockDiagonal:
    runs: tuple[int, int]

    def connects(self, taps: Sequence[Array], in_run: Array, out_run: Array) -> Array:
        return in_run == out_run


class Scratch(NamedTuple):
    flags: Any
    barriers: Any

    @classmethod
    def of(cls, warpgroups: int) -> "Scratch":
        flags = plgpu.SMEM((warpgroups, MMA_ROWS), jnp.float32)
        return cls(flags, plgpu.Barrier(num_barriers=warpgroups))


def _zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((MMA_ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def new_probe() -> Array:
    return _zeros(_PROBED)


def probed(probe: Array, product: Array) -> Array:
    """Stays zero for as long as every product is finite."""
    own = product[:, :_PROBED]
    return probe + (own - own)


def _is_tripped(probe: Array, loads: Loads) -> Array:
    flags = loads.scratch.repair.flags
    store(flags.at[loads.warpgroup], jnp.where(probe == 0, 0.0, 1.0).sum(1))
    plgpu.commit_smem()
    row = Tile.row(MMA_ROWS)
    return row.across(0, 1).sum(row.load(flags.at[pl.ds(loads.warpgroup, 1)])) > 0


def _exact_product(turn: Turn, chunk: Array, sparsity: Sparsity) -> tuple[Array, Any]:
    """A chunk of the product, and the epilogue's tensors. All pass through the output's buffer."""
    loads, width, partition = turn.loads, turn.width, turn.loads.partition
    buffer, own, shape = loads.scratch.out, loads.warpgroup, (MMA_ROWS, turn.width)
    masked, slot = loads.scratch.source.slots[0], loads.source.first_slot  # The ring is idle.
    direction = -1 if partition.backward else 1
    source_run, product_run = map(jnp.int32, sparsity.runs[::direction])
    columns = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)
    start = (loads.first_chunk + chunk) * width

    def copy(source: Any, destination: Any) -> None:
        plgpu.wait_smem_to_gmem(0)
        plgpu.commit_smem()
        fetch(source, destination, loads.scratch.repair.barriers.at[own])
        plgpu.barrier_wait(loads.scratch.repair.barriers.at[own])

    def load(source: Any) -> Array:
        copy(source, buffer.box(own))
        return as_product(buffer.arrived(own)).astype(jnp.float32)

    def add_chunk(index: Array, product: Array) -> Array:
        window, taps = loads.source_window(turn.number, index), partition.locate(index)[0]
        source = load(window.of(loads.ins.source))
        copy(loads.weights(index, loads.first_chunk + chunk, 1), buffer.matrix(own))
        weights = buffer.matrix(own).transpose((1, 0)) if partition.backward else buffer.matrix(own)

        def add_run(run: Array, product: Array) -> Array:
            runs = lax.div(columns + window.chunk * width, source_run), 0 * columns + run
            is_read = sparsity.connects(unravel(taps, partition.window), *runs[::direction])

            masked.write(slot, jnp.where(is_read, source, 0.0).astype(weights.dtype))
            plgpu.commit_smem()

            def multiply(accumulator: Any) -> Array:
                plgpu.wgmma(accumulator, masked.matrix(slot).at[:MMA_ROWS], weights)
                return accumulator[...]

            part = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
            plgpu.commit_smem()  # Every warp has then read the masked source.
            return product + jnp.where(lax.div(columns + start, product_run) == run, part, 0.0)

        first, last = (lax.div(start + at, product_run) for at in (0, width - 1))
        return lax.fori_loop(first, last + 1, add_run, product)

    product = lax.fori_loop(*partition.chunks_of(turn.phase), add_chunk, _zeros(width))
    window = loads.product_window(turn.number, turn.phase, chunk)
    return product, jax.tree.map(lambda ref: load(window.of(ref)), loads.ins.tensors)


def run(step: Convolution, loads: Loads, outs: Outs, sparsity: Sparsity, probe: Array) -> None:
    """Comes after a warpgroup's last turn."""
    phases, span = loads.config.work.phases, loads.config.span

    @pl.when(_is_tripped(probe, loads))
    def _() -> None:
        @pl.loop(jnp.int32(0), loads.turns * phases * span)
        def _(index: Any) -> None:
            number, phase, chunk = unravel(index, (0, phases, span))
            turn = Turn.of(step, loads, outs, number, phase)
            turn.store(chunk, *_exact_product(turn, chunk, sparsity))
