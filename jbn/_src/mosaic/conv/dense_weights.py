"""The weight gradient of a dense convolution, as matrix products that sum over pixels.

A *unit* is one tap's chunk of input channels. A block multiplies a few units of `x` by the same
boxes of `dy`, over its share of the boxes. XLA adds the shares up, in a fixed order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv import boxes
from jbn._src.mosaic.conv.boxes import OPERAND
from jbn._src.mosaic.conv.common import fetch, launch, unravel
from jbn._src.mosaic.conv.stencil import Stencil, stencils_over
from jbn._src.mosaic.conv.support import has_wide_weight_tiles
from jbn._src.mosaic.hardware import CHUNK, Hardware
from jbn._src.mosaic.tiles import store
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.sweep import Values

_STAGES = 3
_PIXELS = CHUNK
_BLOCKS_PER_CORE = 2
_WIDE = 2 * CHUNK
_UNITS = 2


@dataclasses.dataclass(frozen=True)
class Correlation:
    """`counts` boxes cover `dy`, and `shares` blocks divide them."""

    stencils: Sequence[Stencil]
    box: tuple[int, ...]
    counts: tuple[int, ...]
    chunks: int
    units: int
    columns: int
    shares: int
    diagonal: bool

    def body(self, block: Sequence[Array], ins: Refs, outs: Refs, scratch: Refs) -> None:
        share, first_unit, column = block[0], block[1] * self.units, block[2] * self.columns
        steps = lax.div(math.prod(self.counts) + self.shares - 1 - share, jnp.int32(self.shares))
        dy, wide = scratch["dy"], self.columns > CHUNK

        def windows(index: Any) -> list[boxes.Window]:
            """A step's window of `x` for each unit. One past the last is computed, and dropped."""
            cells, found = unravel(index * self.shares + share, self.counts), []
            for number in range(self.units):
                *taps, chunk = unravel(
                    first_unit + number, (0, len(self.stencils[1].links), self.chunks)
                )
                offsets = [
                    s.first + tap * s.spacing[1] for s, tap in zip(self.stencils, taps, strict=True)
                ]
                channel = column if self.diagonal else chunk * CHUNK
                found.append(boxes.Window(self.box, cells, offsets, channel))
            return found

        def start(index: Any, slot: Any) -> None:
            ready, units = scratch["ready"].at[slot], windows(index)
            cells = units[0].cells
            for window, x in zip(units, scratch["x"], strict=True):
                fetch(window.of(ins["x"]), x.box(slot), ready)
            if wide:
                channels = ins["dy"].shape[1] // math.prod(self.counts[1:])
                pixel = (cells[1] * self.counts[2] + cells[2]) * channels
                source = ins["dy"].at[
                    pl.ds(cells[0] * _PIXELS, _PIXELS),
                    pl.ds(pl.multiple_of(pixel + column, CHUNK), self.columns),
                ]
                fetch(source, dy.at[slot], ready)
            else:
                window = boxes.Window(self.box, cells, (0, 0), column)
                fetch(window.of(ins["dy"]), dy.box(slot), ready)

        def multiply(accumulators: Sequence[Any], slot: Array) -> None:
            matrix = dy.at[slot] if wide else dy.matrix(slot)
            for accumulator, x in zip(accumulators, scratch["x"], strict=True):
                plgpu.wgmma(accumulator, x.matrix(slot).transpose((1, 0)), matrix)

        shapes = [(CHUNK, self.columns)] * self.units
        sums = boxes.accumulate(shapes, steps, _STAGES, start, multiply, scratch["ready"])
        for number, total in enumerate(sums):
            unit = first_unit + number
            store(outs["partials"].at[share, unit, :, pl.ds(column, self.columns)], total)


def run(convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware) -> Values:
    """Returns the weight gradient."""
    geometry = boxes.flattened(convolution.geometry)
    x, dy = tensors["x"].reshape(geometry.input_shape), tensors["dy"].reshape(geometry.output_shape)
    x, stencils = stencils_over(x, "weights", geometry, hardware)
    diagonal, out_channels = geometry.groups > 1, geometry.out_channels
    taps = math.prod(geometry.window)
    chunks = 1 if diagonal else ceil_div(geometry.in_channels, CHUNK)
    wide = has_wide_weight_tiles(geometry)
    box = (_PIXELS, 1, 1) if wide else boxes.choose(dy.shape[:3], _PIXELS)
    columns = _WIDE if wide else CHUNK
    most_units = _UNITS if wide else 2 * _UNITS
    unit_groups = ceil_div(taps * chunks, most_units)
    units = ceil_div(taps * chunks, unit_groups)
    counts = tuple(map(ceil_div, dy.shape[:3], box))
    tiles = (unit_groups, ceil_div(out_channels, columns))
    share_bytes = 4 * unit_groups * units * CHUNK * tiles[1] * columns
    most_shares = (
        _BLOCKS_PER_CORE * hardware.cores // math.prod(tiles),
        math.prod(counts) // _STAGES,
        (x.nbytes + dy.nbytes) // share_bytes,  # Bounds the temporary memory.
    )
    shares = max(min(most_shares), 1)
    correlation = Correlation(stencils, box, counts, chunks, units, columns, shares, diagonal)

    ins = {
        "x": boxes.by_phase(x, geometry.stride),
        "dy": dy.reshape(len(dy), -1) if wide else boxes.by_phase(dy, (1, 1)),
    }
    shape = (shares, unit_groups * units, CHUNK, tiles[1] * columns)
    scratch = {
        "x": [boxes.Staged.of(_STAGES, box, x.dtype, hardware) for _ in range(units)],
        "dy": plgpu.SMEM((_STAGES, _PIXELS, columns), dy.dtype, transforms=OPERAND)
        if wide
        else boxes.Staged.of(_STAGES, box, dy.dtype, hardware),
        "ready": plgpu.Barrier(num_arrivals=units + 1, num_barriers=_STAGES),
    }
    outs = {"partials": jax.ShapeDtypeStruct(shape, jnp.float32)}
    found = launch("jbn_dense_weights", correlation.body, (shares, *tiles), ins, outs, scratch)
    partials = found["partials"][:, : taps * chunks, :, :out_channels]
    totals = partials.sum(0).reshape(taps, -1, out_channels)
    per_group = geometry.kernel_shape[2]
    if diagonal:
        own = jnp.where(boxes.same_group(per_group, out_channels), totals, 0)
        totals = own.reshape(taps, -1, per_group, out_channels).sum(1)
    dkernel = totals[:, :per_group].reshape(geometry.kernel_shape)
    return {"dkernel": dkernel.astype(convolution.out_types["dkernel"])}
