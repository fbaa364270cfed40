"""The weight gradient of a dense convolution, as matrix products that sum over pixels.

A *unit* is one tap's chunk of input channels. A block multiplies a few units of `x` by the same
boxes of `dy`. The boxes are split among blocks (split-K), whose sums XLA adds in a fixed order.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.conv import boxes
from jbn._src.mosaic.conv.boxes import FULL_GPU, MMA_ROWS, Staged, Window
from jbn._src.mosaic.conv.stencil import padded, stencils_of
from jbn._src.mosaic.launcher import launch, unravel
from jbn._src.mosaic.pipeline import Copy, Ring
from jbn._src.mosaic.program import Plan
from jbn._src.mosaic.target import Target
from jbn._src.mosaic.tiles import store
from jbn._src.steps.convolution import Convolution, Operands, Results
from jbn._src.steps.geometry import Geometry, Shape, ceil_div

_STAGES = 3
_PIXELS = 64  # In a box.
_BLOCKS_PER_SM = 2
_ACCUMULATED_CHUNKS = 4


def plan(step: Convolution, target: Target) -> Plan:
    geometry, chunk = step.geometry, boxes.chunk_of(step.dtype)
    boxes.require_narrow_groups(geometry, chunk)
    # TMA lays out two chunks of `dy` side by side only for rows along one axis.
    flat = boxes.flattened(geometry)
    is_wide = flat.groups == 1 and not (flat.out_channels % (2 * chunk) or flat.batch % _PIXELS)
    kernel = WeightGradient(step, target, span=1 + is_wide)
    if geometry.groups > 1 or (step.overflows_in_cudnn and not geometry.is_pointwise):
        return Plan(kernel, boxes.why_cudnn_wins(geometry) if len(geometry.window) != 2 else None)
    is_long = geometry.out_channels == chunk and 2 * math.prod(geometry.output_shape) >= FULL_GPU
    wins = (is_wide or is_long) and max(geometry.window) > 1 and geometry.in_channels % chunk == 0
    slower = None if wins else "cuDNN is as fast on this dense convolution"
    return Plan(kernel, slower or boxes.why_cudnn_wins(geometry))


class _Scratch(NamedTuple):
    x: list[Staged]
    dy: Any
    barriers: Any


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """A block takes `span` chunks of `dy`."""

    step: Convolution
    target: Target
    span: int

    @property
    def geometry(self) -> Geometry:
        return boxes.flattened(self.step.geometry)

    @property
    def chunk(self) -> int:
        return boxes.chunk_of(self.step.dtype)

    @property
    def chunks(self) -> int:
        """Of `x`, for each chunk of `dy`."""
        return 1 if self.geometry.groups > 1 else ceil_div(self.geometry.in_channels, self.chunk)

    @property
    def box(self) -> Shape:
        cells = self.geometry.output_shape[:-1]
        return (_PIXELS, *[1] * len(cells[1:])) if self.span > 1 else boxes.choose(cells, _PIXELS)

    @property
    def counts(self) -> Shape:
        """Of boxes, along each axis."""
        return tuple(map(ceil_div, self.geometry.output_shape, self.box))

    @property
    def all_units(self) -> int:
        return math.prod(self.geometry.window) * self.chunks

    @property
    def units(self) -> int:
        """Of a block."""
        return ceil_div(self.all_units, ceil_div(self.all_units, _ACCUMULATED_CHUNKS // self.span))

    def _body(
        self, splits: int, block: Sequence[Array], ins: Any, out: Any, scratch: _Scratch
    ) -> None:
        split, first_unit, column = block[0], block[1] * self.units, block[2] * self.span
        (x, dy), geometry, box, counts = ins, self.geometry, self.box, self.counts
        stencils, columns = stencils_of("weights", geometry, self.target), self.span * self.chunk
        items = lax.div(math.prod(counts) + splits - 1 - split, jnp.int32(splits))

        def copies(item: Array, slot: Array, copy: Copy) -> None:
            pixels = item * splits + split
            cells = unravel(pixels, counts)
            for number, staged in enumerate(
                scratch.x
            ):  # One past the last is computed, and dropped.
                *taps, chunk = unravel(first_unit + number, (*geometry.window, self.chunks))
                offsets = [s.offset_of(tap) for s, tap in zip(stencils, taps, strict=True)]
                window = Window(box, cells, offsets, column if geometry.groups > 1 else chunk)
                copy(window.of(x), staged.box(slot))
            if self.span == 1:
                window = Window(box, cells, [0] * len(stencils), column)
                return copy(window.of(dy), scratch.dy.box(slot))
            start = lax.rem(pixels, jnp.int32(math.prod(counts[1:]))) * geometry.out_channels
            own = pl.ds(pl.multiple_of(start + column * self.chunk, self.chunk), columns)
            copy(dy.at[pl.ds(cells[0] * _PIXELS, _PIXELS), own], scratch.dy.at[slot])

        ring = Ring(scratch.barriers, _STAGES, items, copies)
        ring.fill()

        def accumulate(*sums: Any) -> None:
            @pl.loop(jnp.int32(0), items)
            def _(item: Any) -> None:
                slot = ring.wait(item)
                matrix = scratch.dy.at[slot] if self.span > 1 else scratch.dy.arrived(slot)
                for total, staged in zip(sums, scratch.x, strict=True):
                    plgpu.wgmma(total, staged.arrived(slot).transpose((1, 0)), matrix)
                plgpu.wgmma_wait(len(sums))  # The item before has then been read.

                @pl.when(item > 0)
                def _() -> None:
                    plgpu.commit_smem()
                    ring.release(item - 1)

            for number, total in enumerate(sums):
                own = pl.ds(column * self.chunk, columns)
                store(out.at[split, first_unit + number, :, own], total[...])

        pl.run_scoped(accumulate, *[plgpu.ACC((MMA_ROWS, columns), jnp.float32)] * self.units)

    def __call__(self, operands: Operands) -> Results:
        geometry, dtype, chunk = self.geometry, self.step.dtype, self.chunk
        x = operands.source.reshape(geometry.input_shape)
        x = padded(x, stencils_of("weights", geometry, self.target))
        dy, out_channels = operands.other.reshape(geometry.output_shape), geometry.out_channels
        tiles = ceil_div(self.all_units, self.units), ceil_div(out_channels, self.span * chunk)
        shape = (tiles[0] * self.units, chunk, tiles[1] * self.span * chunk)
        most_splits = (
            _BLOCKS_PER_SM * self.target.sms // math.prod(tiles),
            math.prod(self.counts) // _STAGES,
            (x.nbytes + dy.nbytes) // (4 * math.prod(shape)),  # Bounds the temporary memory.
        )
        splits = max(min(most_splits), 1)
        staged = Staged.of(_STAGES, self.box, dtype, self.target)
        if self.span > 1:
            dy = dy.reshape(len(dy), -1)
            dy_slots = boxes.matrices((_STAGES, _PIXELS, self.span * chunk), dtype)
        else:
            dy, dy_slots = boxes.by_phase(dy, [1] * len(geometry.window)), staged
        barriers = plgpu.Barrier(num_arrivals=self.units + 1, num_barriers=_STAGES)
        partials: Any = launch(
            "jbn_weight_gradient",
            lambda *refs: self._body(splits, *refs),
            (splits, *tiles),
            (boxes.by_phase(x, geometry.stride), dy),
            jax.ShapeDtypeStruct((splits, *shape), jnp.float32),
            _Scratch([staged] * self.units, dy_slots, barriers),
        )
        taps, per_group = math.prod(geometry.window), geometry.kernel_shape[-2]
        totals = (
            partials[:, : self.all_units, :, :out_channels].sum(0).reshape(taps, -1, out_channels)
        )
        if geometry.groups > 1:
            own = jnp.where(boxes.same_group(per_group, out_channels, chunk)[None], totals, 0)
            totals = own.reshape(taps, -1, per_group, out_channels).sum(1)
        dkernel = totals[:, :per_group].reshape(geometry.kernel_shape)
        return Results((dkernel.astype(self.step.epilogue.dtype),))
