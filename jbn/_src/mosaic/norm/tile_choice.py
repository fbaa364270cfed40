"""Chooses the tile of a reduce-map step, by rules on its sizes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jbn._src.mosaic.norm.grid import Grid, Matrix
from jbn._src.mosaic.target import Target
from jbn._src.mosaic.tiles import (
    LANES,
    WARPS,
    WORD_BYTES,
    Tile,
    power_of_two_below,
    power_of_two_in,
)
from jbn._src.steps.view import is_small

_VECTOR_BYTES = 16  # Once widened. More loads no faster, and doubles the per-channel registers.
COLUMNS = 64  # A whole cache line in half precision.
STEP_BYTES = 128  # The most that a thread loads in a step. A loop keeps two steps in flight.
_MOST_BUNDLED_VALUES = 2048


def vector_of(matrix: Matrix) -> int:
    return min(_VECTOR_BYTES // np.dtype(matrix.wide).itemsize, power_of_two_in(matrix.columns))


def _column_tile(matrix: Matrix, itemsize: int, cached: bool, vector: int) -> Tile:
    # Memory favours wide strips, but they leave more partial totals for each block to merge.
    wide = itemsize == 2 and (matrix.columns >= 1024 or not cached)
    exact = power_of_two_in(matrix.columns)
    # Strips that overlap double a team's work, which costs a small tensor more than narrow ones.
    if exact < LANES and is_small(math.prod(matrix.shape), matrix.columns):
        return Tile.within(matrix.rows, exact, wanted_columns=exact, vector=vector)
    wanted = min(COLUMNS * (2 if wide else 1), exact) if exact >= LANES else COLUMNS
    return Tile.within(matrix.rows, matrix.columns, wanted_columns=wanted, vector=vector)


def _plane_tile(matrix: Matrix, vector: int) -> Tile:
    """One long row, if that overhangs little."""
    row = Tile((1, LANES), (1, WARPS), vector)
    if matrix.columns >= row.columns and -matrix.columns % row.columns <= matrix.columns // 10:
        return row
    return Tile.within(matrix.rows, matrix.columns, wanted_columns=COLUMNS, vector=vector)


def _bundle_tile(matrix: Matrix, vector: int) -> Tile:
    across = min(LANES, power_of_two_below(matrix.columns // vector))
    down = min(LANES // across, power_of_two_in(matrix.planes) // WARPS)
    return Tile((down, across), (WARPS, 1), vector)


def _is_bundled(matrix: Matrix, target: Target) -> bool:
    """Whether the planes are many, and so small that a block for each would mostly merge."""
    is_many = matrix.planes >= WARPS * target.sms and matrix.planes % WARPS == 0
    return is_many and math.prod(matrix.shape) <= matrix.planes * _MOST_BUNDLED_VALUES


def _register_bytes(grid: Grid, itemsizes: Sequence[int]) -> int:
    """What a thread holds of one step."""
    each = sum(max(grid.tile.vector * size, WORD_BYTES) for size in itemsizes)
    return each * grid.places_per_step * grid.matrix.layers


def tiled_grid(
    matrix: Matrix, itemsizes: Sequence[int], target: Target, cached: bool, step_bytes: int
) -> Grid:
    """A grid whose steps load about `step_bytes` a thread."""
    vector, bundles = vector_of(matrix), _is_bundled(matrix, target)
    while True:
        if matrix.by_plane:
            tile = (_bundle_tile if bundles else _plane_tile)(matrix, vector)
        else:
            tile = _column_tile(matrix, max(itemsizes), cached, vector)
        each = sum(max(vector * size, WORD_BYTES) for size in itemsizes)
        grid = Grid.of(matrix, tile, max(step_bytes // each, 1), bundles=bundles)
        held = _register_bytes(grid, itemsizes)
        if held <= STEP_BYTES or vector == 1 or vector * max(itemsizes) <= WORD_BYTES:
            return dataclasses.replace(grid, loads_ahead=held <= STEP_BYTES)
        vector //= 2
