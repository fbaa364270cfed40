"""How a warpgroup's tiles, and its block's weights, arrive in shared memory ahead of their use."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv.boxes import Window
from jbn._src.mosaic.conv.common import fetch, prefill, unravel
from jbn._src.mosaic.conv.persistent.plan import Plan
from jbn._src.mosaic.conv.stencil import Stencil
from jbn._src.mosaic.hardware import CHUNK
from jbn._src.steps.geometry import ceil_div


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Boxes of 64 `cells` of the product, which the warpgroups of `parts` blocks take in turn."""

    plan: Plan
    stencils: Sequence[Stencil]
    cells: tuple[int, ...]
    box: tuple[int, ...]
    parts: int
    backward: bool
    reverses: bool  # Starts from the end, which the layer before has left in the cache.

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.cells, self.box))

    @property
    def workers(self) -> int:
        return self.parts * self.plan.warpgroups

    @property
    def tiles(self) -> int:
        """With those past the end, which warpgroups that share streamed weights must take too."""
        together = self.plan.warpgroups if self.plan.weights_depth else 1
        return ceil_div(math.prod(self.counts), together) * together

    @property
    def source_box(self) -> tuple[int, ...]:
        return self.box[0], self.box[1] + self.plan.work.halo - 1, self.box[2]

    def tap_and_chunk(self, chunk: Array) -> list[Array]:
        taps = math.prod(len(stencil.links) for stencil in self.stencils)
        return (
            unravel(chunk, (0, self.plan.work.chunks // taps)) if taps > 1 else [0 * chunk, chunk]
        )


@dataclasses.dataclass(frozen=True)
class Rings:
    """One warpgroup's. An *item* is a chunk of a tile, numbered over all of its turns.

    The sides are "source" and "others". `first_column` is in chunks.
    """

    tiling: Tiling
    part: Array
    first_column: Array
    warpgroup: Array
    ins: Refs
    scratch: Refs

    @property
    def number(self) -> Array:
        """Among the workers."""
        plan = self.tiling.plan
        if plan.weights_depth:
            return self.part * plan.warpgroups + self.warpgroup
        return self.warpgroup * self.tiling.parts + self.part  # Spreads a last, partial turn.

    @property
    def turns(self) -> Array:
        tiling = self.tiling
        return lax.div(tiling.tiles + tiling.workers - 1 - self.number, jnp.int32(tiling.workers))

    def tile(self, turn: Array) -> Array:
        return turn * self.tiling.workers + self.number

    def window(self, turn: Array, chunk: Any, offsets: Sequence[Any] = (0, 0)) -> Window:
        tile = self.tile(turn)
        cells = unravel(
            self.tiling.tiles - 1 - tile if self.tiling.reverses else tile, self.tiling.counts
        )
        return Window(self.tiling.box, cells, offsets, chunk * CHUNK)

    def _source_window(self, turn: Array, index: Array) -> Window:
        stencils = self.tiling.stencils
        tap, chunk = self.tiling.tap_and_chunk(index)
        taps = zip(stencils, unravel(tap, (0, len(stencils[1].links))), strict=True)
        offsets: list[Any] = [s.links[0].offset + n * s.spacing[1] for s, n in taps]
        if self.tiling.plan.work.halo > 1:
            offsets[0] = stencils[0].first
        return self.window(turn, chunk, offsets)._replace(extent=self.tiling.source_box)

    def _depth(self, side: str) -> int:
        plan = self.tiling.plan
        return plan.source_depth if side == "source" else plan.others_depth

    def _slot(self, side: str, item: Array) -> Array:
        return self.warpgroup * self._depth(side) + lax.rem(item, jnp.int32(self._depth(side)))

    def _start(self, side: str, item: Array) -> None:
        plan, slot = self.tiling.plan, self._slot(side, item)
        turn, chunk = unravel(item, (0, plan.work.steps if side == "source" else plan.span))

        def start(window: Window, tensors: Refs) -> None:
            ready = self.scratch[f"{side} ready"].at[slot]
            for name, ref in tensors.items():
                fetch(window.of(ref), self.scratch[side][name].box(slot), ready)

        @pl.when(turn < self.turns)
        def _() -> None:
            if side == "others":
                start(self.window(turn, self.first_column + chunk), self.ins[side])
            elif plan.work.shortcut:
                beyond = chunk - (plan.work.chunks - plan.work.shortcut)
                pl.when(beyond < 0)(lambda: start(self.window(turn, chunk), self.ins[side]))
                pl.when(beyond >= 0)(lambda: start(self.window(turn, beyond), self.ins["shortcut"]))
            else:
                start(self._source_window(turn, chunk), self.ins[side])

    def take(self, side: str, item: Array) -> Refs:
        """Waits for an item, and returns its matrices."""
        if not self.ins[side]:
            return {}
        slot = self._slot(side, item)
        plgpu.barrier_wait(self.scratch[f"{side} ready"].at[slot])
        return {name: ring.matrix(slot) for name, ring in self.scratch[side].items()}

    def release(self, side: str, item: Array) -> None:
        """Follows a barrier, by which every thread has read the item."""
        if self.ins[side]:
            self._start(side, item + self._depth(side))

    def _weights_slot(self, item: Array) -> Array:
        plan = self.tiling.plan
        return lax.rem(item, jnp.int32(plan.weights_depth or plan.work.chunks))

    def _start_weights(self, item: Array) -> None:
        plan, slot = self.tiling.plan, self._weights_slot(item)
        turn, index = unravel(item, (0, plan.work.chunks))

        @pl.when(turn < self.turns)
        def _() -> None:
            tap, chunk = self.tiling.tap_and_chunk(index)
            sides = (
                pl.ds(chunk * CHUNK, CHUNK),
                pl.ds(self.first_column * CHUNK, plan.span * CHUNK),
            )
            matrix = self.ins["weights"].at[(tap, *sides[:: -1 if self.tiling.backward else 1])]
            ready = self.scratch["weights ready"].at[slot if plan.weights_depth else 0]
            fetch(matrix, self.scratch["weights"].at[slot], ready)

    def take_weights(self, item: Array, chunk: Array) -> Any:
        slot = chunk
        if self.tiling.plan.weights_depth:
            slot = self._weights_slot(item)
            plgpu.barrier_wait(self.scratch["weights ready"].at[slot])
        matrix = self.scratch["weights"].at[slot]
        return matrix.transpose((1, 0)) if self.tiling.backward else matrix

    def release_weights(self, item: Array) -> None:
        """Follows the end of the item's product."""
        if depth := self.tiling.plan.weights_depth:
            read = self.scratch["weights read"].at[self._weights_slot(item)]
            plgpu.barrier_arrive(read)

            @pl.when(self.warpgroup == 0)
            def _() -> None:
                plgpu.barrier_wait(read)
                self._start_weights(item + depth)

    def fill(self) -> None:
        """Starts every ring, and waits for weights that stay."""
        plan = self.tiling.plan
        weights = plan.weights_depth or plan.work.chunks
        pl.when(self.warpgroup == 0)(lambda: prefill(self._start_weights, weights))
        for side in ("source", "others"):
            if self.ins[side]:
                prefill(functools.partial(self._start, side), self._depth(side))
        if not plan.weights_depth:
            plgpu.barrier_wait(self.scratch["weights ready"].at[0])
