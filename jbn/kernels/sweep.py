"""The kernel that runs a sweep, or part of one. It knows tiles and memory, but no formula.

Its phases are *reduce* (tensors to a block's partial totals), *finish* (partial totals to
per-channel results) and *map*. A launch holds any run of them.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn.formulas.sweep import State, Sweep, Values, kept
from jbn.kernels import substitutes
from jbn.kernels.grid import Grid, Place

Refs = dict[str, Any]


@plgpu.inline_mgpu()
def _cluster_fence(ctx: Any) -> None:
    """A cluster barrier orders memory within a block alone. This extends it to the cluster."""
    mgpu.utils.inline_ptx("fence.acq_rel.cluster;", has_side_effects=True)
    mgpu.warpgroup_barrier()


def _synchronize(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _store(ref: Any, value: Array) -> None:
    if value.size == 1:  # Mosaic stores a single element only as a scalar.
        while value.ndim:
            ref, value = ref.at[0], lax.reduce_max(value, (0,))
    ref[...] = value.astype(ref.dtype)


@dataclasses.dataclass(frozen=True)
class Worker:
    """One warpgroup's share of a launch."""

    sweep: Sweep
    grid: Grid
    strip: Array
    part: Array
    warpgroup: Array

    @property
    def _plane(self) -> Array | int:
        return self.strip if self.grid.matrix.by_plane else 0

    @property
    def _channels(self) -> Any:
        """Indexes this strip's channels in a vector."""
        if self.grid.matrix.by_plane:
            return self.strip
        return pl.ds(self.strip, self.grid.tile.columns)

    @property
    def _partial_columns(self) -> tuple[Any, Any]:
        return self._plane, slice(None) if self.grid.matrix.by_plane else self._channels

    def load_channels(self, ref: Any, index: Any = None) -> Array:
        index = self._channels if index is None else index
        return ref[index] if self.grid.matrix.by_plane else self.grid.tile.load_row(ref.at[index])

    def _spread(self, channel: Values) -> Values:
        return {k: self.grid.tile.spread(v) if v.ndim else v for k, v in channel.items()}

    def _at(self, ref: Any, place: Place, layer: int) -> Any:
        sizes = zip(place, self.grid.tile.shape, strict=True)
        rows, columns = (pl.ds(start.base, start.offset + size) for start, size in sizes)
        return ref.at[rows, layer, self._plane, columns].at[place[0].offset :, place[1].offset :]

    def _walk(self, visit: Callable[..., Any], carry: Any, *, backwards: bool) -> Any:
        """Folds `visit(turn, places, carry)` over this worker's steps."""
        grid = self.grid
        number = self.part * grid.warpgroups + self.warpgroup
        turns: Any = grid.turns
        if grid.steps % grid.workers:
            turns = lax.div(grid.steps + grid.workers - 1 - number, jnp.int32(grid.workers))

        def body(index: Any, carry: Any) -> Any:
            turn = index if backwards else turns - 1 - index
            step = grid.steps - 1 - number - turn * grid.workers
            return visit(turn, grid.places(self.strip, step), carry)

        if grid.turns == 1:
            return body(0, carry)
        return lax.fori_loop(jnp.int32(0), jnp.int32(turns), body, carry)

    def _read(
        self, tensors: Refs, stash: Refs, turn: Any, places: Sequence[Place], *, again: bool
    ) -> list[list[Values]]:
        """The widened tiles of each place and layer. All loads are issued before the first use."""
        tile, stored = self.grid.tile, {}
        for number, place in enumerate(places):
            for name, ref in tensors.items():
                for layer in range(ref.shape[1]):
                    source = self._at(ref, place, layer)
                    if again and name in stash:
                        source = stash[name].at[self.warpgroup, turn, number, layer]
                    stored[name, number, layer] = tile.load(source)
        for (name, number, layer), value in stored.items():
            if name in stash and not again:
                _store(stash[name].at[self.warpgroup, turn, number, layer], value)

        def widened(name: str, number: int, layer: int) -> Array:
            if tensors[name].dtype == jnp.uint8:
                return stored[name, number, 0].astype(jnp.int32) & (1 << layer) != 0
            if tensors[name].dtype == jnp.int8:
                return stored[name, number, layer].astype(jnp.int32) != 0
            return stored[name, number, layer].astype(jnp.float32)

        layers = range(self.grid.matrix.layers)
        return [
            [{name: widened(name, number, layer) for name in tensors} for layer in layers]
            for number in range(len(places))
        ]

    def _counted(self, place: Place) -> Array | None:
        """The elements that no other tile covers."""
        tile = self.grid.tile
        fresh = [tile.indices(a) >= s.covered for a, s in enumerate(place) if s.covered is not None]
        return functools.reduce(operator.and_, fresh) if fresh else None

    def reduce(self, tensors: Refs, stash: Refs, channel: Values) -> State:
        """Each thread's totals over this worker's steps."""
        reduction, channel = self.sweep.reduction, self._spread(channel)
        assert reduction

        def visit(turn: Any, places: Sequence[Place], state: State) -> State:
            read = self._read(tensors, stash, turn, places, again=False)
            tiles = [(t, self._counted(p)) for p, ts in zip(places, read, strict=True) for t in ts]
            return list(substitutes.call(reduction.add, state, tiles, channel))

        zeros = [self.grid.tile.spread(jnp.float32(0))] * reduction.fields
        return self._walk(visit, zeros, backwards=False)

    def map(self, tensors: Refs, stash: Refs, channel: Values, outputs: Refs) -> None:
        """Goes backwards, to start on what the reduction left in the caches."""
        apply, channel = self.sweep.apply, self._spread(channel)
        assert apply

        def visit(turn: Any, places: Sequence[Place], _: None) -> None:
            read = self._read(tensors, stash, turn, places, again=True)
            for place, layers in zip(places, read, strict=True):
                values = [substitutes.call(apply, tiles, channel) for tiles in layers]
                for name, ref in outputs.items():
                    tiles = [value[name] for value in values]
                    if ref.dtype == jnp.uint8:
                        bits = (lax.select(t, *self._bit(n)) for n, t in enumerate(tiles))
                        tiles = [functools.reduce(operator.or_, bits)]
                    for layer, tile in enumerate(tiles):
                        _store(self._at(ref, place, layer), tile)

        self._walk(visit, None, backwards=True)

    def _bit(self, number: int) -> tuple[Array, Array]:
        return self.grid.tile.spread(jnp.int32(1 << number)), self.grid.tile.spread(jnp.int32(0))

    def merge(self, states: Sequence[State], *, final: bool) -> State:
        """Merges tiles of totals down to one a column, or if `final` to one a channel."""
        assert self.sweep.reduction
        across = self.grid.tile.reductions(columns_too=final and self.grid.matrix.by_plane)
        return substitutes.call(
            functools.partial(self.sweep.reduction.merge, across=across), states
        )

    def store_partial(self, states: Sequence[State], partials: Any) -> None:
        for ref, total in zip(partials, self.merge(states, final=False), strict=True):
            _store(ref.at[(self.part, *self._partial_columns)], total)

    def load_partials(self, partials: Any, parts: int) -> list[State]:
        """The first `parts` rows, as tiles. The rest of the buffer was never written."""
        tile, states = self.grid.tile, []
        for start in range(0, parts, tile.rows):
            written = tile.indices(0) < parts - start if parts - start < tile.rows else None
            rows = (pl.ds(start, tile.rows), *self._partial_columns)
            states.append([kept(tile.load(ref.at[rows]), written) for ref in partials])
        return list(states)

    def finish(self, states: Sequence[State], channel: Values, results: Refs) -> Values:
        assert self.sweep.finish
        values = substitutes.call(self.sweep.finish, self.merge(states, final=True), channel)

        @pl.when(self.part == 0)
        def _() -> None:
            for name, ref in results.items():
                _store(ref.at[self._channels], values[name])

        return values


