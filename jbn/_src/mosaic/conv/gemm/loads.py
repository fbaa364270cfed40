"""Which tiles a warpgroup takes, and how they and its block's weights reach shared memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.conv.boxes import Staged, Window, chunk_of
from jbn._src.mosaic.conv.gemm.config import Config
from jbn._src.mosaic.conv.stencil import Stencil
from jbn._src.mosaic.launcher import Vectors, unravel
from jbn._src.mosaic.pipeline import Copy, Ring, fetch, repeat
from jbn._src.steps.geometry import Shape, ceil_div


class Ins(NamedTuple):
    """The tensors are `by_phase`, and the weights are `[taps, in, out]` in whole chunks."""

    source: Any
    source_vectors: Vectors
    weights: Any
    shortcut: Any
    tensors: Any
    vectors: Vectors


class Outs(NamedTuple):
    """The last two hold each worker's partial sums."""

    stored: Sequence[Any]
    source: Any
    totals: Sequence[Any]
    dkernel: Any


class Buffers(NamedTuple):
    """A ring's slots for each of some tensors, and its barriers."""

    slots: list[Staged]
    barriers: Any


class Scratch(NamedTuple):
    """Each warpgroup has its own part of all but the weights.

    Attributes:
        held: The source after its prologue.
        out: What is on its way to global memory.
        exchange: The product, on its way to the layout of the sums.
    """

    weights: Any
    weights_ready: Any
    weights_read: Any
    source: Buffers
    others: Buffers | None
    held: Any
    out: Staged
    exchange: Any
    repair: Any


def lookup(table: Sequence[int], index: Any) -> Any:
    """`table[index]`, for a traced index."""
    found = jnp.int32(table[0])
    for number, entry in enumerate(table[1:], 1):
        found = jnp.where(index == number, jnp.int32(entry), found)
    return found


