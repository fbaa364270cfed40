"""Merges the totals of a block's threads into one for each channel, and shares what follows.

Totals pass through shared memory into a layout whose reductions need only a warp's shuffles.
Mosaic's reductions across warps are slower, and share one scratch buffer among warpgroups.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.launcher import CLUSTER_AXIS
from jbn._src.mosaic.norm.grid import Grid
from jbn._src.mosaic.tiles import LANES, WARPS, Tile, power_of_two_below, power_of_two_in, store
from jbn._src.steps.reduce_map import Across, Reduction, State

Then = Callable[[State], list[Array]]


def _synchronize_cluster(order: Literal["release", "relaxed"]) -> None:
    """Pallas's cluster barrier does not order one block's writes before another's reads."""

    @plgpu.inline_mgpu()
    def barrier(_: Any) -> None:
        both = f"barrier.cluster.arrive.{order}.aligned; barrier.cluster.wait.aligned;"
        mgpu.utils.inline_ptx(both, has_side_effects=True)

    barrier()


def _synchronize(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


class Exchange(NamedTuple):
    """Shared memory for the totals and for the results that a map needs, each with its barrier."""

    totals: Any = None
    reduced: Any = None
    results: Any = None
    finished: Any = None


@dataclasses.dataclass
class _Merger:
    """One warpgroup's part in merging a strip."""

    reduction: Reduction
    grid: Grid
    strip: Array
    warpgroup: Array
    scratch: Exchange

    def _merge(self, states: Sequence[State], across: Across) -> State:
        return list(
            substitutes.call(functools.partial(self.reduction.merge, across=across), states)
        )

    @property
    def _own_rows(self) -> Any:
        return pl.ds(self.warpgroup * self.grid.tile.rows, self.grid.tile.rows)

    def load(self, vector: Any) -> Array:
        """This warpgroup's channels of a per-channel input."""
        return self.grid.channel_values(vector, self.strip)

    def leave(self) -> None:
        """Comes last in the kernel."""


class ColumnMerger(_Merger):
    """Each warpgroup merges and finishes a slice of the strip's columns."""

    @staticmethod
    def exchange(grid: Grid, fields: int, shared: int) -> Exchange:
        tile, barrier = grid.tile, plgpu.Barrier(num_arrivals=grid.warpgroups)
        padded = tile.columns + 4  # Puts adjacent rows in different banks.
        totals = plgpu.SMEM((fields, grid.warpgroups * tile.rows, padded), grid.matrix.wide)
        if not shared:
            return Exchange(totals, barrier)
        return Exchange(
            totals, barrier, plgpu.SMEM((shared, tile.columns), grid.matrix.wide), barrier
        )

    @property
    def _slices(self) -> int:
        return power_of_two_below(min(self.grid.warpgroups, self.grid.tile.columns // WARPS))

    @functools.cached_property
    def _tile(self) -> Tile:
        rows = self.grid.warpgroups * self.grid.tile.rows
        columns = self.grid.tile.columns // self._slices
        warps = WARPS if columns >= WARPS else 1
        across = min(columns // warps, LANES)
        down = min(LANES // across, power_of_two_in(rows))
        return Tile((down, across), (1, warps), columns // (warps * across), (rows // down, 1))

    def _slice(self, start: Array | int) -> Any:
        # Warpgroups without a slice load another's inputs, and use none of them.
        number = self.warpgroup & (self._slices - 1)
        return pl.ds(start + number * self._tile.columns, self._tile.columns)

    def load(self, vector: Any) -> Array:
        return self._tile.load(vector.at[self._slice(self.strip)])

    def store(self, vector: Any, value: Array) -> None:
        store(vector.at[self._slice(self.strip)], value)

    def store_partial(self, partials: Any, part: Array, value: Array) -> None:
        self.store(partials.at[part, 0, 0], value)

    def publish(self, state: State) -> None:
        for field, total in enumerate(state):
            store(self.scratch.totals.at[field, self._own_rows, : self.grid.tile.columns], total)

    def finish(self, then: Then, tile: Tile) -> list[Array]:
        """Calls `then` on the merged totals, and returns its results for `tile`."""
        _synchronize(self.scratch.reduced)
        shared = range(0 if self.scratch.results is None else self.scratch.results.shape[0])

        @pl.when(self.warpgroup < self._slices)
        def _() -> None:
            totals = self.scratch.totals.at[:, :, self._slice(0)]
            state = [self._tile.load(totals.at[field]) for field in range(self.reduction.fields)]
            values = then(self._merge([state], self._tile.across(0)))
            for number in shared:
                store(self.scratch.results.at[number, self._slice(0)], values[number])

        if shared:
            _synchronize(self.scratch.finished)
        return [tile.load(self.scratch.results.at[number]) for number in shared]


class PlaneMerger(_Merger):
    """Every warp merges the plane's totals for itself, from all blocks of its cluster."""

    @staticmethod
    def exchange(grid: Grid, fields: int, shared: int) -> Exchange:
        totals = plgpu.SMEM((fields, 1, grid.warpgroups * grid.tile.rows), grid.matrix.wide)
        barrier = None if grid.clustered else plgpu.Barrier(num_arrivals=grid.warpgroups)
        return Exchange(totals, barrier)

    def store(self, vector: Any, value: Array) -> None:
        pl.when(self.warpgroup == 0)(lambda: store(vector.at[self.strip], value))

    def store_partial(self, partials: Any, part: Array, value: Array) -> None:
        self.store(partials.at[0, 0, :, part], value)

    def publish(self, state: State) -> None:
        assert self.grid.warpgroups == 1 or self.grid.tile.warps[1] == 1
        for field, total in enumerate(self._merge([state], self.grid.tile.across(1))):
            store(self.scratch.totals.at[field, 0, self._own_rows], total)

    def finish(self, then: Then, tile: Tile) -> list[Array]:
        """Calls `then` on the merged totals, and returns its results."""
        grid, blocks = self.grid, [self.scratch.totals]
        if grid.clustered:
            peers = map(jnp.int32, range(grid.parts))
            blocks = [plgpu.cluster_ref(blocks[0], {CLUSTER_AXIS: peer}) for peer in peers]
            _synchronize_cluster("release")
        else:
            _synchronize(self.scratch.reduced)
        row = Tile.row(grid.warpgroups * grid.tile.rows)
        states = [[row.load(ref.at[f]) for f in range(self.reduction.fields)] for ref in blocks]
        return then(self._merge(states, row.across(0, 1)))

    def leave(self) -> None:
        # A block's shared memory goes with it. Only once the others have used what they read
        # there are their loads sure to be over: an earlier arrival can overtake them.
        if self.grid.clustered:
            _synchronize_cluster("relaxed")


class BundleMerger(_Merger):
    """Each of a tile's rows is a plane, whose lanes merge it by shuffles alone."""

    @staticmethod
    def exchange(grid: Grid, fields: int, shared: int) -> Exchange:
        return Exchange()

    def store(self, vector: Any, value: Array) -> None:
        store(vector.at[pl.ds(self.strip, self.grid.tile.rows)], value)

    def publish(self, state: State) -> None:
        self._totals = self._merge([state], self.grid.tile.across(1))

    def finish(self, then: Then, tile: Tile) -> list[Array]:
        """Calls `then` on the merged totals, and returns its results."""
        return then(self._totals)
