"""What a warpgroup does with a tile: prologue, product, epilogue and sums.

A thread does its elementwise work and its sums on four channels, so running totals cost it few
registers and no shuffles. Values reach that layout through shared memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv import boxes, common
from jbn._src.mosaic.conv.common import Vectors
from jbn._src.mosaic.conv.persistent.plan import Plan
from jbn._src.mosaic.conv.persistent.rings import Rings
from jbn._src.mosaic.hardware import CHUNK
from jbn._src.mosaic.tiles import Tile, store
from jbn._src.steps.convolution import PREPARED, Convolution
from jbn._src.steps.sweep import State, Values, kept


class _Unconflicted(Tile):
    """Half a warp takes the even rows, whose swizzled vectors lie in different banks."""

    @functools.cached_property
    def layout(self) -> Any:
        # Tiled, the axes end in (warp, row pair, 1, row parity, lane column, vector).
        tiling = plgpu.Tiling(((8, CHUNK), (8, 16), (2, 16), (self.vector,)))
        layout = mgpu.TiledLayout(tiling, (-6,), (-3, -5, -2), -1, _check_canonical=False)
        layout = layout.canonicalize()
        return plgpu.Layout.TILED(
            layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim
        )


_STRIP = _Unconflicted((8, 4), (1, 4), 4)
_BAND = dataclasses.replace(_STRIP, repeats=(4, 1))  # A whole tile at once would spill registers.


def _over_bands(step: Callable[[Array, Any], Any], carry: Any = None) -> Any:
    """Folds `step(row, carry)` over a tile's bands. As a loop, it is compiled once."""

    def body(band: Array, carry: Any) -> Any:
        return step(pl.multiple_of(band * _BAND.rows, _BAND.rows), carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(CHUNK // _BAND.rows), body, carry)


def _band(matrices: Any, row: Array) -> Any:
    def load(matrix: Any) -> Array:
        return plgpu.load(matrix.at[pl.ds(row, _BAND.rows)], layout=_BAND.layout)

    return (
        {k: load(v) for k, v in matrices.items()} if isinstance(matrices, dict) else load(matrices)
    )


def _await_stores(row: Any) -> None:
    """Comes before a buffer is written from `row` on: its last content may still be leaving."""
    pl.when(row == 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))


def _strip(bands: Any, row: int) -> Any:
    return jax.tree.map(lambda band: band[row : row + _STRIP.rows], bands)


@dataclasses.dataclass(frozen=True)
class Turn:
    """One warpgroup's work on the tile of its turn `number`."""

    convolution: Convolution
    rings: Rings
    outs: Refs
    number: Array
    zero: Array

    @classmethod
    def of(cls, convolution: Convolution, rings: Rings, outs: Refs, number: Array) -> "Turn":
        # A zero that the compiler cannot see through. It would otherwise compute every address and
        # load every per-channel value before the loop over turns, and spill them.
        zero = number >> 30
        warpgroup, first_column = rings.warpgroup + zero, rings.first_column + zero
        rings = dataclasses.replace(rings, warpgroup=warpgroup, first_column=first_column)
        return cls(convolution, rings, outs, number, zero)

    @property
    def plan(self) -> Plan:
        return self.rings.tiling.plan

    @property
    def scratch(self) -> Refs:
        return self.rings.scratch

    def _channel(self, vectors: Vectors, chunk: Any) -> Values:
        columns = pl.ds(chunk * CHUNK, CHUNK)
        return {k: _BAND.spread(_BAND.load(ref.at[columns])) for k, ref in vectors.items()}

    def _inside(self, row: Array) -> Array | None:
        """The band's rows that do not overhang; `None` where none ever does."""
        tiling, inside = self.rings.tiling, None
        for axis, cell in enumerate(self.rings.window(self.number, 0).cells):
            size, side = tiling.cells[axis], tiling.box[axis]
            if size % side or (axis == 0 and tiling.tiles > math.prod(tiling.counts)):
                shift = math.prod(tiling.box[axis + 1 :]).bit_length() - 1
                within = ((_BAND.indices(0) + row) >> shift) & (side - 1) < size - cell * side
                inside = within if inside is None else inside & within
        return inside

    def _held(self, chunk: Any) -> Array:
        return self.rings.warpgroup * self.plan.held + (chunk if self.plan.held > 1 else 0)

    def _retire(self, item: Array) -> None:
        """Frees what an item's product read, once that has ended."""
        if not self.plan.held:
            plgpu.commit_smem()
            self.rings.release("source", item)
        self.rings.release_weights(item)

    def _prepare(self, item: Array, chunk: Array) -> Any:
        """Moves a chunk of the source from its ring to a held buffer, through the prologue."""
        convolution, rings = self.convolution, self.rings
        channel = self._channel(rings.ins["before"], chunk)
        matrices, held, slot = rings.take("source", item), self.scratch["held"], self._held(chunk)

        def prepare(row: Array, _: None) -> None:
            tiles = _band(matrices, row)
            source = tiles[convolution.source]
            if prologue := convolution.prologue:
                prepared = substitutes.call(prologue.formula, common.widened(tiles), channel)
                inside = self._inside(row) if convolution.with_weights else None
                source = kept(prepared, inside).astype(source.dtype)
            plgpu.wgmma_wait(0)
            _await_stores(row)
            held.write(slot, source, row)

        _over_bands(prepare)
        plgpu.commit_smem()
        rings.release("source", item)
        if PREPARED in self.outs:
            window = rings.window(self.number, chunk).of(self.outs[PREPARED])
            pl.when(rings.first_column == 0)(lambda: held.send(slot, window))
        return held.written(slot)

    def product(self, begin: int, end: int) -> Array:
        """Sums over the steps from `begin` to `end`."""
        steps, tiling = self.plan.work.steps, self.rings.tiling
        first, down = self.number * steps, tiling.stencils[0]
        links = down.links if self.plan.work.halo > 1 else ()
        starts = [(link.offset - down.first) * tiling.box[2] for link in links] or [0]

        def scoped(accumulator: Any) -> Array:
            @pl.loop(jnp.int32(begin), jnp.int32(end))
            def _(step: Any) -> None:
                item = first + step
                if self.plan.held:
                    source = self._prepare(item, step)
                else:
                    source = self.rings.take("source", item)[self.convolution.source]
                for tap, start in enumerate(starts):
                    weights = self.rings.take_weights(item, tap * steps + step + self.zero)
                    plgpu.wgmma(accumulator, source.at[start : start + CHUNK], weights)
                plgpu.wgmma_wait(len(starts))
                pl.when(step > begin)(lambda: self._retire(item - 1))

            return accumulator[...]

        product = pl.run_scoped(scoped, plgpu.ACC((CHUNK, self.plan.span * CHUNK), jnp.float32))
        self._retire(first + end - 1)
        return product

    def _write(self, values: Values, row: Any = 0) -> None:
        ((name, dtype),) = self.convolution.stored.items()
        value = values[name].astype(dtype)
        _await_stores(row)
        self.scratch["out"].write(self.rings.warpgroup, value, row)

    def _send(self, chunk: int) -> None:
        """Stores what was written, and frees the epilogue's tensors."""
        (name,), rings = self.convolution.stored, self.rings
        plgpu.commit_smem()
        window = rings.window(self.number, rings.first_column + chunk)
        self.scratch["out"].send(rings.warpgroup, window.of(self.outs[name]))
        rings.release("others", self.number * self.plan.span + chunk)

    def _counted(self, state: State, values: Values, row: Array, channel: Values) -> State:
        band = (values, self._inside(row))
        strips = [_strip(band, within) for within in range(0, _BAND.rows, _STRIP.rows)]
        return common.add_totals(self.convolution, state, strips, _strip(channel, 0))

    def _finish_in_place(self, chunk: int, products: Sequence[Array], state: State) -> State:
        """Runs an epilogue in the accumulator's own layout, or counts the bare product."""
        convolution, rings = self.convolution, self.rings
        start = (rings.first_column + chunk) * CHUNK
        channel = boxes.channel_values(rings.ins["after"], start, CHUNK)
        matrices = rings.take("others", self.number * self.plan.span + chunk)
        others = {k: plgpu.load(ref, layout=plgpu.Layout.WGMMA) for k, ref in matrices.items()}
        others |= dict(zip(["residual"], products[1:], strict=False))
        self._write(common.results(convolution, products[0], others, channel))
        self._send(chunk)
        if not convolution.totals:
            return state
        stored = self.scratch["out"].written(rings.warpgroup)

        def count(row: Array, state: State) -> State:
            return self._counted(
                state, common.results(convolution, _band(stored, row), {}, {}), row, {}
            )

        return _over_bands(count, state)

    def finish(
        self, chunk: int, products: Sequence[Array], state: State, correlations: Sequence[Any]
    ) -> State:
        """Runs the epilogue on a chunk of the product and any shortcut's, and adds to its sums."""
        if not self.plan.work.exchanges:
            return self._finish_in_place(chunk, products, state)
        convolution, rings = self.convolution, self.rings
        channel = self._channel(rings.ins["after"], rings.first_column + chunk)
        exchange = self.scratch["exchange"].at[rings.warpgroup]
        if correlations:  # Until every warp's tensor core has read the buffer.
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()
        exchange[...] = products[0].astype(exchange.dtype)
        plgpu.commit_smem()
        others = rings.take("others", self.number * self.plan.span + chunk)

        def finish(row: Array, state: State) -> State:
            values = common.results(convolution, _band(exchange, row), _band(others, row), channel)
            state = self._counted(state, values, row, channel)
            if correlations:
                exchange[pl.ds(row, _BAND.rows)] = values["input"].astype(exchange.dtype)
            self._write(values, row)
            return state

        state = _over_bands(finish, state)
        self._send(chunk)
        for number, total in enumerate(correlations):
            held = self.scratch["held"].written(self._held(number))
            plgpu.wgmma(total, exchange.transpose((1, 0)), held)
        return state


def _work(convolution: Convolution, rings: Rings, outs: Refs, *correlations: Any) -> None:
    """`correlations` accumulate the weight gradient, by chunk of the product and of the source."""
    plan, chunks = rings.tiling.plan, rings.tiling.plan.work.chunks
    empty = [_STRIP.spread(jnp.float32(0))] * plan.work.fields

    def store_totals(part: Array, chunk: int, state: State) -> None:
        columns = pl.ds((rings.first_column + chunk) * CHUNK, CHUNK)
        refs = [ref.at[part, columns] for ref in outs["totals"]]
        common.store_totals(convolution, state, _STRIP, refs)

    def take_turn(number: Array, states: list[State]) -> list[State]:
        turn = Turn.of(convolution, rings, outs, number)
        bounds = sorted({0, plan.work.steps - plan.work.shortcut, plan.work.steps})
        products, carried = [turn.product(*pair) for pair in itertools.pairwise(bounds)], []
        for chunk, state in enumerate(states or [empty] * plan.span):
            own = [product[:, chunk * CHUNK : (chunk + 1) * CHUNK] for product in products]
            state = turn.finish(chunk, own, state, correlations[chunk * chunks :][:chunks])
            if plan.carries:
                carried.append(state)
            else:
                store_totals(rings.tile(number), chunk, state)
        return carried

    states = [empty] * plan.span * plan.carries
    for chunk, state in enumerate(lax.fori_loop(jnp.int32(0), rings.turns, take_turn, states)):
        store_totals(rings.number, chunk, state)
    for number, total in enumerate(correlations):
        starts = ((rings.first_column + number // chunks) * CHUNK, number % chunks * CHUNK)
        store(outs["dkernel"].at[(rings.number, *(pl.ds(at, CHUNK) for at in starts))], total[...])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def run(convolution: Convolution, rings: Rings, outs: Refs) -> None:
    """A warpgroup's whole part in the kernel."""
    rings.fill()
    work, plan = functools.partial(_work, convolution, rings, outs), rings.tiling.plan
    if convolution.with_weights:
        pl.run_scoped(
            work, *[plgpu.ACC((CHUNK, CHUNK), jnp.float32)] * plan.span * plan.work.chunks
        )
    else:
        work()