def _run_phases(worker: Worker, parts_given: int, ins: Refs, outs: Refs, scratch: Refs) -> None:
    """Runs the phases that the refs call for. The first warpgroup merges for its block."""
    grid, tensors, stash = worker.grid, ins["tensors"], scratch["stash"]
    results, outputs = outs["results"], outs["outputs"]
    channel = {
        name: worker.load_channels(stack.at[number])
        for names, stack in ins["channel"].items()
        for number, name in enumerate(names)
    }

    if "totals" in scratch:
        for field, total in enumerate(worker.reduce(tensors, stash, channel)):
            _store(scratch["totals"].at[worker.warpgroup, field], total)
        _synchronize(scratch["reduced"])

    def merge_and_finish() -> None:
        if "totals" in scratch:
            totals = scratch["totals"]
            warpgroups, fields = map(range, totals.shape[:2])
            states: list[State] = [[grid.tile.load(totals.at[w, f]) for f in fields] for w in warpgroups]
        else:
            states = worker.load_partials(ins["partials"], parts_given)
        if "partials" in outs:
            worker.store_partial(states, outs["partials"])
        if "exchanged" in scratch:
            _cluster_fence()
            _synchronize(scratch["exchanged"])
            _cluster_fence()
            states = worker.load_partials(outs["partials"], grid.parts)
        if results:
            values = worker.finish(states, channel, results)
            for number, name in enumerate(results if outputs else ()):
                _store(scratch["results"].at[number], values[name])

    if worker.sweep.reduction:
        pl.when(worker.warpgroup == 0)(merge_and_finish)
    if results and outputs:
        _synchronize(scratch["finished"])
        channel |= {k: worker.load_channels(scratch["results"], n) for n, k in enumerate(results)}
    if outputs:
        worker.map(tensors, stash, channel, outputs)


