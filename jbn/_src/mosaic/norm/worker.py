"""One warpgroup's walk over its share of the tensors. It knows tiles and memory, but no formula."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.autodiff import flatten
from jbn._src.mosaic import substitutes
from jbn._src.mosaic.norm import streaming
from jbn._src.mosaic.norm.grid import Grid, Place
from jbn._src.mosaic.tiles import store
from jbn._src.steps.reduce_map import Reduction, State

Loaded = dict[tuple[int, int, int], Array]  # By tensor, place in the step, and layer.


class Stash(NamedTuple):
    """Shared memory for all that a block's one worker reads, and a barrier for each turn."""

    tensors: list[Any]
    fetched: Any

    @classmethod
    def of(cls, grid: Grid, tensors: Any) -> "Stash":
        leaves, slots = jax.tree.leaves(tensors), (grid.turns, grid.places_per_step)
        copies = grid.places_per_step * sum(tensor.shape[1] for tensor in leaves)
        return cls(
            [plgpu.SMEM((*slots, t.shape[1], *grid.tile.shape), t.dtype) for t in leaves],
            plgpu.Barrier(num_arrivals=copies, num_barriers=grid.turns),
        )


@dataclasses.dataclass(frozen=True)
class Worker:
    """Turn 0 is a worker's last step in memory.

    A reduction ends on it and a map starts on it, while it is still in the caches.
    """

    grid: Grid
    tensors: Any
    keeps_first_cached: bool
    stash: Stash | None
    strip: Array
    part: Array | int
    warpgroup: Array

    @property
    def _number(self) -> Array:
        return self.part * self.grid.warpgroups + self.warpgroup

    @property
    def _turns(self) -> Array:
        grid = self.grid
        if grid.steps % grid.workers == 0:
            return jnp.int32(grid.turns)
        return lax.div(grid.steps + grid.workers - 1 - self._number, jnp.int32(grid.workers))

    def _places(self, turn: Array | int) -> list[Place]:
        grid, number = self.grid, self._number
        if grid.workers > grid.steps:  # A worker with no steps reads another's, and drops it.
            number, turn = lax.rem(number, jnp.int32(grid.steps)), 0
        return grid.places(self.strip, grid.steps - 1 - number - turn * grid.workers)

    def _at(self, ref: Any, place: Place, layer: int) -> Any:
        matrix, sizes = self.grid.matrix, zip(place, self.grid.tile.shape, strict=True)
        rows, columns = (pl.ds(start.base, start.offset + size) for start, size in sizes)
        plane = self.strip if ref.shape[2] > self.grid.planes_per_strip else 0
        if ref.shape[3] < matrix.columns:  # A mask that all strips share.
            columns = pl.ds(0, self.grid.tile.columns)
        if self.grid.bundles:
            row, planes = place[0].base + place[0].offset, pl.ds(plane, self.grid.tile.rows)
            return ref.at[row, layer, planes, columns].at[:, place[1].offset :]
        return ref.at[rows, layer, plane, columns].at[place[0].offset :, place[1].offset :]

    def _sources(self, turn: Array | int) -> dict[tuple[int, int, int], Any]:
        return {
            (tensor, number, layer): self._at(ref, place, layer)
            for number, place in enumerate(self._places(turn))
            for tensor, ref in enumerate(jax.tree.leaves(self.tensors))
            for layer in range(ref.shape[1])
        }

    def _fetch(self, stash: Stash) -> None:
        """Starts to copy all of this worker's share to shared memory."""

        @pl.loop(jnp.int32(0), self._turns)
        def _(index: Any) -> None:
            turn = self._turns - 1 - index
            for (tensor, number, layer), source in self._sources(turn).items():
                slot = stash.tensors[tensor].at[turn, number, layer]
                plgpu.copy_gmem_to_smem(source, slot, stash.fetched.at[turn])

    def load(self, turn: Array | int, *, again: bool) -> Loaded:
        """Issues all of a step's loads, so that they are in flight together."""
        tile = self.grid.tile
        if self.stash and not again:
            plgpu.barrier_wait(self.stash.fetched.at[turn])

        def load_one(source: Any, tensor: int, number: int, layer: int) -> Array:
            if self.stash:
                return tile.load(self.stash.tensors[tensor].at[turn, number, layer])
            is_done = again and (tensor or not self.keeps_first_cached)
            if is_done and self.grid.streams and streaming.can_stream(tile, source):
                return streaming.load(tile, source)
            return tile.load(source)

        return {key: load_one(source, *key) for key, source in self._sources(turn).items()}

    def _walk(self, consume: Callable[..., Any], carry: Any, first: Loaded, *, again: bool) -> Any:
        """Folds `consume(turn, loaded, carry)` over the turns. `first` is the first one's tiles."""
        turns = self._turns

        def turn_at(index: Any) -> Any:
            return index if again else turns - 1 - index

        def step(index: Any, state: tuple[Loaded, Any]) -> tuple[Loaded, Any]:
            loaded, carry = state

            def following() -> Loaded:
                load = functools.partial(self.load, turn_at(index + 1), again=again)
                return lax.cond(index + 1 < turns, load, lambda: loaded)

            if self.grid.loads_ahead:
                return following(), consume(turn_at(index), loaded, carry)
            carry = consume(turn_at(index), loaded, carry)
            return following(), carry

        if self.grid.steps == self.grid.workers:
            return consume(0, first, carry)
        return lax.fori_loop(jnp.int32(0), turns, step, (first, carry))[1]

    def _widened(self, loaded: Loaded, number: int) -> list[Any]:
        """What the formulas see at one place, for each layer."""
        refs, tree = flatten(self.tensors)

        def widened(tensor: int, layer: int) -> Array:
            if refs[tensor].dtype == jnp.uint8:
                return loaded[tensor, number, 0].astype(jnp.int32) & (1 << layer) != 0
            if refs[tensor].dtype == jnp.int8:
                return loaded[tensor, number, layer].astype(jnp.int32) != 0
            return loaded[tensor, number, layer].astype(self.grid.matrix.wide)

        return [
            tree.unflatten(widened(tensor, layer) for tensor in range(len(refs)))
            for layer in range(self.grid.matrix.layers)
        ]

    def _spread(self, vectors: Any) -> Any:
        along = 1 if self.grid.bundles else 0
        return jax.tree.map(lambda v: self.grid.tile.spread(v, along) if v.ndim else v, vectors)

    def _counted(self, place: Place) -> Array | None:
        """The elements that no other tile covers."""
        tile, covered = self.grid.tile, [start.covered for start in place]
        if covered[0] is not None:  # A bundle's tile is covered whole, or not at all.
            covered[0] *= self.grid.planes_per_strip
        fresh = [tile.indices(a) >= count for a, count in enumerate(covered) if count is not None]
        return functools.reduce(operator.and_, fresh) if fresh else None

    def reduce(self, reduction: Reduction, vectors: Any) -> State:
        """Each thread's totals over this worker's steps."""
        vectors = self._spread(vectors)

        def consume(turn: Any, loaded: Loaded, state: State) -> State:
            tiles = [
                (values, self._counted(place))
                for number, place in enumerate(self._places(turn))
                for values in self._widened(loaded, number)
            ]
            return list(substitutes.call(reduction.add, state, tiles, vectors))

        if self.stash:
            self._fetch(self.stash)
        zeros = [self.grid.tile.spread(jnp.zeros((), self.grid.matrix.wide))] * reduction.fields
        first = self.load(self._turns - 1, again=False)
        return list(self._walk(consume, zeros, first, again=False))

    def _store(self, ref: Any, place: Place, layers: Sequence[Array]) -> None:
        tile = self.grid.tile
        if ref.dtype == jnp.uint8:
            zero = tile.spread(jnp.int32(0))
            bits = (
                lax.select(f, tile.spread(jnp.int32(1 << n)), zero) for n, f in enumerate(layers)
            )
            layers = [functools.reduce(operator.or_, bits)]
        streams = self.grid.streams and streaming.can_stream(tile, ref)
        for layer, value in enumerate(layers):
            put = functools.partial(streaming.store, tile) if streams else store
            put(self._at(ref, place, layer), value)

    def map(self, formula: Any, vectors: Any, outputs: Any, first: Loaded) -> None:
        """Stores `formula` of each element. `first` is what `load` gave for turn 0."""
        vectors = self._spread(vectors)

        def consume(turn: Any, loaded: Loaded, _: None) -> None:
            for number, place in enumerate(self._places(turn)):
                layers = [
                    substitutes.call(formula, t, vectors) for t in self._widened(loaded, number)
                ]
                for ref, *values in zip(*map(jax.tree.leaves, (outputs, *layers)), strict=True):
                    self._store(ref, place, values)

        self._walk(consume, None, first, again=True)
