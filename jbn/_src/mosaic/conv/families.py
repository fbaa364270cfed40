"""Sends a convolution to the family of kernels that plans for it."""

import dataclasses
import math

import jax
import numpy as np

from jbn._src.mosaic.conv import depthwise, weight_gradient
from jbn._src.mosaic.conv.gemm import plan as gemm
from jbn._src.mosaic.program import Kernel, Plan
from jbn._src.mosaic.target import HOPPER, LONGEST_AXIS, Target, require
from jbn._src.steps.convolution import Convolution, Epilogue, Operands, Results
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.stem import Stem, is_stem

_STEM_OUTPUTS = 4
_FEWEST_STEM_PIXELS = 4096
_WIDEST_STEM = 128


def _require_copyable(geometry: Geometry) -> None:
    """What TMA, and indices of 32 bits, ask of every family."""
    channels = (geometry.in_channels, geometry.out_channels)
    require(geometry.channels_last, "convolution kernels take channels last alone")
    require(
        max(geometry.stride) <= 2,
        f"convolution kernels take strides 1 and 2, got {geometry.stride}",
    )
    require(
        len(geometry.window) < 3 or max(geometry.stride) == 1,
        "a stride in three spatial dimensions needs more axes than TMA has",
    )
    require(
        not any(count % 8 for count in channels),
        f"convolution kernels take channels in multiples of 8, got {channels}",
    )
    # Mosaic drops an axis of one index from a copy, and with it the padding along that axis.
    sizes = zip(geometry.input_space, geometry.output_space, geometry.stride, strict=True)
    require(
        all(size > stride and out > 1 for size, out, stride in sizes),
        "convolution kernels need two or more rows and columns, before and after the stride",
    )
    for shape in (geometry.input_shape, geometry.output_shape):
        require(
            max(math.prod(shape[:-1]), math.prod(shape[1:])) <= LONGEST_AXIS,
            f"convolution kernels take up to {LONGEST_AXIS} pixels, and as many values in an "
            f"image, got {shape}",
        )


@dataclasses.dataclass(frozen=True)
class _OverBlocks:
    """Runs a stem's step as the `inner` kernel, on blocks of pixels."""

    step: Convolution
    stem: Stem
    inner: Kernel

    def __call__(self, operands: Operands) -> Results:
        step, stem = self.step, self.stem
        source, other = stem.rearranged(step.direction, operands.source, operands.other)
        tensors = jax.tree.map(stem.outputs_in_blocks, operands.tensors)
        found = self.inner(operands._replace(source=source, other=other, tensors=tensors))
        stored = (stem.restored(step.direction, product) for product in found.stored)
        return found._replace(stored=tuple(t.astype(step.epilogue.dtype) for t in stored))


def _plan_stem(step: Convolution, operands: Operands, target: Target) -> Plan:
    geometry, stem = step.geometry, Stem(step.geometry, _STEM_OUTPUTS)
    is_bare = step.direction == "forward" or type(step.epilogue) is Epilogue
    require(is_bare and not step.prologue, "the stem's kernels fuse only a forward epilogue")
    require(
        not (step.epilogue.reduction and geometry.output_space[1] % stem.outputs),
        f"the stem's statistics need an output width in multiples of {stem.outputs}",
    )
    inner = dataclasses.replace(step, geometry=stem.inner)
    _require_copyable(stem.inner)
    if step.direction == "weights":
        inner = dataclasses.replace(inner, epilogue=Epilogue(np.dtype(np.float32)))
        kernel = weight_gradient.plan(inner, target).kernel
    else:
        kernel = gemm.plan(inner, operands, target, stem).kernel
    is_few = math.prod(geometry.output_shape[:-1]) < _FEWEST_STEM_PIXELS
    is_slower = is_few or geometry.out_channels > _WIDEST_STEM
    slower = "cuDNN is as fast on a stem this small or wide" if is_slower else None
    return Plan(_OverBlocks(step, stem, kernel), slower)


def plan(step: Convolution, operands: Operands, target: Target) -> Plan:
    geometry = step.geometry
    # No other generation has its matrix instructions.
    require(
        target.generation == HOPPER, f"convolution kernels need a Hopper GPU, got {target.name}"
    )
    require(
        all(array.dtype != np.float64 for array in jax.tree.leaves(operands)),
        "convolution kernels take float16, bfloat16 and float32, got float64",
    )
    if geometry.groups == geometry.in_channels == geometry.out_channels and not step.shortcut:
        _require_copyable(geometry)
        return depthwise.plan(step, target)
    require(
        step.dtype.itemsize == 2,
        f"dense and grouped kernels take float16 and bfloat16, got {step.dtype}",
    )
    if is_stem(geometry, step.dtype):
        return _plan_stem(step, operands, target)
    for each in filter(None, (geometry, step.shortcut)):
        _require_copyable(each)
    if step.direction == "weights":
        return weight_gradient.plan(step, target)
    return gemm.plan(step, operands, target)
