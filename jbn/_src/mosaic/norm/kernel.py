"""The kernel that runs a reduce-map step, or a part of one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jbn._src.autodiff import flatten
from jbn._src.mosaic import substitutes
from jbn._src.mosaic.launcher import CLUSTER_AXIS, Vectors, launch
from jbn._src.mosaic.norm.grid import Grid
from jbn._src.mosaic.norm.merging import BundleMerger, ColumnMerger, Exchange, PlaneMerger
from jbn._src.mosaic.norm.worker import Stash, Worker
from jbn._src.steps.reduce_map import ReduceMap, State


class Ins(NamedTuple):
    """The tensors of the reduction and of the map, and the pair of vectors and parameters."""

    reduced: Any
    mapped: Any
    vectors: Vectors


class Outs(NamedTuple):
    """A reduction stores either each block's `partials`, or the finished `results`."""

    partials: Sequence[Any] = ()
    results: Any = None
    tensors: Any = None


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch.

    Attributes:
        grid: The blocks, and the tiles of the last phase.
        reducing: The tiles of the reduction, if they differ. Each block reduces all of its strip.
    """

    step: ReduceMap
    grid: Grid
    reducing: Grid | None = None

    @property
    def _merger(self) -> Any:
        if self.grid.bundles:
            return BundleMerger
        return PlaneMerger if self.grid.matrix.by_plane else ColumnMerger

    def _run_strip(
        self,
        strip: Array,
        part: Array,
        ins: Ins,
        outs: Outs,
        exchange: Exchange,
        stash: Stash | None,
    ) -> None:
        step, grid, warpgroup = self.step, self.grid, lax.axis_index("warpgroup")
        vectors, _ = ins.vectors.map(lambda ref: grid.channel_values(ref, strip))
        mapper = Worker(grid, ins.mapped, step.is_read_again, stash, strip, part, warpgroup)
        if not step.reduction:
            mapper.map(step.map, vectors, outs.tensors, mapper.load(0, again=True))
            return

        reducer = dataclasses.replace(mapper, tensors=ins.reduced)
        if self.reducing:
            reducer = dataclasses.replace(reducer, grid=self.reducing, part=0)
        result_refs, result_tree = flatten(outs.results)
        merger = self._merger(step.reduction, reducer.grid, strip, warpgroup, exchange)
        inputs = ins.vectors.map(merger.load)

        def finish(totals: State) -> list[Array]:
            if outs.partials:
                for partials, total in zip(outs.partials, totals, strict=True):
                    merger.store_partial(partials, part, total)
                return []
            values = jax.tree.leaves(substitutes.call(step.finished, totals, *inputs))

            @pl.when(part == 0)
            def _() -> None:
                for ref, value in zip(result_refs, values, strict=True):
                    merger.store(ref, value)

            return values

        merger.publish(reducer.reduce(step.reduction, None if self.reducing else vectors))
        first = mapper.load(0, again=True)  # In flight while the totals are merged.
        results = merger.finish(finish, grid.tile)
        if step.map:
            vectors = step.for_map(vectors, result_tree.unflatten(results))
            mapper.map(step.map, vectors, outs.tensors, first)
        merger.leave()

    def __call__(self, ins: Ins, outs: Outs) -> Outs:
        """Returns arrays of the types in `outs`."""
        step, grid, exchange = self.step, self.grid, Exchange()
        if step.reduction:
            shared = len(jax.tree.leaves(outs.results)) if step.map else 0
            exchange = self._merger.exchange(self.reducing or grid, step.reduction.fields, shared)
        scratch = exchange, Stash.of(grid, ins.reduced) if grid.stashes else None

        def body(block: Sequence[Array], ins: Ins, outs: Outs, scratches: Sequence[Any]) -> None:
            part = lax.axis_index(CLUSTER_AXIS) if grid.clustered else block[0]
            for strip, scratch in zip(grid.strips(block[1]), scratches, strict=True):
                self._run_strip(strip, part, ins, outs, *scratch)

        phases = {"reduce": step.reduction, "finish": outs.results is not None, "map": step.map}
        is_exact = grid.matrix.wide != jnp.float32 or substitutes.users_activations(step)
        return launch(
            "_".join(["jbn", *(name for name, runs in phases.items() if runs)]),
            body,
            (1 if grid.clustered else grid.parts, grid.teams),
            ins,
            outs,
            [scratch] * grid.strips_per_team,
            warpgroups=grid.warpgroups,
            cluster=grid.parts if grid.clustered else None,
            approximates=not is_exact,
        )
