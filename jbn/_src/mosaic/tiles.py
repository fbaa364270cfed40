"""Tiles in registers, and how they cover an axis of any length without padding."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import versions
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.reduce_map import Across

LANES, WARPS = 32, 4
THREADS = LANES * WARPS
WORD_BYTES = 4


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


def power_of_two_in(n: int) -> int:
    """The largest power of two that divides `n`."""
    return n & -n


def tiled_layout(tiles: Any, warp_axes: Any, lane_axes: Any) -> Any:
    """The layout that spreads these axes of a tiled array over warps and lanes."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_axes, lane_axes, -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A matrix in a warpgroup's registers. Threads that it leaves over repeat the others' work.

    Attributes:
        lanes: How a warp's lanes lie, down the rows and across the columns.
        warps: The same for the warps: all four, or (1, 1).
        vector: Adjacent columns in each thread.
        repeats: How often all that repeats, down and across.
    """

    lanes: tuple[int, int]
    warps: tuple[int, int]
    vector: int
    repeats: tuple[int, int] = (1, 1)

    @classmethod
    def within(cls, rows: int, columns: int, *, wanted_columns: int, vector: int) -> "Tile":
        """A tile no larger than `rows` by `columns`, whose vectors stay aligned in every row."""
        vector = min(vector, power_of_two_in(columns))
        tallest, widest = power_of_two_below(rows), power_of_two_below(columns // vector)
        # Few rows leave threads for more columns.
        across = min(widest, LANES, max(wanted_columns // vector, THREADS // tallest, 1))
        lanes = (min(tallest, LANES // across), across)
        if tallest >= WARPS * lanes[0]:
            return cls(lanes, (WARPS, 1), vector)
        return cls(lanes, (1, WARPS) if widest >= WARPS * across else (1, 1), vector)

    @classmethod
    def row(cls, columns: int) -> "Tile":
        """One row, which each warp holds whole."""
        lanes = min(LANES, power_of_two_in(columns))
        return cls((1, lanes), (1, 1), 1, (1, columns // lanes))

    def no_taller_than(self, rows: int) -> "Tile":
        """A tile of the same columns."""
        if rows >= self.rows:
            return self
        lanes = (min(self.lanes[0], power_of_two_below(rows)), self.lanes[1])
        return Tile(lanes, (1, self.warps[1]), self.vector)

    @property
    def rows(self) -> int:
        return self.repeats[0] * self.warps[0] * self.lanes[0]

    @property
    def columns(self) -> int:
        return self.repeats[1] * self.warps[1] * self.lanes[1] * self.vector

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @functools.cached_property
    def layout(self) -> Any:
        warp_tile = (self.lanes[0], self.lanes[1] * self.vector)
        group_tile = (self.warps[0] * warp_tile[0], self.warps[1] * warp_tile[1])

        def repeated(times: int) -> tuple[Any, ...]:
            return (plgpu.Replicated(times),) if times > 1 else ()

        # Tiled, the axes end in (warp row, warp column, lane row, lane column, vector).
        return tiled_layout(
            (group_tile, warp_tile, (self.vector,)),
            (*repeated(WARPS // math.prod(self.warps)), -5, -4),
            (*repeated(LANES // math.prod(self.lanes)), -3, -2),
        )

    def load(self, ref: Any, along: int = 0) -> Array:
        """Loads a tile, a scalar, or a vector that is to be spread `along` one axis."""
        if not ref.shape:
            return ref[...]
        layout = self.layout if len(ref.shape) == 2 else self.layout.reduce(along)
        return plgpu.load(ref, layout=layout, optimized=False)

    def spread(self, values: Array, along: int = 0) -> Array:
        """Repeats a scalar over the tile, or a vector `along` one axis of it."""
        kept_axes = (1 - along,) if jnp.ndim(values) else ()
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self.shape, kept_axes), self.layout)

    def indices(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def across(self, *axes: int) -> Across:
        """Reductions along one axis or both."""

        def over(reduce: Any) -> Any:
            return lambda x: functools.reduce(lambda x, axis: reduce(x, (axis,)), axes[::-1], x)

        spread = functools.partial(self.spread, along=axes[0])
        return Across(over(lax.reduce_sum), over(lax.reduce_max), spread)


def store(ref: Any, value: Array) -> None:
    if value.size == 1:  # Mosaic stores a single element only as a scalar.
        while value.ndim:
            ref, value = ref.at[0], lax.reduce_max(value, (0,))
    versions.store(ref, value.astype(ref.dtype))


class Start(NamedTuple):
    """A tile begins at `base + offset`, and another tile has its first `covered` indices too.

    Kept apart from `base`, a fixed `offset` costs no address arithmetic.
    """

    base: Array
    offset: int = 0
    covered: Array | None = None


@dataclasses.dataclass(frozen=True)
class Span:
    """Covers `size` indices in steps of `unroll` tiles, each `tile` long.

    No tile leaves the axis. The last one is moved back to end with it, and the first step repeats
    its first tile as often as it has room to spare. Sums skip what is covered twice; stores write
    it twice, from one warpgroup as long as `unroll` is 2 or more.
    """

    size: int
    tile: int
    unroll: int

    @classmethod
    def of(cls, size: int, tile: int, wanted_unroll: int, *, stores: bool = True) -> "Span":
        tiles = ceil_div(size, tile)
        steps = ceil_div(tiles, max(wanted_unroll, 2 if stores and size % tile else 1))
        # An exact fit needs no masks, and is worth a somewhat shorter step.
        exact = (u for u in range(wanted_unroll, wanted_unroll * 2 // 3, -1) if tiles % u == 0)
        unroll = ceil_div(tiles, steps)
        return cls(size, tile, unroll if size % tile else next(exact, unroll))

    @property
    def steps(self) -> int:
        return ceil_div(self.size, self.tile * self.unroll)

    def tiles(self, step: Array) -> list[Start]:
        spare = self.steps * self.unroll - ceil_div(self.size, self.tile)
        base = step * (self.unroll * self.tile)
        starts = []
        # Selects rather than clamps: ptxas 13 can drop the sign in `max(constant - index, 0)`.
        for offset in range(-spare * self.tile, (self.unroll - spare) * self.tile, self.tile):
            if offset < 0:
                covered = jnp.where(step == 0, jnp.int32(-offset), 0)
                starts.append(Start(base + offset + covered, covered=covered))
            elif len(starts) == self.unroll - 1 and self.size % self.tile:
                covered = jnp.where(step == self.steps - 1, jnp.int32(-self.size % self.tile), 0)
                starts.append(Start(base + offset - covered, covered=covered))
            else:
                starts.append(Start(base, offset))
        return starts
