"""Boxes of (images, rows, columns) as rows of a tensor-core operand, and the loop over them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import versions
from jbn._src.mosaic.conv.common import Vectors, prefill
from jbn._src.mosaic.hardware import CHUNK, Hardware
from jbn._src.steps.geometry import Direction, Geometry, ceil_div
from jbn._src.steps.sweep import Values

_SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
OPERAND = (plgpu.TilingTransform((8, CHUNK)), _SWIZZLE)  # type: ignore[abstract]


def flattened(geometry: Geometry) -> Geometry:
    """A pointwise convolution as one of single pixels, which boxes of any size cover well."""
    if not geometry.is_pointwise:
        return geometry
    pixels = math.prod(geometry.input_shape[:-1])
    return dataclasses.replace(geometry, input_shape=(pixels, 1, 1, geometry.in_channels))


def choose(cells: Sequence[int], size: int) -> tuple[int, ...]:
    """The box of `size` cells that overhangs least, and then has the longest runs in memory."""
    sides = [1 << n for n in range(size.bit_length())]
    options = (box for box in itertools.product(sides, repeat=3) if math.prod(box) == size)
    return min(options, key=lambda box: (math.prod(map(ceil_div, cells, box)), box))


def by_phase(tensor: Array, steps: Sequence[int]) -> Array:
    """As `[images, rows, phase, columns, phase, channels]`, so that strided cells are adjacent."""
    images, height, width, channels = tensor.shape
    tensor = jnp.pad(tensor, ((0, 0), (0, -height % steps[0]), (0, -width % steps[1]), (0, 0)))
    return tensor.reshape(images, -1, steps[0], ceil_div(width, steps[1]), steps[1], channels)


def from_phases(tensor: Array, shape: Sequence[int]) -> Array:
    images, rows, down, columns, across, channels = tensor.shape
    return tensor.reshape(images, rows * down, columns * across, channels)[
        :, : shape[1], : shape[2]
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staged:
    """Slots of shared memory that the copy engine sees as boxes, and the tensor cores as matrices.

    On the GPU both are views of the same bytes. The interpreter keeps two buffers, and copies.
    """

    refs: Any

    @classmethod
    def of(cls, slots: int, box: Sequence[int], dtype: Any, hardware: Hardware) -> "Staged":
        views = (
            plgpu.SMEM((slots, *box, CHUNK), dtype, transforms=(_SWIZZLE,)),
            plgpu.SMEM((slots, math.prod(box), CHUNK), dtype, transforms=OPERAND),
        )
        return cls(list(views) if hardware.interpreted else versions.RefUnion(*views))

    def box(self, slot: Any) -> Any:
        boxes, _ = self.refs
        return boxes.at[slot]

    def matrix(self, slot: Any) -> Any:
        """What has arrived in `box(slot)`."""
        _, matrices = self.refs
        if isinstance(self.refs, list):
            matrices[slot] = self.box(slot)[...].reshape(-1, CHUNK)
            plgpu.commit_smem()
        return matrices.at[slot]

    def write(self, slot: Any, matrix: Array, row: Any = 0) -> None:
        """Writes a slot's matrix from `row` on."""
        _, matrices = self.refs
        matrices[slot, pl.ds(row, len(matrix))] = matrix

    def written(self, slot: Any) -> Any:
        _, matrices = self.refs
        return matrices.at[slot]

    def send(self, slot: Any, destination: Any) -> None:
        """Starts to copy what was written, and committed, to a box of global memory."""
        if isinstance(self.refs, list):
            self.refs[0][slot] = self.written(slot)[...].reshape(self.box(slot).shape)
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.box(slot), destination)

    def store(self, slot: Any, matrix: Array, destination: Any) -> None:
        self.write(slot, matrix)
        plgpu.commit_smem()
        self.send(slot, destination)


class Window(NamedTuple):
    """The box numbered `cells`, shifted by `offsets` positions, in the chunk from `channel`.

    With an `extent`, it reaches that far from the box's start.
    """

    box: Sequence[int]
    cells: Sequence[Any]
    offsets: Sequence[Any]
    channel: Any
    extent: Sequence[int] | None = None

    def of(self, ref: Any) -> Any:
        """Its place in a tensor `by_phase`."""
        box, cells = self.box, self.cells
        index: list[Any] = [pl.ds(cells[0] * box[0], box[0])]
        for axis, offset in enumerate(self.offsets, 1):
            shift, phase = (offset >> 1, offset & 1) if ref.shape[2 * axis] == 2 else (offset, 0)
            index += [pl.ds(cells[axis] * box[axis] + shift, (self.extent or box)[axis]), phase]
        return ref.at[(*index, pl.ds(self.channel, CHUNK))]


def channel_values(vectors: Vectors, start: Array, rows: int) -> Values:
    """Each vector's chunk from `start`, repeated for the rows of an accumulator."""
    layout = plgpu.Layout.WGMMA

    def spread(ref: Any) -> Array:
        vector = plgpu.load(ref.at[pl.ds(start, CHUNK)], layout=layout.reduce(0), optimized=False)
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (rows, CHUNK), (1,)), layout)

    return {name: spread(ref) for name, ref in vectors.items()}


def same_group(per_group: int, out_channels: int) -> Array:
    """Which of its chunk's input channels each output channel reads, as `[CHUNK, out]`."""
    return jnp.arange(CHUNK)[:, None] // per_group == jnp.arange(out_channels) % CHUNK // per_group


def weight_matrices(kernel: Array, groups: int, direction: Direction) -> Array:
    """`[taps, in, out]` in whole chunks. Narrow groups become one block of a diagonal each."""
    *_, per_group, out_channels = kernel.shape
    matrices = kernel.reshape(-1, per_group, out_channels)
    if groups > 1:
        repeated = jnp.tile(matrices, (1, CHUNK // per_group, 1))
        matrices = jnp.where(same_group(per_group, out_channels), repeated, 0)
    matrices = jnp.pad(matrices, [(0, 0), *((0, -size % CHUNK) for size in matrices.shape[1:])])
    if groups > 1 and direction == "data":
        blocks = matrices.reshape(len(matrices), CHUNK, -1, CHUNK)
        return blocks.swapaxes(1, 2).reshape(len(matrices), -1, CHUNK)
    return matrices


def accumulate(
    shapes: Sequence[tuple[int, int]],
    steps: Array,
    stages: int,
    start: Callable[[Any, Any], None],
    multiply: Callable[..., None],
    ready: Any,
) -> list[Array]:
    """Sums `multiply(accumulators, slot)` over steps that `start(index, slot)` fetches."""
    prefill(lambda index: start(index, index), lax.min(steps, jnp.int32(stages)))

    def scoped(*accumulators: Any) -> list[Array]:
        @pl.loop(jnp.int32(0), steps)
        def _(index: Any) -> None:
            slot = lax.rem(index, jnp.int32(stages))
            plgpu.barrier_wait(ready.at[slot])
            multiply(accumulators, slot)
            plgpu.wgmma_wait(len(accumulators))  # The step before has then been read.

            @pl.when((index > 0) & (index - 1 + stages < steps))
            def _() -> None:
                plgpu.commit_smem()
                start(index - 1 + stages, lax.rem(index - 1, jnp.int32(stages)))

        return [accumulator[...] for accumulator in accumulators]

    return list(pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes)))
