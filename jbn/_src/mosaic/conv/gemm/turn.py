"""What a warpgroup does with a tile: prologue, product, epilogue and sums.

A thread does its elementwise work and its sums on a few channels, so running totals cost it few
registers and no shuffles. Values reach that layout through shared memory, in *bands* of rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.conv import totals
from jbn._src.mosaic.conv.boxes import MMA_ROWS, chunk_of
from jbn._src.mosaic.conv.gemm.config import Config
from jbn._src.mosaic.conv.gemm.loads import Loads, Outs
from jbn._src.mosaic.launcher import Vectors
from jbn._src.mosaic.tiles import Tile, tiled_layout
from jbn._src.steps.convolution import Convolution, Finished, widened
from jbn._src.steps.reduce_map import State, kept

_STRIP_ROWS = 8
_BAND_ROWS = 32  # A whole tile at once would spill registers.


class _Unconflicted(Tile):
    """Half a warp takes the even rows, whose swizzled vectors lie in different banks."""

    @functools.cached_property
    def layout(self) -> Any:
        # Tiled, the axes end in (warp, row pair, 1, row parity, lane column, vector).
        each = self.lanes[1] * self.vector
        tiles = ((_STRIP_ROWS, self.columns), (_STRIP_ROWS, each), (2, each), (self.vector,))
        return tiled_layout(tiles, (-6,), (-3, -5, -2))


@functools.cache
def rows_of(dtype: np.dtype, rows: int = _STRIP_ROWS) -> Tile:
    """Some rows of a chunk, in the layout of the elementwise work."""
    return _Unconflicted((_STRIP_ROWS, 4), (1, 4), chunk_of(dtype) // 16, (rows // _STRIP_ROWS, 1))


def _over_bands(step: Callable[[Array, Any], Any], carry: Any = None) -> Any:
    """Folds `step(row, carry)` over a tile's bands. As a loop, it is compiled once."""

    def body(band: Array, carry: Any) -> Any:
        return step(pl.multiple_of(band * _BAND_ROWS, _BAND_ROWS), carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(MMA_ROWS // _BAND_ROWS), body, carry)


def _is_ref(node: Any) -> bool:
    return hasattr(node, "at")


def _band(matrices: Any, row: Array) -> Any:
    def load(matrix: Any) -> Array:
        layout = rows_of(matrix.dtype, _BAND_ROWS).layout
        return plgpu.load(matrix.at[pl.ds(row, _BAND_ROWS)], layout=layout)

    return jax.tree.map(load, matrices, is_leaf=_is_ref)


def _await_stores(row: Any) -> None:
    """Comes before a buffer is written from `row` on: its last content may still be leaving."""
    pl.when(row == 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))


def _strip(bands: Any, row: int) -> Any:
    return jax.tree.map(lambda band: band[row : row + _STRIP_ROWS], bands)


def as_product(matrix: Any) -> Array:
    """Loads a matrix in the layout of an accumulator."""
    return plgpu.load(matrix, layout=plgpu.Layout.WGMMA)


@dataclasses.dataclass(frozen=True)
class Turn:
    """One warpgroup's work on the tile of its turn `number`, in one `phase` of the product."""

    step: Convolution
    loads: Loads
    outs: Outs
    number: Array
    phase: Any
    zero: Array

    @classmethod
    def of(cls, step: Convolution, loads: Loads, outs: Outs, number: Array, phase: Any) -> "Turn":
        # A zero that the compiler cannot see through. It would otherwise compute every address and
        # load every per-channel value before the loop over turns, and spill them.
        zero = number >> 30
        warpgroup, first_chunk = loads.warpgroup + zero, loads.first_chunk + zero
        loads = dataclasses.replace(loads, warpgroup=warpgroup, first_chunk=first_chunk)
        return cls(step, loads, outs, number, phase, zero)

    @property
    def config(self) -> Config:
        return self.loads.config

    @property
    def width(self) -> int:
        return chunk_of(self.step.dtype)

    def _band_vectors(self, vectors: Vectors, chunk: Any) -> Any:
        band, columns = rows_of(self.step.dtype, _BAND_ROWS), pl.ds(chunk * self.width, self.width)
        return vectors.map(lambda ref: band.spread(band.load(ref.at[columns])))

    def _inside(self, row: Array) -> Array | None:
        """The band's rows that do not overhang; `None` where none ever does."""
        partition, inside = self.loads.partition, None
        for axis, cell in enumerate(self.loads.window(self.number, 0).cells):
            size, side = partition.cells[axis], partition.box[axis]
            if size % side or (axis == 0 and partition.tiles > math.prod(partition.counts)):
                rows = rows_of(self.step.dtype, _BAND_ROWS).indices(0) + row
                shift = math.prod(partition.box[axis + 1 :]).bit_length() - 1
                within = (rows >> shift) & (side - 1) < size - cell * side
                inside = within if inside is None else inside & within
        return inside

    def _held(self, chunk: Any) -> Array:
        return self.loads.warpgroup * self.config.held + (chunk if self.config.held > 1 else 0)

    def _retire(self, item: Array) -> None:
        """Frees what an item's product read, once that has ended."""
        if not self.config.held:
            plgpu.commit_smem()
            self.loads.source.release(item)
        self.loads.release_weights(item)

    def _prepare(self, item: Array, chunk: Array) -> Any:
        """Moves a chunk of the source from its ring to a held buffer, through the prologue."""
        step, loads = self.step, self.loads
        vectors = self._band_vectors(loads.ins.source_vectors, chunk)
        matrices, held, slot = loads.take_source(item), loads.scratch.held, self._held(chunk)

        def prepare(row: Array, _: None) -> None:
            source = _band(matrices, row)
            if step.prologue:
                formula = functools.partial(step.prologue.before_rounding, dtype=step.dtype)
                source = substitutes.call(formula, widened(source), vectors)
                source = kept(source, self._inside(row) if step.has_both_gradients else None)
            source = source.astype(step.dtype)
            plgpu.wgmma_wait(0)
            _await_stores(row)
            held.write(slot, source, row)

        _over_bands(prepare)
        plgpu.commit_smem()
        loads.source.release(item)
        if step.stores_source:
            window = loads.window(self.number, chunk).of(self.outs.source)
            pl.when(loads.first_chunk == 0)(lambda: held.send(slot, window))
        return held.matrix(slot)

    def _product(self, begin: Any, end: Any) -> Array:
        """Sums over a turn's copies of the source, from `begin` to `end`."""
        config, loads, partition = self.config, self.loads, self.loads.partition
        first, down = self.number * config.work.steps, partition.stencils[0]
        taps = down.taps if config.work.halo > 1 else ()
        starts = [(tap.offset - down.first) * partition.box[-1] for tap in taps] or [0]

        def scoped(accumulator: Any) -> Array:
            @pl.loop(jnp.int32(begin), jnp.int32(end))
            def _(index: Any) -> None:
                item = first + index
                source = self._prepare(item, index) if config.held else loads.take_source(item)
                for tap, start in enumerate(starts):
                    weights = loads.take_weights(item, tap * config.work.steps + index + self.zero)
                    plgpu.wgmma(accumulator, source.at[start : start + MMA_ROWS], weights)
                plgpu.wgmma_wait(len(starts))
                pl.when(index > begin)(lambda: self._retire(item - 1))

            return accumulator[...]

        product = pl.run_scoped(
            scoped, plgpu.ACC((MMA_ROWS, config.span * self.width), jnp.float32)
        )
        pl.when(end > begin)(lambda: self._retire(first + end - 1))
        return product

    def products(self) -> list[Array]:
        """The phase's product, and any shortcut's."""
        work = self.config.work
        if work.phases > 1:
            return [self._product(*self.loads.partition.chunks_of(self.phase))]
        own = work.steps - work.shortcut
        return [self._product(0, own), *([self._product(own, work.steps)] if work.shortcut else [])]

    def _write(self, value: Array, row: Any = 0) -> None:
        _await_stores(row)
        self.loads.scratch.out.write(self.loads.warpgroup, value, row)

    def _send(self, destination: Any, chunk: Any) -> None:
        plgpu.commit_smem()
        window = self.loads.product_window(self.number, self.phase, chunk)
        self.loads.scratch.out.send(self.loads.warpgroup, window.of(destination))

    def _finished(self, product: Array, tensors: Any, vectors: Any) -> Finished:
        return substitutes.call(self.step.epilogue, *widened((product, tensors)), vectors)

    def store(self, chunk: Any, product: Array, tensors: Any) -> None:
        """Runs the epilogue on a chunk, in the accumulator's own layout."""
        layout, start = plgpu.Layout.WGMMA, (self.loads.first_chunk + chunk) * self.width

        def spread(ref: Any) -> Array:
            own = ref.at[pl.ds(start, self.width)]
            vector = plgpu.load(own, layout=layout.reduce(0), optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, product.shape, (1,)), layout)

        stored = self._finished(product, tensors, self.loads.ins.vectors.map(spread)).stored
        for destination, value in zip(self.outs.stored, stored, strict=True):
            self._write(value)
            self._send(destination, chunk)

    def _counted(self, state: State, summed: Any, row: Array, vectors: Any) -> State:
        band = (summed, self._inside(row))
        strips = [_strip(band, within) for within in range(0, _BAND_ROWS, _STRIP_ROWS)]
        return totals.add(self.step.epilogue.reduction, state, strips, _strip(vectors, 0))

    def finish(
        self, chunk: int, products: Sequence[Array], state: State, dkernels: Sequence[Any]
    ) -> State:
        """Runs the epilogue on a chunk of the product and any shortcut's, and adds to its sums."""
        loads, config = self.loads, self.config
        item = (self.number * config.work.phases + self.phase) * config.span + chunk
        if config.work.exchanges:
            state = self._finish_in_bands(chunk, item, products[0], state, dkernels)
        else:
            tensors = jax.tree.map(as_product, loads.take_others(item), is_leaf=_is_ref)
            self.store(chunk, products[0], products[1] if config.work.shortcut else tensors)
        if ring := loads.others:
            ring.release(item)
        for number, total in enumerate(dkernels):
            x = loads.scratch.exchange.at[loads.warpgroup].transpose((1, 0))
            plgpu.wgmma(total, x, loads.scratch.held.matrix(self._held(number)))
        if config.work.exchanges or not state:
            return state
        stored = loads.scratch.out.matrix(loads.warpgroup)

        def count(row: Array, state: State) -> State:
            return self._counted(
                state, self._finished(_band(stored, row), None, None).summed, row, None
            )

        return _over_bands(count, state)

    def _finish_in_bands(
        self, chunk: int, item: Array, product: Array, state: State, dkernels: Sequence[Any]
    ) -> State:
        """Leaves the epilogue's `input` in the exchange buffer, if there is a weight gradient."""
        loads = self.loads
        vectors = self._band_vectors(loads.ins.vectors, loads.first_chunk + chunk)
        exchange = loads.scratch.exchange.at[loads.warpgroup]
        if dkernels:  # Until every warp's tensor core has read the buffer.
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()
        exchange[...] = product.astype(exchange.dtype)
        plgpu.commit_smem()
        others = loads.take_others(item)

        def finish(row: Array, state: State) -> State:
            (stored,), summed, x = self._finished(_band(exchange, row), _band(others, row), vectors)
            state = self._counted(state, summed, row, vectors)
            if dkernels and x is not None:
                exchange[pl.ds(row, _BAND_ROWS)] = x.astype(exchange.dtype)
            self._write(stored, row)
            return state

        state = _over_bands(finish, state)
        self._send(self.outs.stored[0], chunk)
        return state
