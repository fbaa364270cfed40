"""How a depthwise kernel's blocks slide down the image.

A thread has two channels of one image, and a few adjacent columns. It reads each input row once.
TMA supplies the padding and clips what overhangs.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jbn._src.mosaic.conv.stencil import Stencil, stencils_of
from jbn._src.mosaic.target import Target
from jbn._src.mosaic.tiles import LANES, THREADS, WARPS, Tile
from jbn._src.steps.convolution import Convolution, Epilogue
from jbn._src.steps.geometry import Geometry, ceil_div

_VECTOR = 2
_WARP_CHANNELS = _VECTOR * LANES
_BLOCK_CHANNELS = _VECTOR * THREADS
_STAGED_BYTES = 72 << 10
_MOST_COLUMNS = 16
_MOST_TRAINING_COLUMNS = 14  # A prologue and sums need registers too,
_MOST_PAIRED_COLUMNS = 8  # and so does a second gradient.

Place = tuple[int, int]  # A row and a column of a step's box.


class Term(NamedTuple):
    """`tap` times the input at `source` adds to `place` of the row begun `age` steps ago."""

    source: Place
    tap: int
    age: int
    place: Place


class Budget(NamedTuple):
    """A thread's registers for sums and weights, and the blocks to give each SM."""

    registers: int
    blocks: int


_NARROW_WINDOW = Budget(registers=128, blocks=3)  # All resident at once.
_WIDE_WINDOW = Budget(registers=212, blocks=6)  # Two at a time, so more of them even out the end.


def _block_channels(step: Convolution) -> int:
    """How many channels a block takes. Its other threads take other images."""
    channels = step.geometry.in_channels
    whole = 1 << (channels - 1).bit_length()
    if channels % _WARP_CHANNELS == 0 or whole < _WARP_CHANNELS:
        return min(whole, _WARP_CHANNELS)
    if math.prod(step.geometry.window) > 9:  # Arithmetic bounds these, so no thread should idle.
        return _WARP_CHANNELS // 2
    # Memory bounds the rest, and part of a pixel would be part of a cache line.
    is_plain = type(step.epilogue) is Epilogue and not step.is_training
    fits = whole <= _BLOCK_CHANNELS and (is_plain or 4 * channels >= 3 * whole)
    return whole if fits else _WARP_CHANNELS


