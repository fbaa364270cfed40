"""Tiles in registers, and how they cover an axis of any length without padding."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn.formulas.sweep import Across

LANES, WARPS = 32, 4
THREADS = LANES * WARPS


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, or 1."""
    return 1 << max(n.bit_length() - 1, 0)


@dataclasses.dataclass(frozen=True)
class Tile:
    """A warpgroup's `rows` by `across` threads, each holding `vector` adjacent columns.

    In a tile of under 128 threads, the spare threads repeat the others' work.
    """

    rows: int
    across: int
    vector: int

    @classmethod
    def within(cls, rows: int, columns: int, *, wanted_columns: int, vector: int) -> "Tile":
        """A tile no larger than `rows` by `columns`, whose vectors stay aligned in every row."""
        vector = min(vector, columns & -columns)
        widest = min(power_of_two_below(columns // vector), THREADS)
        across = min(widest, LANES, max(wanted_columns // vector, 1))
        down = min(power_of_two_below(rows), THREADS // across)
        across = min(widest, THREADS // down)  # Few rows leave threads for more columns.
        if down * across == THREADS:
            return cls(down, across, vector)
        across = min(across, LANES)  # Too small for four warps, so size it for one.
        return cls(min(down, LANES // across), across, vector)

    @property
    def columns(self) -> int:
        return self.across * self.vector

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @functools.cached_property
    def layout(self) -> Any:
        threads = self.rows * self.across
        warps = WARPS if threads == THREADS else 1
        warps_down = warps if self.across <= LANES else 1
        warp_tile = (self.rows // warps_down, self.columns * warps_down // warps)

        def repeated(times: int) -> tuple[Any, ...]:
            return (plgpu.Replicated(times),) if times > 1 else ()

        # Tiled, the axes are (warp row, warp column, lane row, lane column, vector).
        layout = mgpu.TiledLayout(
            plgpu.Tiling((self.shape, warp_tile, (self.vector,))),
            (*repeated(WARPS // warps), -5, -4),
            (*repeated(LANES * warps // threads), -3, -2),
            -1,
            _check_canonical=False,
        ).canonicalize()
        return plgpu.Layout.TILED(
            layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim
        )

    def load(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def load_row(self, ref: Any) -> Array:
        """One value for each column."""
        return plgpu.load(ref, layout=self.layout.reduce(0), optimized=False)

    def spread(self, row: Array) -> Array:
        """Repeats one value for each column, or one scalar, over the tile."""
        repeated = lax.broadcast_in_dim(row, self.shape, (1,) if jnp.ndim(row) else ())
        return plgpu.layout_cast(repeated, self.layout)

    def indices(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def reductions(self, *, columns_too: bool) -> Across:
        """Reductions down the rows, and perhaps on to a scalar."""

        def over(reduce: Any) -> Any:
            return lambda x: reduce(reduce(x, (0,)), (0,)) if columns_too else reduce(x, (0,))

        return Across(over(lax.reduce_sum), over(lax.reduce_max), self.spread)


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
    def of(cls, size: int, tile: int, wanted_unroll: int) -> "Span":
        tiles = -(-size // tile)
        steps = -(-tiles // max(wanted_unroll, 2 if size % tile else 1))
        # An exact fit needs no masks, and is worth a somewhat shorter step.
        exact = (u for u in range(wanted_unroll, wanted_unroll * 2 // 3, -1) if tiles % u == 0)
        unroll = -(-tiles // steps)
        return cls(size, tile, unroll if size % tile else next(exact, unroll))

    @property
    def steps(self) -> int:
        return -(-self.size // (self.tile * self.unroll))

    def tiles(self, step: Array) -> list[Start]:
        spare = self.steps * self.unroll - -(-self.size // self.tile)
        base = step * (self.unroll * self.tile)
        starts = []
        for offset in range(-spare * self.tile, (self.unroll - spare) * self.tile, self.tile):
            if offset < 0:
                starts.append(Start(jnp.maximum(base + offset, 0), covered=-(base + offset)))
            elif len(starts) == self.unroll - 1 and self.size % self.tile:
                start = jnp.minimum(base + offset, self.size - self.tile)
                starts.append(Start(start, covered=base + offset - start))
            else:
                starts.append(Start(base, offset))
        return starts
