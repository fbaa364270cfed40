"""Chooses a reduce-map step's launches, by rules on its sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jbn._src.mosaic.norm.grid import Grid, Matrix
from jbn._src.mosaic.norm.tile_choice import COLUMNS, STEP_BYTES, tiled_grid, vector_of
from jbn._src.mosaic.target import Target
from jbn._src.mosaic.tiles import LANES, WARPS, WORD_BYTES, Tile, power_of_two_below
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.reduce_map import Operands, ReduceMap
from jbn._src.steps.view import BITS, View

_WARPGROUPS = 4  # Fills an SM, at 128 registers a thread.
_LONE_STEP = 16  # A thread's elements of each tensor, in a block that takes one step and goes.
_MOST_TURNS = 512  # Bounds the rounding error of a thread's running sums.
_SPARSE_BYTES = 1 << 20  # A tensor for which such blocks would be too few.
_MOST_LONE_ROWS = 1024  # However narrow, each row of a strip is a request to the cache.
_STASH_LOADS = 8
_STASHES_PER_SM = 4
_BESIDE_STASH_BYTES = 4864  # Totals, barriers, and what CUDA keeps of a block's shared memory.
_STASH_BLOCKS_PER_SM = 3
_MOST_BARRIERS = 32


class Schedule(NamedTuple):
    """The grid of each launch.

    With `reduce` alone, one launch does everything. With `map` too, each of its blocks finishes
    the partial totals for itself, unless a launch in between does so once, on `finish`.
    """

    matrix: Matrix
    reduce: Grid | None = None
    finish: Grid | None = None
    map: Grid | None = None


def _matrix(view: View, packs: bool, wide: np.dtype) -> Matrix:
    layers = BITS if packs else 1
    by_plane = view.inner >= LANES
    planes, columns = (view.channels, view.inner) if by_plane else (1, view.row_length)
    return Matrix(view.rows // layers, layers, planes, columns, by_plane, wide)


def _finishing(view: View, reduce: Grid) -> Grid:
    """The grid that merges the partial totals of `reduce`, and each channel's columns too."""
    matrix = reduce.matrix.partials(reduce.parts)
    if matrix.channels != view.channels:
        shape = (view.channels, view.inner) if view.inner > 1 else (1, view.channels)
        matrix = Matrix(reduce.parts * view.fold, 1, *shape, view.inner > 1, matrix.wide)
    return merging(matrix)


def merging(matrix: Matrix) -> Grid:
    """The grid that merges a matrix of partial totals in one launch."""
    tile = Tile.within(matrix.rows, matrix.columns, wanted_columns=8, vector=vector_of(matrix))
    return Grid.of(matrix, tile, 2).shared(_WARPGROUPS, parts=1)


def _stashing(matrix: Matrix, dtypes: Sequence[np.dtype], target: Target) -> Grid | None:
    """A grid whose clusters each hold one plane in shared memory, and so read it only once."""
    tile = Tile.within(
        matrix.rows, matrix.columns, wanted_columns=COLUMNS, vector=vector_of(matrix)
    )
    tiled = Grid.of(matrix, tile, _STASH_LOADS)
    # TMA needs rows that start on 16 bytes, and tiles that start on 128.
    if any(matrix.columns * d.itemsize % 16 for d in dtypes) or tile.warps != (WARPS, 1):
        return None
    if np.float64 in dtypes:  # Mosaic does not copy it.
        return None
    element_bytes = sum(1 if d == np.uint8 else d.itemsize * matrix.layers for d in dtypes)
    step_bytes = element_bytes * tiled.places_per_step * math.prod(tile.shape)
    parts, most_parts = 1, power_of_two_below(min(target.largest_cluster, tiled.steps))
    wanted_bytes = target.shared_bytes // _STASHES_PER_SM - _BESIDE_STASH_BYTES
    while parts < most_parts and tiled.steps * step_bytes > parts * wanted_bytes:
        parts *= 2
    grid = tiled.shared(1, parts=parts)
    if (
        grid.turns * step_bytes > target.shared_bytes - _BESIDE_STASH_BYTES
        or grid.turns > _MOST_BARRIERS
    ):
        return None
    # Blocks wait for their loads and for each other, which only more blocks can hide.
    if grid.teams * parts < _STASH_BLOCKS_PER_SM * target.sms:
        return None
    return dataclasses.replace(grid, stashes=True)


