"""How one launch shares a tensor out among blocks and warpgroups."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jbn._src.mosaic.tiles import LANES, Span, Start, Tile, power_of_two_below
from jbn._src.steps.geometry import ceil_div


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A tensor as the kernels index it: `[rows, layers, planes, columns]`.

    With `by_plane`, each plane is one channel. Without, there is one plane and each column holds
    one channel. `layers` is 8 where a byte holds a bit of eight adjacent rows, else 1.
    Formulas and totals have the type `wide`.
    """

    rows: int
    layers: int
    planes: int
    columns: int
    by_plane: bool
    wide: Any = jnp.float32

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.rows, self.layers, self.planes, self.columns

    def partials(self, parts: int) -> "Matrix":
        """The matrix that holds `parts` values for each of these channels."""
        rows, columns = (1, parts) if self.by_plane else (parts, self.columns)
        return Matrix(rows, 1, self.planes, columns, self.by_plane, self.wide)

    @property
    def channels(self) -> int:
        return self.planes if self.by_plane else self.columns


Place = tuple[Start, Start]  # Of a tile, down the rows and across the columns.


@dataclasses.dataclass(frozen=True)
class Grid:
    """A *strip* is a plane, or one tile's width of columns. A *team* of blocks shares each strip.

    Their warpgroups, the *workers*, take its steps in turn. Where tiles do not divide the columns,
    each team has two strips, so that the same worker stores both sides of the overlap.

    Attributes:
        matrix: The tensors' shape.
        tile: What a worker loads at once.
        rows: The tiles of a step, down the rows.
        columns: The same across a plane, or else the strips of a team.
        warpgroups: In each block.
        parts: The blocks of a team.
        loads_ahead: Whether a worker loads the next step before it works on this one.
        streams: Whether the map asks the cache not to keep what it touches.
        stashes: Whether the tensors stay in shared memory between the reduction and the map.
        bundles: Whether a strip is as many planes as a tile has rows, and a tile lies in one row.
    """

    matrix: Matrix
    tile: Tile
    rows: Span
    columns: Span
    warpgroups: int = 1
    parts: int = 1
    loads_ahead: bool = False
    streams: bool = False
    stashes: bool = False
    bundles: bool = False

    @classmethod
    def of(cls, matrix: Matrix, tile: Tile, loads: int, *, bundles: bool = False) -> "Grid":
        """One warpgroup a strip, with near `loads` tiles a step."""
        loads = max(loads // matrix.layers, 1)
        across = Span.of(matrix.columns, tile.columns, loads if matrix.by_plane else 1)
        loads = max(loads // across.unroll, 1) if matrix.by_plane else loads
        down = Span.of(matrix.rows, 1 if bundles else tile.rows, loads)
        return cls(matrix, tile, down, across, bundles=bundles)

    def over_partials(self, parts: int) -> "Grid":
        """The grid on which each of these blocks reads all `parts` partial totals of its strips."""
        if self.matrix.by_plane:
            tile = Tile.row(min(LANES, power_of_two_below(parts)))
            columns = Span.of(parts, tile.columns, 4, stores=False)
            return Grid(self.matrix.partials(parts), tile, Span(1, 1, 1), columns, self.warpgroups)
        tile = self.tile.no_taller_than(parts)
        tiles_each = ceil_div(parts, tile.rows * self.warpgroups)
        rows = Span.of(parts, tile.rows, min(tiles_each, 16 // tile.vector), stores=False)
        return Grid(self.matrix.partials(parts), tile, rows, self.columns, self.warpgroups)

    def shared(self, warpgroups: int, *, parts: int) -> "Grid":
        """The same tiles for up to this many workers, each of which gets a step."""
        # Merging a plane across warps takes a scratch buffer, of which a block has one.
        across_warps = self.matrix.by_plane and self.tile.warps[1] > 1
        warpgroups = 1 if across_warps else min(warpgroups, self.steps)
        parts = max(min(parts, self.steps // warpgroups), 1)
        return dataclasses.replace(self, warpgroups=warpgroups, parts=parts)

    @property
    def clustered(self) -> bool:
        """Whether each team is a cluster."""
        return self.stashes and self.parts > 1

    @property
    def planes_per_strip(self) -> int:
        return self.tile.rows if self.bundles else 1

    @property
    def teams(self) -> int:
        return (
            self.matrix.planes // self.planes_per_strip
            if self.matrix.by_plane
            else self.columns.steps
        )

    @property
    def strips_per_team(self) -> int:
        return 1 if self.matrix.by_plane else self.columns.unroll

    @property
    def steps(self) -> int:
        """Steps in one strip."""
        return self.rows.steps * (self.columns.steps if self.matrix.by_plane else 1)

    @property
    def workers(self) -> int:
        return self.parts * self.warpgroups

    @property
    def turns(self) -> int:
        """The most steps that one worker takes."""
        return ceil_div(self.steps, self.workers)

    @property
    def places_per_step(self) -> int:
        return self.rows.unroll * (self.columns.unroll if self.matrix.by_plane else 1)

    def strips(self, team: Array) -> list[Array]:
        """A team's strips, each as its first plane or its first column."""
        if self.matrix.by_plane:
            return [team * self.planes_per_strip]
        return [start.base + start.offset for start in self.columns.tiles(team)]

    def channel_values(self, vector: Any, strip: Array) -> Array:
        """Loads a strip's part of a per-channel vector."""
        if self.bundles:
            return self.tile.load(vector.at[pl.ds(strip, self.tile.rows)], along=1)
        own = strip if self.matrix.by_plane else pl.ds(strip, self.tile.columns)
        return self.tile.load(vector.at[own])

    def places(self, strip: Array, step: Array) -> list[Place]:
        if self.matrix.by_plane:
            steps_across = jnp.int32(self.columns.steps)
            step, columns = (
                lax.div(step, steps_across),
                self.columns.tiles(lax.rem(step, steps_across)),
            )
        else:
            columns = [Start(strip)]
        return [(row, column) for row in self.rows.tiles(step) for column in columns]