@dataclasses.dataclass(frozen=True)
class SlidingWindow:
    """A block takes `tile` (images by channels), `width` cells across and `height` cells down."""

    geometry: Geometry
    rows: Stencil
    columns: Stencil
    tile: Tile
    width: int
    height: int
    stages: int = 2

    @classmethod
    def of(cls, step: Convolution, target: Target) -> "SlidingWindow":
        geometry, across = step.geometry, _block_channels(step) // _VECTOR
        rows, columns = stencils_of(step.direction, geometry, target)
        warps = max(across // LANES, 1)
        tile = Tile((max(LANES // across, 1), across // warps), (WARPS // warps, warps), _VECTOR)
        weights = _VECTOR * math.prod(geometry.window)
        per_cell = _VECTOR * (rows.spread // rows.in_step + 1) * rows.out_step * columns.out_step
        budget = _NARROW_WINDOW if 2 * weights < _NARROW_WINDOW.registers else _WIDE_WINDOW
        most = _MOST_TRAINING_COLUMNS if step.is_training else _MOST_COLUMNS
        most = _MOST_PAIRED_COLUMNS if step.has_both_gradients else most
        widest = min(
            (budget.registers - weights) // per_cell, most // max(columns.in_step, columns.out_step)
        )
        width = ceil_div(columns.cells, ceil_div(columns.cells, max(widest, 1)))
        whole = cls(geometry, rows, columns, tile, width, rows.cells)
        # Each further segment of rows repeats `lag` steps, so they come only to fill the SMs.
        segments = max(budget.blocks * target.sms // math.prod(whole.grid), 1)
        height = max(ceil_div(rows.cells, segments), min(whole.lag + 1, rows.cells))
        stages = min(
            2 + rows.in_step,
            max(_STAGED_BYTES // (math.prod(whole.in_box) * step.dtype.itemsize), 2),
        )
        return dataclasses.replace(whole, height=height, stages=stages)

    @property
    def lag(self) -> int:
        """Steps from a cell's first input row to its last."""
        return self.rows.spread // self.rows.in_step

    @property
    def steps(self) -> int:
        return self.height + self.lag

    @property
    def grid(self) -> tuple[int, ...]:
        sizes = (
            self.geometry.batch,
            self.rows.cells,
            self.columns.cells,
            self.geometry.in_channels,
        )
        each = (self.tile.rows, self.height, self.width, self.tile.columns)
        return tuple(map(ceil_div, sizes, each))

    @property
    def in_box(self) -> tuple[int, ...]:
        return (
            self.tile.rows,
            self.rows.in_step,
            self.columns.inputs_for(self.width),
            self.tile.columns,
        )

    @property
    def out_box(self) -> tuple[int, ...]:
        return (
            self.tile.rows,
            self.rows.out_step,
            self.columns.out_step * self.width,
            self.tile.columns,
        )

    def _window(
        self, ref: Any, block: Sequence[Array], box: Sequence[int], row: Any, column: Any
    ) -> Any:
        starts = (block[0] * self.tile.rows, row, column, block[3] * self.tile.columns)
        return ref.at[tuple(map(pl.ds, starts, box))]

    def _in_origin(self, block: Sequence[Array], step: Any) -> tuple[Array, Array]:
        row = (block[1] * self.height + step) * self.rows.in_step + self.rows.first
        return row, block[2] * (self.width * self.columns.in_step) + self.columns.first

    def _out_origin(self, block: Sequence[Array], step: Any) -> tuple[Array, Array]:
        return (block[1] * self.height + step) * self.rows.out_step, block[2] * self.out_box[2]

    def in_window(self, ref: Any, block: Sequence[Array], step: Any) -> Any:
        return self._window(ref, block, self.in_box, *self._in_origin(block, step))

    def out_window(self, ref: Any, block: Sequence[Array], step: Any) -> Any:
        return self._window(ref, block, self.out_box, *self._out_origin(block, step))

    def _all(self, block: Sequence[Array], conditions: Sequence[Array]) -> Array | None:
        """Where the scalar `conditions` hold and there is an image; `None` is everywhere."""
        batch, images = self.geometry.batch, self.tile.rows
        if not conditions and not batch % images:
            return None
        holds = functools.reduce(operator.and_, conditions, jnp.bool_(True))
        if not batch % images:
            return holds
        return self.tile.indices(0) < jnp.where(holds, batch - block[0] * images, 0)

    def is_input(self, block: Sequence[Array], step: Any, source: Place) -> Array | None:
        """Where a step's value is not padding."""
        row, column = map(operator.add, self._in_origin(block, step), source)
        (top, bottom), (left, right) = self.rows.in_range, self.columns.in_range
        conditions = [row >= top, row < bottom]
        leftmost = self.columns.first + source[1]
        if leftmost < left:
            conditions.append(column >= left)
        if leftmost + (self.grid[2] - 1) * self.width * self.columns.in_step >= right:
            conditions.append(column < right)
        return self._all(block, conditions)

    def is_output(self, block: Sequence[Array], step: Any, place: Place) -> Array | None:
        """Where a step's result does not overhang."""
        last = self._out_origin([n - 1 for n in self.grid], self.height - 1)  # type: ignore[misc]
        sizes = (self.rows.out_size, self.columns.out_size)
        sides = zip(self._out_origin(block, step), last, place, sizes, strict=True)
        return self._all(
            block, [at + own < size for at, end, own, size in sides if end + own >= size]
        )

    def terms(self) -> Iterator[Term]:
        """The products that a step's inputs take part in, input by input."""
        rows, columns = self.rows, self.columns
        for row, column in self.sources:
            for down, across in itertools.product(rows.taps, columns.taps):
                age, in_row = divmod(down.offset - rows.first, rows.in_step)
                cell, off_grid = divmod(column - across.offset + columns.first, columns.in_step)
                if in_row == row and not off_grid and 0 <= cell < self.width:
                    place = (down.phase, cell * columns.out_step + across.phase)
                    yield Term(
                        (row, column), down.number * len(columns.taps) + across.number, age, place
                    )

    @property
    def sources(self) -> list[Place]:
        return list(itertools.product(range(self.in_box[1]), range(self.in_box[2])))

    @property
    def places(self) -> list[Place]:
        return list(itertools.product(range(self.out_box[1]), range(self.out_box[2])))
