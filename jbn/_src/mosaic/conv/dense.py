"""Dense convolution and its data gradient, as an implicit matrix product on the tensor cores.

A block's rows are a box of output cells. For each tap it copies the same box of the input at a
shifted origin, and the copy engine supplies the padding.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv import boxes
from jbn._src.mosaic.conv.boxes import OPERAND
from jbn._src.mosaic.conv.common import Vectors, epilogue, fetch, launch, unravel
from jbn._src.mosaic.conv.stencil import Stencil, stencils_over
from jbn._src.mosaic.hardware import CHUNK, Hardware
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.geometry import OPERANDS, ceil_div
from jbn._src.steps.sweep import Values

_STAGES = 3
_ROWS = 128
_COLUMNS = 128


class Taps(NamedTuple):
    """How many taps feed a phase along one dimension, and the first one and its offset."""

    number: Any
    first: Any
    offset: Any


@dataclasses.dataclass(frozen=True)
class Product:
    """A block computes a `box` of cells, in one phase, for `columns` output channels.

    It sums over the taps and `chunks` chunks of input channels. With `diagonal`, each chunk of
    output channels has one chunk of input channels to itself.
    """

    convolution: Convolution
    stencils: Sequence[Stencil]
    box: tuple[int, ...]
    columns: int
    chunks: int
    diagonal: bool

    @property
    def stages(self) -> int:
        steps = self.chunks * math.prod(max(s.taps_per_phase()) for s in self.stencils)
        return min(_STAGES, steps)

    def _taps(self, phases: Sequence[Array]) -> list[Taps]:
        found = []
        for stencil, phase in zip(self.stencils, phases, strict=True):
            table = []
            for number, count in enumerate(stencil.taps_per_phase()):
                first = next((k for k in stencil.links if k.phase == number), stencil.links[0])
                table.append(tuple(map(jnp.int32, (count, first.tap, first.offset))))
            choose = functools.partial(jnp.where, phase == 0)
            found.append(Taps(*(table[0] if len(table) == 1 else map(choose, *table))))
        return found

    def _multiply(
        self,
        cells: Sequence[Array],
        phases: Sequence[Array],
        column: Array,
        ins: Refs,
        scratch: Refs,
    ) -> Array:
        source, weights, taps = scratch["source"], scratch["weights"], self._taps(phases)
        backward = self.convolution.direction == "data"
        steps = taps[0].number * taps[1].number * self.chunks

        def operands(index: Any) -> tuple[boxes.Window, Any]:
            """A step's window of the source, and its matrix of weights."""
            pair, chunk = unravel(jnp.int32(index), (0, self.chunks))
            numbers = (lax.div(pair, taps[1].number), lax.rem(pair, taps[1].number))
            tap, offsets = 0, []
            for stencil, own, number in zip(self.stencils, taps, numbers, strict=True):
                tap = tap * len(stencil.links) + own.first + number * stencil.spacing[0]
                offsets.append(own.offset + number * stencil.spacing[1])
            sides = (pl.ds(chunk * CHUNK, CHUNK), pl.ds(column, self.columns))
            window = boxes.Window(
                self.box, cells, offsets, column if self.diagonal else chunk * CHUNK
            )
            return window, ins["weights"].at[(tap, *sides[:: -1 if backward else 1])]

        def start(index: Any, slot: Any) -> None:
            window, matrix = operands(index)
            fetch(window.of(ins["source"]), source.box(slot), scratch["ready"].at[slot])
            fetch(matrix, weights.at[slot], scratch["ready"].at[slot])

        def multiply(accumulators: Sequence[Any], slot: Array) -> None:
            matrix = weights.at[slot].transpose((1, 0)) if backward else weights.at[slot]
            plgpu.wgmma(accumulators[0], source.matrix(slot), matrix)

        shape = (math.prod(self.box), self.columns)
        (product,) = boxes.accumulate(
            [shape], steps, self.stages, start, multiply, scratch["ready"]
        )
        return product

    def body(self, block: Sequence[Array], ins: Refs, outs: Refs, scratch: Refs) -> None:
        *cells, down, across, column = block
        phases, column = (down, across), column * self.columns
        product = self._multiply(cells, phases, column, ins, scratch)
        staging, slots = scratch["source"], max(self.stages, 2)  # Free again, for the outputs.
        for number in range(self.columns // CHUNK):
            window = boxes.Window(self.box, cells, phases, column + number * CHUNK)
            others = {}
            for name, ref in ins["others"].items():
                plgpu.commit_smem()
                fetch(window.of(ref), scratch["others"][name].box(0), scratch["arrived"])
                plgpu.barrier_wait(scratch["arrived"])
                others[name] = plgpu.load(
                    scratch["others"][name].matrix(0), layout=plgpu.Layout.WGMMA
                )
            channel = boxes.channel_values(ins["channel"], window.channel, math.prod(self.box))
            values = epilogue(
                self.convolution, product[:, number * CHUNK : (number + 1) * CHUNK], others, channel
            )
            for count, (name, value) in enumerate(values.items(), number * len(values)):
                slot = count % slots
                if count == 0 or count >= slots:  # Until the slot's readers are done.
                    plgpu.wait_smem_to_gmem(slots - 1, wait_read_only=True)
                staging.store(slot, value, window.of(outs[name]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def run(convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware) -> Values:
    """Returns the output tensors of the forward direction or the data gradient."""
    geometry, direction = convolution.geometry, convolution.direction
    operands = OPERANDS[direction]
    shape = convolution.product_shape
    flat = boxes.flattened(geometry)
    source = tensors[operands[0]].reshape(
        flat.output_shape if direction == "data" else flat.input_shape
    )
    source, (down, across) = stencils_over(source, direction, flat, hardware)
    cells = (flat.batch, down.cells, across.cells)
    diagonal = geometry.groups > 1
    columns = CHUNK if diagonal or ceil_div(shape[-1], CHUNK) % (_COLUMNS // CHUNK) else _COLUMNS
    chunks = 1 if diagonal else ceil_div(tensors[operands[0]].shape[-1], CHUNK)
    box = boxes.choose(cells, _ROWS)
    product = Product(convolution, (down, across), box, columns, chunks, diagonal)

    in_steps, out_steps = (down.in_step, across.in_step), (down.out_step, across.out_step)
    out_shape = (flat.batch, down.out_size, across.out_size, shape[-1])
    ins: Refs = {
        "source": boxes.by_phase(source, in_steps),
        "weights": boxes.weight_matrices(tensors["kernel"], geometry.groups, direction),
        "others": {
            k: boxes.by_phase(t.reshape(out_shape), out_steps)
            for k, t in tensors.items()
            if k not in operands
        },
        "channel": Vectors.of(channel, columns),
    }
    phased = jax.eval_shape(
        functools.partial(boxes.by_phase, steps=out_steps),
        jax.ShapeDtypeStruct(out_shape, source.dtype),
    )
    outs = dict.fromkeys(convolution.out_types, phased)
    matrix = (columns, CHUNK) if direction == "data" else (CHUNK, columns)
    scratch = {
        "source": boxes.Staged.of(max(product.stages, 2), box, source.dtype, hardware),
        "weights": plgpu.SMEM((product.stages, *matrix), source.dtype, transforms=OPERAND),
        "ready": plgpu.Barrier(num_arrivals=2, num_barriers=product.stages),
        "others": {
            name: boxes.Staged.of(1, box, tensor.dtype, hardware)
            for name, tensor in ins["others"].items()
        },
        "arrived": plgpu.Barrier() if ins["others"] else None,
    }
    grid = (*map(ceil_div, cells, box), *out_steps, ceil_div(shape[-1], columns))
    found = launch("jbn_dense", product.body, grid, ins, outs, scratch)
    return {name: boxes.from_phases(t, out_shape).reshape(shape) for name, t in found.items()}
