"""The kernel that runs a sweep or part of one: reduce, finish and map, or any run of those."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.calling import CLUSTER_AXIS, Refs, call_kernel
from jbn._src.mosaic.norm.grid import Grid
from jbn._src.mosaic.norm.merging import BundleMerger, ColumnMerger, PlaneMerger
from jbn._src.mosaic.norm.worker import Worker, stash_types
from jbn._src.steps.sweep import State, Sweep, Values


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch. It reduces `ins["reduced"]`, and maps `ins["mapped"]` to `outs["outputs"]`.

    With `sweep.finish` it stores `outs["results"]`, and without, each block's `outs["partials"]`.
    `ins["channel"]` holds stacks of per-channel vectors by their names.

    Attributes:
        sweep: The formulas.
        grid: The blocks, and the tiles of the last phase.
        reducing: The tiles of the reduction, if they differ. Each block reduces all of its strip.
    """

    sweep: Sweep
    grid: Grid
    reducing: Grid | None = None

    @property
    def _merger(self) -> Any:
        if self.grid.bundles:
            return BundleMerger
        return PlaneMerger if self.grid.matrix.by_plane else ColumnMerger

    def _scratch_types(self, ins: Refs, outs: Refs) -> Refs:
        if not self.sweep.reduction:
            return {}
        shared = len(outs["results"]) if self.sweep.apply else 0
        fields = self.sweep.reduction.fields
        scratch = self._merger.scratch_types(self.reducing or self.grid, fields, shared)
        return scratch | {
            "stash": stash_types(self.grid, ins["reduced"]) if self.grid.stashes else None
        }

    def _run_strip(self, strip: Array, part: Array, ins: Refs, outs: Refs, scratch: Refs) -> None:
        sweep, grid, warpgroup = self.sweep, self.grid, lax.axis_index("warpgroup")
        vectors = {
            name: stack.at[number]
            for names, stack in ins["channel"].items()
            for number, name in enumerate(names)
        }
        channel = {name: grid.channel_values(vector, strip) for name, vector in vectors.items()}
        mapper = Worker(
            grid, ins["mapped"], sweep.kept, scratch.get("stash"), strip, part, warpgroup
        )
        if not sweep.reduction:
            assert sweep.apply
            mapper.map(sweep.apply, channel, outs["outputs"], mapper.load(0, again=True))
            return

        reducer = dataclasses.replace(mapper, tensors=ins["reduced"])
        if self.reducing:
            reducer = dataclasses.replace(reducer, grid=self.reducing, part=0)
        shared = list(outs["results"]) if sweep.apply else []
        merger = self._merger(sweep.reduction, reducer.grid, shared, strip, warpgroup, scratch)
        inputs = {name: merger.load(vector) for name, vector in vectors.items()}

        def finish(totals: State) -> Values:
            if not sweep.finish:
                for partials, total in zip(outs["partials"], totals, strict=True):
                    merger.store_partial(partials, part, total)
                return {}
            values: Values = substitutes.call(sweep.finish, totals, inputs)

            @pl.when(part == 0)
            def _() -> None:
                for name, vector in outs["results"].items():
                    merger.store(vector, values[name])

            return values

        merger.publish(reducer.reduce(sweep.reduction, channel))
        first = mapper.load(0, again=True)  # In flight while the totals are merged.
        channel |= merger.finish(finish, grid.tile)
        if sweep.apply:
            mapper.map(sweep.apply, channel, outs["outputs"], first)
        merger.leave()

    def __call__(self, ins: Refs, outs: Refs) -> Refs:
        """Returns arrays of the types in `outs`."""
        sweep, grid = self.sweep, self.grid
        ins = {"reduced": {}, "mapped": {}} | ins
        outs = {"results": {}, "outputs": {}} | outs
        scratches = [self._scratch_types(ins, outs)] * grid.strips_per_team

        def body(in_refs: Refs, out_refs: Refs, scratches: list[Refs]) -> None:
            block, teams = lax.axis_index("block"), jnp.int32(grid.teams)
            part = lax.axis_index(CLUSTER_AXIS) if grid.clustered else lax.div(block, teams)
            for strip, scratch in zip(grid.strips(lax.rem(block, teams)), scratches, strict=True):
                self._run_strip(strip, part, in_refs, out_refs, scratch)

        phases = {"reduce": sweep.reduction, "finish": sweep.finish, "map": sweep.apply}
        name = "_".join(["jbn", *(name for name, runs in phases.items() if runs)])
        cluster = grid.parts if grid.clustered else None
        blocks = grid.teams * (1 if cluster else grid.parts)
        options: Refs = {"cluster": cluster, "approximates": grid.matrix.wide == jnp.float32}
        return call_kernel(name, body, ins, outs, scratches, blocks, grid.warpgroups, **options)