def _scratch_types(sweep: Sweep, grid: Grid, ins: Refs, outs: Refs) -> Refs:
    """Shared memory and barriers for one strip."""
    barrier, tile = plgpu.Barrier(num_arrivals=grid.warpgroups), grid.tile
    slots = (grid.warpgroups, grid.turns, grid.places_per_step)
    scratch: Refs = {"stash": {}}
    for name in grid.stashed:
        tensor = ins["tensors"][name]
        scratch["stash"][name] = plgpu.SMEM((*slots, tensor.shape[1], *tile.shape), tensor.dtype)
    if sweep.reduction and "partials" not in ins:
        shape = (grid.warpgroups, sweep.reduction.fields, *tile.shape)
        scratch |= {"totals": plgpu.SMEM(shape, jnp.float32), "reduced": barrier}
    if outs["results"] and "partials" in outs:
        scratch["exchanged"] = plgpu.ClusterBarrier(collective_axes=("part",))
    if outs["results"] and outs["outputs"]:
        row = () if grid.matrix.by_plane else (tile.columns,)
        scratch |= {"results": plgpu.SMEM((len(outs["results"]), *row), jnp.float32), "finished": barrier}
    return scratch


def launch(sweep: Sweep, grid: Grid, ins: Refs, outs: Refs, parts_given: int = 0) -> Refs:
    """Launches one kernel. Its phases follow from what goes in and what is asked for.

    Args:
        sweep: The formulas.
        grid: The blocks and their tiles.
        ins: `tensors` in the matrix's shape, stacks of `channel` vectors by their names, and perhaps the `partials` of an
            earlier launch, which stand in for the reduce phase.
        outs: The types of the `results` to finish, of the `outputs` to map, and perhaps of the
            `partials` to leave. Blocks that leave partials and also finish form a cluster.
        parts_given: How many rows of the incoming `partials` are filled.

    Returns:
        Arrays in the structure of `outs`.
    """
    scratch = _scratch_types(sweep, grid, ins, outs)
    clustered = "exchanged" in scratch
    groups = (ins, outs, [scratch] * grid.strips_per_team)
    leaves, tree = zip(*map(jax.tree.flatten, groups), strict=True)

    def body(*refs: Any) -> None:
        in_refs, out_refs, scratch_refs = jax.tree_util.treedef_tuple(tree).unflatten(refs)
        block, teams = lax.axis_index("block"), jnp.int32(grid.teams)
        part = lax.axis_index("part") if clustered else lax.div(block, teams)
        for strip, its_scratch in zip(grid.strips(lax.rem(block, teams)), scratch_refs, strict=True):
            worker = Worker(sweep, grid, strip, part, lax.axis_index("warpgroup"))
            _run_phases(worker, parts_given, in_refs, out_refs, its_scratch)

    phases = {"reduce": "totals" in scratch, "finish": outs["results"], "map": outs["outputs"]}
    body.__name__ = "_".join(["jbn", *(name for name, runs in phases.items() if runs)])
    arrays = plgpu.kernel(
        body,
        out_type=leaves[1],
        scratch_types=leaves[2],
        grid=(grid.teams * (1 if clustered else grid.parts),),
        grid_names=("block",),
        cluster=(grid.parts,) if clustered else (),
        cluster_names=("part",) if clustered else (),
        num_threads=grid.warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=4096,
            # Threads read back only their own stores, except across the barriers above.
            unsafe_no_auto_barriers=True,
        ),
    )(*leaves[0])
    return tree[1].unflatten(arrays)
