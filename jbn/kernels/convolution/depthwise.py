"""Depthwise convolution, by marching down the image.

A thread has two channels of one image, and a few adjacent columns. It reads each input row once,
and keeps in registers the output rows that are still incomplete. The copy engine supplies the
padding and clips what overhangs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn.formulas.convolution import Convolution
from jbn.formulas.geometry import OPERANDS, Geometry
from jbn.formulas.sweep import Values
from jbn.kernels.convolution.common import Refs, ceil_div, epilogue, fetch, launch
from jbn.kernels.convolution.stencil import Stencil, stencils_over
from jbn.kernels.convolution.support import depthwise_channels
from jbn.kernels.hardware import Hardware
from jbn.kernels.tiles import LANES, WARPS, Tile, store

_VECTOR = 2
_STAGED_BYTES = 72 << 10
_MOST_COLUMNS = 16


class Budget(NamedTuple):
    """A thread's registers for sums and weights, and the blocks to give each core."""

    registers: int
    blocks: int


_NARROW_WINDOW = Budget(registers=128, blocks=3)  # All resident at once.
_WIDE_WINDOW = Budget(registers=212, blocks=6)  # Two at a time, so more of them even out the end.


@dataclasses.dataclass(frozen=True)
class March:
    """A block takes `tile` (images by channels), `width` cells across and `height` cells down."""

    geometry: Geometry
    rows: Stencil
    columns: Stencil
    tile: Tile
    width: int
    height: int
    stages: int = 2

    @classmethod
    def of(
        cls, geometry: Geometry, rows: Stencil, columns: Stencil, itemsize: int, hardware: Hardware
    ) -> "March":
        across = depthwise_channels(geometry) // _VECTOR
        warps = max(across // LANES, 1)
        tile = Tile((max(LANES // across, 1), across // warps), (WARPS // warps, warps), _VECTOR)
        weights = _VECTOR * math.prod(geometry.window)
        per_cell = _VECTOR * (rows.spread // rows.in_step + 1) * rows.out_step * columns.out_step
        budget = _NARROW_WINDOW if 2 * weights < _NARROW_WINDOW.registers else _WIDE_WINDOW
        widest = min(
            (budget.registers - weights) // per_cell,
            _MOST_COLUMNS // max(columns.in_step, columns.out_step),
        )
        width = ceil_div(columns.cells, ceil_div(columns.cells, max(widest, 1)))
        whole = cls(geometry, rows, columns, tile, width, rows.cells)
        # Each further segment of rows repeats `lag` steps, so they come only to fill the cores.
        segments = max(budget.blocks * hardware.cores // math.prod(whole.grid), 1)
        height = max(ceil_div(rows.cells, segments), min(whole.lag + 1, rows.cells))
        stages = min(
            2 + rows.in_step, max(_STAGED_BYTES // (math.prod(whole.in_box) * itemsize), 2)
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

    def in_window(self, ref: Any, block: Sequence[Array], step: Any) -> Any:
        row = (block[1] * self.height + step) * self.rows.in_step + self.rows.first
        column = block[2] * (self.width * self.columns.in_step) + self.columns.first
        return self._window(ref, block, self.in_box, row, column)

    def out_window(self, ref: Any, block: Sequence[Array], step: Any) -> Any:
        row = (block[1] * self.height + step) * self.rows.out_step
        return self._window(ref, block, self.out_box, row, block[2] * self.out_box[2])

    def products(self, inputs: Any) -> Iterator[tuple[Array, int, int, tuple[int, int]]]:
        """Yields each value of a step's `inputs` with a tap that multiplies it.

        Then come how many steps ago the output row began, and the place in the `out_box`.
        """
        rows, columns = self.rows, self.columns
        for row, column in itertools.product(*map(range, self.in_box[1:3])):
            value = self.tile.load(inputs.at[:, row, column]).astype(jnp.float32)
            for down, across in itertools.product(rows.links, columns.links):
                age, in_row = divmod(down.offset - rows.first, rows.in_step)
                cell, off_grid = divmod(column - across.offset + columns.first, columns.in_step)
                if in_row == row and not off_grid and 0 <= cell < self.width:
                    place = (down.phase, cell * columns.out_step + across.phase)
                    yield value, down.tap * len(columns.links) + across.tap, age, place

    @property
    def places(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.out_box[1]), range(self.out_box[2])))

    def run(
        self, start: Callable[..., None], step: Callable[..., Any], carry: Any, ready: Any
    ) -> Any:
        """Folds `step(index, slot, carry)`, after `start(index, slot)` has fetched for it.

        `step` must end with a barrier, which frees the slot.
        """
        for index in range(min(self.stages, self.steps)):
            start(index, index)

        def body(index: Array, carry: Any) -> Any:
            slot = lax.rem(index, jnp.int32(self.stages))
            plgpu.barrier_wait(ready.at[slot])
            carry = step(index, slot, carry)
            pl.when(index + self.stages < self.steps)(lambda: start(index + self.stages, slot))
            return carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.steps), body, carry)


def _convolve(
    convolution: Convolution,
    march: March,
    block: Sequence[Array],
    ins: Refs,
    outs: Refs,
    scratch: Refs,
) -> None:
    tile = march.tile
    channels = pl.ds(block[3] * tile.columns, tile.columns)
    taps = ins["vectors"].shape[0] - len(ins["names"])
    vectors = [
        tile.spread(tile.load(ins["vectors"].at[n, channels]))
        for n in range(ins["vectors"].shape[0])
    ]
    weights, channel = vectors[:taps], dict(zip(ins["names"], vectors[taps:], strict=True))
    zero = tile.spread(jnp.float32(0))

    def start(index: Any, slot: Any) -> None:
        ready = scratch["ready"].at[slot]
        fetch(march.in_window(ins["source"], block, index), scratch["source"].at[slot], ready)
        for name, ref in ins["others"].items():
            window = march.out_window(ref, block, index - march.lag)
            fetch(window, scratch["others"][name].at[slot], ready)

    def step(index: Array, slot: Array, earlier: list[Any]) -> list[Any]:
        sums = [dict(row) for row in (dict.fromkeys(march.places, zero), *earlier)]
        for value, tap, age, place in march.products(scratch["source"].at[slot]):
            sums[age][place] += value * weights[tap]
        buffer = lax.rem(index, jnp.int32(2))
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        for (row, column), product in sums.pop().items():
            others = {
                k: tile.load(ref.at[slot, :, row, column]) for k, ref in scratch["others"].items()
            }
            for name, value in epilogue(convolution, product, others, channel).items():
                store(scratch["outs"][name].at[buffer, :, row, column], value)
        plgpu.commit_smem()

        @pl.when(index >= march.lag)
        def _() -> None:
            for name, ref in outs.items():
                window = march.out_window(ref, block, index - march.lag)
                plgpu.copy_smem_to_gmem(
                    scratch["outs"][name].at[buffer], window, commit_group=False
                )

        plgpu.commit_smem_to_gmem_group()
        return sums

    march.run(start, step, [dict.fromkeys(march.places, zero)] * march.lag, scratch["ready"])
    plgpu.wait_smem_to_gmem(0)


def _correlate(march: March, block: Sequence[Array], ins: Refs, outs: Refs, scratch: Refs) -> None:
    """Sums `x * dy` for each tap. The rows of `dy` wait in registers for their rows of `x`."""
    tile = march.tile
    zero = tile.spread(jnp.float32(0))

    def start(index: Any, slot: Any) -> None:
        ready = scratch["ready"].at[slot]
        fetch(march.in_window(ins["x"], block, index), scratch["x"].at[slot], ready)
        # The last rows of `dy` are the next segment's. Far outside the image, they read as zero.
        own = jnp.where(index < march.height, index, march.rows.cells)
        fetch(march.out_window(ins["dy"], block, own), scratch["dy"].at[slot], ready)

    def step(index: Array, slot: Array, carry: tuple[list[Array], list[Any]]) -> Any:
        sums, dy = list(carry[0]), scratch["dy"].at[slot]
        newest = {p: tile.load(dy.at[:, p[0], p[1]]).astype(jnp.float32) for p in march.places}
        rows = [newest, *carry[1]]
        for value, tap, age, place in march.products(scratch["x"].at[slot]):
            sums[tap] += value * rows[age][place]
        plgpu.commit_smem()
        return sums, rows[:-1]

    taps = math.prod(march.geometry.window)
    carry = ([zero] * taps, [dict.fromkeys(march.places, zero)] * march.lag)
    sums, _ = march.run(start, step, carry, scratch["ready"])
    # Side by side, the taps share the barriers of one sum across warps.
    store(outs["partials"].at[tuple(block)], jnp.concatenate(sums, axis=1).sum(0))


def _staged(march: March, box: Sequence[int], tensor: Array) -> Any:
    return plgpu.SMEM((march.stages, *box), tensor.dtype)


def _weight_gradient(convolution: Convolution, march: March, tensors: Values) -> Values:
    geometry, taps = march.geometry, math.prod(march.geometry.window)
    scratch = {
        "x": _staged(march, march.in_box, tensors["x"]),
        "dy": _staged(march, march.out_box, tensors["dy"]),
        "ready": plgpu.Barrier(num_arrivals=2, num_barriers=march.stages),
    }
    outs = {"partials": jax.ShapeDtypeStruct((*march.grid, taps * march.tile.columns), jnp.float32)}
    body = functools.partial(_correlate, march)
    partials = launch("jbn_depthwise_weights", body, march.grid, tensors, outs, scratch)["partials"]
    totals = partials.reshape(-1, march.grid[3], taps, march.tile.columns).sum(0)
    dkernel = totals.swapaxes(0, 1).reshape(taps, -1)[:, : geometry.in_channels]
    return epilogue(convolution, dkernel.reshape(geometry.kernel_shape), {}, {})


def run(convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware) -> Values:
    """Returns the output tensors of any direction."""
    geometry, direction = convolution.geometry, convolution.direction
    source = tensors[OPERANDS[direction][0]]
    source, (rows, columns) = stencils_over(source, direction, geometry, hardware)
    march = March.of(geometry, rows, columns, source.dtype.itemsize, hardware)
    if direction == "weights":
        return _weight_gradient(convolution, march, {"x": source, "dy": tensors["dy"]})
    others = {name: tensor for name, tensor in tensors.items() if name not in OPERANDS[direction]}
    vectors = [
        v.reshape(-1, geometry.in_channels).astype(jnp.float32)
        for v in (tensors["kernel"], *channel.values())
    ]
    overhang = -geometry.in_channels % march.tile.columns
    ins = {
        "source": source,
        "others": others,
        "vectors": jnp.pad(jnp.concatenate(vectors), ((0, 0), (0, overhang))),
    }
    shape = (geometry.batch, march.rows.out_size, march.columns.out_size, geometry.in_channels)
    outs = {
        name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in convolution.out_types.items()
    }
    scratch = {
        "source": _staged(march, march.in_box, source),
        "others": {name: _staged(march, march.out_box, tensor) for name, tensor in others.items()},
        "outs": {name: plgpu.SMEM((2, *march.out_box), out.dtype) for name, out in outs.items()},
        "ready": plgpu.Barrier(num_arrivals=1 + len(others), num_barriers=march.stages),
    }

    def body(block: Sequence[Array], ins: Refs, outs: Refs, scratch: Refs) -> None:
        _convolve(convolution, march, block, ins | {"names": list(channel)}, outs, scratch)

    return launch("jbn_depthwise", body, march.grid, ins, outs, scratch)
