"""Merges the totals of a block's threads into one for each channel, and shares what follows.

Totals pass through shared memory into a layout whose reductions need only a warp's shuffles.
Mosaic's reductions across warps are slower, and share one scratch buffer among warpgroups.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.calling import CLUSTER_AXIS, Refs
from jbn._src.mosaic.norm.grid import Grid
from jbn._src.mosaic.tiles import LANES, WARPS, Tile, power_of_two_below, power_of_two_in, store
from jbn._src.steps.sweep import Across, Reduction, State, Values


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


@dataclasses.dataclass(frozen=True)
class _Merger:
    """One warpgroup's part in merging a strip. `shared` names the results that a map needs."""

    reduction: Reduction
    grid: Grid
    shared: Sequence[str]
    strip: Array
    warpgroup: Array
    scratch: Refs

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
    def scratch_types(grid: Grid, fields: int, shared: int) -> Refs:
        tile, barrier = grid.tile, plgpu.Barrier(num_arrivals=grid.warpgroups)
        padded = tile.columns + 4  # Puts adjacent rows in different banks.
        totals = plgpu.SMEM((fields, grid.warpgroups * tile.rows, padded), grid.matrix.wide)
        results = {
            "results": plgpu.SMEM((shared, tile.columns), grid.matrix.wide),
            "finished": barrier,
        }
        return {"totals": totals, "reduced": barrier} | (results if shared else {})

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
            store(self.scratch["totals"].at[field, self._own_rows, : self.grid.tile.columns], total)

    def finish(self, then: Callable[[State], Values], tile: Tile) -> Values:
        """Calls `then` on the merged totals, and returns its shared results for `tile`."""
        _synchronize(self.scratch["reduced"])

        @pl.when(self.warpgroup < self._slices)
        def _() -> None:
            totals = self.scratch["totals"].at[:, :, self._slice(0)]
            state = [self._tile.load(totals.at[field]) for field in range(self.reduction.fields)]
            values = then(self._merge([state], self._tile.across(0)))
            for number, name in enumerate(self.shared):
                store(self.scratch["results"].at[number, self._slice(0)], values[name])

        if self.shared:
            _synchronize(self.scratch["finished"])
        return {k: tile.load(self.scratch["results"].at[n]) for n, k in enumerate(self.shared)}


class PlaneMerger(_Merger):
    """Every warp merges the plane's totals for itself, from all blocks of its cluster."""

    @staticmethod
    def scratch_types(grid: Grid, fields: int, shared: int) -> Refs:
        totals = plgpu.SMEM((fields, 1, grid.warpgroups * grid.tile.rows), grid.matrix.wide)
        barrier = None if grid.clustered else plgpu.Barrier(num_arrivals=grid.warpgroups)
        return {"totals": totals, "reduced": barrier}

    def store(self, vector: Any, value: Array) -> None:
        pl.when(self.warpgroup == 0)(lambda: store(vector.at[self.strip], value))

    def store_partial(self, partials: Any, part: Array, value: Array) -> None:
        self.store(partials.at[0, 0, :, part], value)

    def publish(self, state: State) -> None:
        assert self.grid.warpgroups == 1 or self.grid.tile.warps[1] == 1
        for field, total in enumerate(self._merge([state], self.grid.tile.across(1))):
            store(self.scratch["totals"].at[field, 0, self._own_rows], total)

    def finish(self, then: Callable[[State], Values], tile: Tile) -> Values:
        """Calls `then` on the merged totals, and returns its shared results."""
        grid, blocks = self.grid, [self.scratch["totals"]]
        if grid.clustered:
            peers = map(jnp.int32, range(grid.parts))
            blocks = [plgpu.cluster_ref(blocks[0], {CLUSTER_AXIS: peer}) for peer in peers]
            _synchronize_cluster("release")
        else:
            _synchronize(self.scratch["reduced"])
        row = Tile.row(grid.warpgroups * grid.tile.rows)
        states = [[row.load(ref.at[f]) for f in range(self.reduction.fields)] for ref in blocks]
        values = then(self._merge(states, row.across(0, 1)))
        return {name: values[name] for name in self.shared}

    def leave(self) -> None:
        # A block's shared memory goes with it. Only once the others have used what they read
        # there are their loads sure to be over: an earlier arrival can overtake them.
        if self.grid.clustered:
            _synchronize_cluster("relaxed")


class BundleMerger(_Merger):
    """Each of a tile's rows is a plane, whose lanes merge it by shuffles alone."""

    @staticmethod
    def scratch_types(grid: Grid, fields: int, shared: int) -> Refs:
        return {}

    def store(self, vector: Any, value: Array) -> None:
        store(vector.at[pl.ds(self.strip, self.grid.tile.rows)], value)

    def publish(self, state: State) -> None:
        self.scratch["totals"] = self._merge([state], self.grid.tile.across(1))

    def finish(self, then: Callable[[State], Values], tile: Tile) -> Values:
        """Calls `then` on the merged totals, and returns its shared results."""
        values = then(self.scratch["totals"])
        return {name: values[name] for name in self.shared}