@dataclasses.dataclass(frozen=True)
class Partition:
    """Boxes of the product's `cells`, which the warpgroups of `parts` blocks take in turn."""

    config: Config
    stencils: Sequence[Stencil]
    cells: Shape
    box: Shape
    parts: int
    backward: bool
    reverses: bool  # Starts from the end, which the layer before has left in the cache.

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.cells, self.box))

    @property
    def workers(self) -> int:
        return self.parts * self.config.warpgroups

    @property
    def tiles(self) -> int:
        """With those past the end, which warpgroups that share streamed weights must take too."""
        together = self.config.warpgroups if self.config.weights_depth else 1
        return ceil_div(math.prod(self.counts), together) * together

    @property
    def source_box(self) -> Shape:
        return self.box[0], self.box[1] + self.config.work.halo - 1, *self.box[2:]

    @property
    def window(self) -> Shape:
        return tuple(len(stencil.taps) for stencil in self.stencils)

    @property
    def chunks_per_tap(self) -> int:
        return self.config.work.chunks // math.prod(self.window)

    @functools.cached_property
    def _taps_by_phase(self) -> list[list[Any]]:
        every = list(itertools.product(*(stencil.taps for stencil in self.stencils)))
        phases = itertools.product(*(range(stencil.out_step) for stencil in self.stencils))
        return [[t for t in every if tuple(tap.phase for tap in t) == phase] for phase in phases]

    def chunks_of(self, phase: Any) -> tuple[Any, Any]:
        """Where a phase's chunks of the source begin and end, among those of a turn."""
        counts = (len(taps) * self.chunks_per_tap for taps in self._taps_by_phase)
        bounds = [0, *itertools.accumulate(counts)]
        return lookup(bounds[:-1], phase), lookup(bounds[1:], phase)

    def locate(self, index: Array) -> tuple[Array, list[Any], Array]:
        """The tap of one of a turn's chunks, that tap's offsets, and the chunk's number in it."""
        tap, chunk = 0 * index, index
        if math.prod(self.window) > 1:
            tap, chunk = unravel(index, (0, self.chunks_per_tap))
        if self.config.work.phases == 1:
            pairs = zip(self.stencils, unravel(tap, self.window), strict=True)
            return tap, [stencil.offset_of(number) for stencil, number in pairs], chunk
        ordered, number, offsets = list(itertools.chain(*self._taps_by_phase)), 0, []
        for axis, size in enumerate(self.window):
            number = number * size + lookup([taps[axis].number for taps in ordered], tap)
            offsets.append(lookup([taps[axis].offset for taps in ordered], tap))
        return number, offsets, chunk  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class Loads:
    """One warpgroup's. An *item* is a chunk of a tile, numbered over all of its turns."""

    partition: Partition
    part: Array
    first_chunk: Array  # Of the product.
    warpgroup: Array
    ins: Ins
    scratch: Scratch

    @property
    def config(self) -> Config:
        return self.partition.config

    @property
    def number(self) -> Array:
        """Among the workers."""
        if self.config.weights_depth:
            return self.part * self.config.warpgroups + self.warpgroup
        return self.warpgroup * self.partition.parts + self.part  # Spreads a last, partial turn.

    @property
    def turns(self) -> Array:
        tiles, workers = self.partition.tiles, self.partition.workers
        return lax.div(tiles + workers - 1 - self.number, jnp.int32(workers))

    def tile(self, turn: Array) -> Array:
        return turn * self.partition.workers + self.number

    def window(self, turn: Array, chunk: Any, offsets: Sequence[Any] | None = None) -> Window:
        partition, tile = self.partition, self.tile(turn)
        cells = unravel(
            partition.tiles - 1 - tile if partition.reverses else tile, partition.counts
        )
        return Window(partition.box, cells, offsets or [0] * len(partition.stencils), chunk)

    def product_window(self, turn: Array, phase: Any, chunk: Any) -> Window:
        """`chunk` counts from the block's first."""
        strides = [stencil.out_step for stencil in self.partition.stencils]
        phases = unravel(phase, strides) if self.config.work.phases > 1 else None
        return self.window(turn, self.first_chunk + chunk, phases)

    def source_window(self, turn: Array, index: Array) -> Window:
        _, offsets, chunk = self.partition.locate(index)
        return self.window(
            turn, self.first_chunk if self.config.work.is_diagonal else chunk, offsets
        )

    def weights(self, index: Array, first_chunk: Array, span: int) -> Any:
        """In global memory, those of a turn's chunk `index` for `span` chunks of the product."""
        (tap, _, chunk), width = self.partition.locate(index), chunk_of(self.ins.weights.dtype)
        sides = (pl.ds(chunk * width, width), pl.ds(first_chunk * width, span * width))
        return self.ins.weights.at[(tap, *sides[:: -1 if self.partition.backward else 1])]

    def _ring(self, buffers: Buffers, depth: int, per_turn: int, copies: Any) -> Ring:
        """`copies(turn, index, copy_all)` calls `copy_all(window, tensors)`."""

        def start(item: Array, slot: Array, copy: Copy) -> None:
            def copy_all(window: Window, tensors: Any) -> None:
                for ref, staged in zip(jax.tree.leaves(tensors), buffers.slots, strict=True):
                    copy(window.of(ref), staged.box(slot))

            copies(*unravel(item, (0, per_turn)), copy_all)

        return Ring(buffers.barriers, depth, self.turns * per_turn, start, self.warpgroup * depth)

    @property
    def source(self) -> Ring:
        work, ins = self.config.work, self.ins

        def copies(turn: Array, index: Array, copy_all: Any) -> None:
            if work.shortcut:  # Its chunks follow the source's.
                beyond = index - (work.chunks - work.shortcut)
                pl.when(beyond < 0)(lambda: copy_all(self.window(turn, index), ins.source))
                pl.when(beyond >= 0)(lambda: copy_all(self.window(turn, beyond), ins.shortcut))
                return
            window = self.source_window(turn, index)
            if work.halo > 1:
                offsets = [self.partition.stencils[0].first, *window.offsets[1:]]
                window = window._replace(offsets=offsets, extent=self.partition.source_box)
            copy_all(window, ins.source)

        return self._ring(self.scratch.source, self.config.source_depth, work.steps, copies)

    @property
    def others(self) -> Ring | None:
        """The ring of the epilogue's tensors."""
        config = self.config

        def copies(turn: Array, index: Array, copy_all: Any) -> None:
            phase, chunk = (
                unravel(index, (0, config.span)) if config.work.phases > 1 else (0, index)
            )
            copy_all(self.product_window(turn, phase, chunk), self.ins.tensors)

        per_turn, buffers = config.work.phases * config.span, self.scratch.others
        return self._ring(buffers, config.others_depth, per_turn, copies) if buffers else None

    def take_source(self, item: Array) -> Any:
        """Waits for an item, and returns its matrices."""
        slot = self.source.wait(item)
        matrices = [staged.arrived(slot) for staged in self.scratch.source.slots]
        return jax.tree.unflatten(jax.tree.structure(self.ins.source), matrices)

    def take_others(self, item: Array) -> Any:
        if not ((ring := self.others) and self.scratch.others):
            return self.ins.tensors
        slot = ring.wait(item)
        matrices = [staged.arrived(slot) for staged in self.scratch.others.slots]
        return jax.tree.unflatten(jax.tree.structure(self.ins.tensors), matrices)

    @property
    def _streamed_weights(self) -> Ring:
        config, scratch = self.config, self.scratch

        def copies(item: Array, slot: Array, copy: Copy) -> None:
            index = lax.rem(item, jnp.int32(config.work.chunks))
            copy(self.weights(index, self.first_chunk, config.span), scratch.weights.at[slot])

        items = self.turns * config.work.chunks
        return Ring(scratch.weights_ready, config.weights_depth, items, copies)

    def take_weights(self, item: Array, index: Array) -> Any:
        slot = self._streamed_weights.wait(item) if self.config.weights_depth else index
        matrix = self.scratch.weights.at[slot]
        return matrix.transpose((1, 0)) if self.partition.backward else matrix

    def release_weights(self, item: Array) -> None:
        """Follows the end of the item's product."""
        if self.config.weights_depth:
            ring = self._streamed_weights
            read = self.scratch.weights_read.at[ring.slot(item)]
            plgpu.barrier_arrive(read)

            @pl.when(self.warpgroup == 0)
            def _() -> None:
                plgpu.barrier_wait(read)
                ring.release(item)

    def fill(self) -> None:
        """Starts every ring, and waits for weights that stay."""
        config, scratch = self.config, self.scratch

        def hold(index: Array) -> None:
            source = self.weights(index, self.first_chunk, config.span)
            fetch(source, scratch.weights.at[index], scratch.weights_ready.at[0])

        if config.weights_depth:
            pl.when(self.warpgroup == 0)(self._streamed_weights.fill)
        else:
            pl.when(self.warpgroup == 0)(lambda: repeat(hold, config.work.chunks))
        for ring in filter(None, (self.source, self.others)):
            ring.fill()
        if not config.weights_depth:
            plgpu.barrier_wait(scratch.weights_ready.at[0])
