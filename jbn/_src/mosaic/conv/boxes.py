"""Boxes of pixels as the rows of a tensor-core operand.

A *chunk* is as many channels as fill one swizzled row of shared memory.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import versions
from jbn._src.mosaic.target import Target, require
from jbn._src.steps.geometry import Geometry, Shape, ceil_div

MMA_ROWS = 64  # Of one warpgroup's matrix instruction.
SWIZZLE_BYTES = 128
FULL_GPU = 2**21  # About as many outputs as keep every SM busy.
_SWIZZLE = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]


def chunk_of(dtype: np.dtype) -> int:
    return SWIZZLE_BYTES // dtype.itemsize


def matrices(shape: Shape, dtype: np.dtype) -> Any:
    """Shared memory, laid out for the tensor cores."""
    tiling = plgpu.TilingTransform((8, chunk_of(dtype)))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, _SWIZZLE))


def require_narrow_groups(geometry: Geometry, chunk: int) -> None:
    """Such groups run as blocks on the diagonal of each chunk's weights."""
    widths = (geometry.kernel_shape[-2], geometry.out_channels // geometry.groups)
    require(
        geometry.groups == 1 or (widths[0] == widths[1] and chunk % widths[0] == 0),
        f"a group's input and output widths must be equal and divide {chunk}, got {widths}",
    )


def same_group(per_group: int, out_channels: int, chunk: int) -> Array:
    """Which of its chunk's input channels each output channel reads, as `[chunk, out]`."""
    ins, outs = jnp.arange(chunk)[:, None], jnp.arange(out_channels)[None] % chunk
    return ins // per_group == outs // per_group


def why_cudnn_wins(geometry: Geometry) -> str | None:
    """What makes any dense kernel the slower choice."""
    if len(geometry.window) != 2:
        return "the dense kernels are tuned for two spatial dimensions"
    if any(map(operator.mod, geometry.input_space, geometry.stride)):
        return "the kernel would copy the input, whose size the stride does not divide"
    return None


def flattened(geometry: Geometry) -> Geometry:
    """A pointwise convolution as one of single pixels, which boxes of any size cover well."""
    if not geometry.is_pointwise:
        return geometry
    *pixels, channels = geometry.input_shape
    shape = (math.prod(pixels), *[1] * len(geometry.window), channels)
    return dataclasses.replace(geometry, input_shape=shape)


def choose(cells: Sequence[int], size: int) -> Shape:
    """The box of `size` cells that overhangs least, and then has the longest runs in memory."""
    sides = [1 << n for n in range(size.bit_length())]
    options = (box for box in itertools.product(sides, repeat=len(cells)) if math.prod(box) == size)
    return min(options, key=lambda box: (math.prod(map(ceil_div, cells, box)), box))


def phased_shape(shape: Shape, strides: Sequence[int]) -> Shape:
    """Each spatial axis split into cells and phases, so that strided positions are adjacent."""
    pairs = ((ceil_div(size, s), s) for size, s in zip(shape[1:-1], strides, strict=True))
    return (shape[0], *itertools.chain(*pairs), shape[-1])


def by_phase(tensor: Array, strides: Sequence[int]) -> Array:
    ends = [(0, -size % s) for size, s in zip(tensor.shape[1:-1], strides, strict=True)]
    return jnp.pad(tensor, [(0, 0), *ends, (0, 0)]).reshape(phased_shape(tensor.shape, strides))


def from_phases(tensor: Array, shape: Shape) -> Array:
    space = map(operator.mul, tensor.shape[1:-1:2], tensor.shape[2:-1:2])
    return lax.slice(tensor.reshape(shape[0], *space, shape[-1]), [0] * len(shape), shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staged:
    """Slots of shared memory that TMA sees as boxes, and the tensor cores as matrices.

    On the GPU both are views of the same bytes. The interpreter keeps two buffers, and copies.
    """

    refs: Any

    @classmethod
    def of(cls, slots: int, box: Sequence[int], dtype: np.dtype, target: Target) -> "Staged":
        views = (
            plgpu.SMEM((slots, *box, chunk_of(dtype)), dtype, transforms=(_SWIZZLE,)),
            matrices((slots, math.prod(box), chunk_of(dtype)), dtype),
        )
        return cls(list(views) if target.interpreted else versions.RefUnion(*views))

    def box(self, slot: Any) -> Any:
        boxes, _ = self.refs
        return boxes.at[slot]

    def matrix(self, slot: Any) -> Any:
        _, matrices = self.refs
        return matrices.at[slot]

    def arrived(self, slot: Any) -> Any:
        """The matrix of what TMA has put in `box(slot)`."""
        if isinstance(self.refs, list):
            self.refs[1][slot] = self.box(slot)[...].reshape(self.matrix(slot).shape)
            plgpu.commit_smem()
        return self.matrix(slot)

    def write(self, slot: Any, rows: Array, start: Any = 0) -> None:
        _, matrices = self.refs
        matrices[slot, pl.ds(start, len(rows))] = rows

    def send(self, slot: Any, destination: Any) -> None:
        """Starts to copy what was written, and committed, to a box of global memory."""
        if isinstance(self.refs, list):
            self.refs[0][slot] = self.matrix(slot)[...].reshape(self.box(slot).shape)
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.box(slot), destination)


class Window(NamedTuple):
    """The box numbered `cells`, shifted by `offsets` positions, in the chunk numbered `chunk`.

    With an `extent`, it reaches that far from the box's start.
    """

    box: Sequence[int]
    cells: Sequence[Any]
    offsets: Sequence[Any]
    chunk: Any
    extent: Sequence[int] | None = None

    def of(self, ref: Any) -> Any:
        """Its place in a tensor `by_phase`."""
        box, cells, width = self.box, self.cells, chunk_of(ref.dtype)
        index: list[Any] = [pl.ds(cells[0] * box[0], box[0])]
        for axis, offset in enumerate(self.offsets, 1):
            shift, phase = (offset >> 1, offset & 1) if ref.shape[2 * axis] == 2 else (offset, 0)
            index += [pl.ds(cells[axis] * box[axis] + shift, (self.extent or box)[axis]), phase]
        return ref.at[(*index, pl.ds(self.chunk * width, width))]
