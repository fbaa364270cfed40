"""Chooses the launches and tiles for a sweep."""

import dataclasses

from jbn.formulas.sweep import Sweep, Values
from jbn.formulas.view import View
from jbn.kernels.grid import Grid, Matrix


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The grid of each phase's launch.

    `finish` may be `reduce` itself, for one launch, or `None` to leave it to XLA. Without `map`,
    the launch that finishes also maps.
    """

    matrix: Matrix
    reduce: Grid | None = None
    finish: Grid | None = None
    map: Grid | None = None


def matrix_of(view: View, layers: int, by_plane: bool) -> Matrix:
    if by_plane:
        return Matrix(view.rows // layers, layers, view.channels, view.inner, by_plane)
    return Matrix(view.rows // layers, layers, 1, view.row_length, by_plane)


def choose(sweep: Sweep, view: View, tensors: Values, layers: int, cores: int) -> Schedule:
    matrix = matrix_of(view, layers, view.inner >= 32)
    base = Grid.of(matrix, columns=64, vector=4, loads=8)
    mapping = base.shared(warpgroups=1, parts=base.steps) if sweep.apply else None
    if not sweep.reduction:
        return Schedule(matrix, map=mapping)
    grid = base.shared(warpgroups=4, parts=min(32, max(1, cores // base.teams)))
    if matrix.channels != view.channels:
        return Schedule(matrix, grid, None, mapping)
    if grid.parts == 1 or (grid.parts <= 8 and grid.strips_per_team == 1):
        return Schedule(matrix, grid, grid)
    return Schedule(
        matrix,
        grid,
        grid if False else dataclasses.replace(grid, **({} if sweep.apply else {"parts": 1})),
    )