def _suits_one_launch(grid: Grid, sms: int) -> bool:
    is_short = grid.matrix.by_plane or grid.matrix.rows * grid.matrix.layers <= _MOST_LONE_ROWS
    return is_short and grid.shared(_WARPGROUPS, parts=1).turns <= 2 and grid.teams <= sms


def _shortened(tiled: Callable[[int], Grid], step_bytes: int, view: View, sms: int) -> Grid:
    """`tiled(step_bytes)`, or with shorter steps where these would leave most workers idle."""
    grid = tiled(step_bytes)
    is_whole = grid.matrix.channels == view.channels
    if is_whole and _suits_one_launch(grid, sms):
        workers = _WARPGROUPS * grid.teams
    elif is_whole and grid.tile.columns >= LANES:  # Each block of the map merges every part.
        return grid
    else:
        workers = _WARPGROUPS * sms // 2
    while grid.teams * grid.steps < workers and step_bytes > WORD_BYTES:
        step_bytes //= 2
        grid = tiled(step_bytes)
    return grid


def _filling(grid: Grid, sms: int) -> Grid:
    """Shares `grid` among about as many workers as the SMs hold at once."""
    enough_parts = ceil_div(grid.steps, _MOST_TURNS)
    if _suits_one_launch(grid, sms):
        return grid.shared(_WARPGROUPS, parts=1)
    places = sms * _WARPGROUPS
    for warpgroups in (4, 2, 1) if grid.teams <= sms else (2, 1):
        parts = max(places // (warpgroups * grid.teams), ceil_div(enough_parts, warpgroups))
        shared = grid.shared(warpgroups, parts=parts)
        workers = shared.teams * shared.workers
        # Larger blocks leave fewer partial totals, but can leave SMs idle.
        fill = workers / (ceil_div(workers, places) * places)
        if shared.warpgroups == warpgroups and (fill > 0.85 or shared.parts < parts):
            break
    return shared


def choose(step: ReduceMap, operands: Operands, packs: bool, target: Target) -> Schedule:
    """`packs` tells that a tensor, in or out, holds one bit for each element."""
    view, matrix = step.view, _matrix(step.view, packs, operands.working_type)
    dtypes = [tensor.dtype for tensor in jax.tree.leaves(operands.tensors)]
    itemsizes = [dtype.itemsize for dtype in dtypes if dtype != np.uint8]
    tensor_bytes = math.prod(view.shape) * max(itemsizes)
    cached = tensor_bytes <= target.cached_bytes
    tiled = functools.partial(tiled_grid, matrix, itemsizes, target, cached)
    # Many short blocks balance the SMs better than a few long ones.
    lone = tiled(_LONE_STEP * sum(itemsizes) // (4 if tensor_bytes <= _SPARSE_BYTES else 1))
    mapping = lone.shared(1, parts=lone.steps) if step.map else None
    if not step.reduction:
        return Schedule(matrix, map=mapping)
    if lone.bundles:
        return Schedule(matrix, tiled(STEP_BYTES // 2))
    if step.map and matrix.by_plane and (stashing := _stashing(matrix, dtypes, target)):
        return Schedule(matrix, stashing)

    # Short steps let a small tensor overlap its loads with its arithmetic at all.
    step_bytes = STEP_BYTES // (2 if 4 * tensor_bytes <= target.cached_bytes else 1)
    grid = _shortened(tiled, step_bytes, view, target.sms)
    # Loads of under a word need more threads to keep memory busy, and leave registers for them.
    narrow = matrix.by_plane and grid.tile.vector * max(itemsizes) < WORD_BYTES
    grid = _filling(grid, target.sms * (2 if narrow else 1))
    streaming = dataclasses.replace(grid, streams=cached and not target.interpreted)
    if matrix.channels == view.channels and grid.parts == 1:
        return Schedule(matrix, streaming)
    if matrix.channels == view.channels and step.map and cached:
        return Schedule(matrix, grid, map=streaming)
    if mapping:
        mapping = dataclasses.replace(mapping, streams=streaming.streams)
    return Schedule(matrix, grid, _finishing(view, grid), mapping)
