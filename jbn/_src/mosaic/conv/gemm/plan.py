"""Which convolutions the GEMM takes, and where it is the better default."""

import dataclasses
import math
import operator
from collections.abc import Iterator

import jax

from jbn._src.mosaic.conv import boxes
from jbn._src.mosaic.conv.boxes import FULL_GPU, MMA_ROWS
from jbn._src.mosaic.conv.gemm import config
from jbn._src.mosaic.conv.gemm.config import HALO_BOX, Work
from jbn._src.mosaic.conv.gemm.kernel import Gemm
from jbn._src.mosaic.program import Plan
from jbn._src.mosaic.target import Target, Unsupported, require
from jbn._src.steps.convolution import Convolution, Operands
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.stem import Stem

_FOLDS = (2, 4)
_LEAST_FILL = 0.8
_MOST_LONE_DEPTH = 16  # Chunks that a warpgroup sums in about the time of the launches it saves.


def _work(step: Convolution, operands: Operands, fold: int, halo: int) -> Work:
    geometry, epilogue, chunk = step.geometry, step.epilogue, boxes.chunk_of(step.dtype)
    sources, others = (len(jax.tree.leaves(t)) for t in (operands.source, operands.tensors))
    (*pixels, width), depth = step.product_shape, step.source_shape[-1]
    phases = math.prod(geometry.stride) if step.direction == "data" else 1
    moved = depth * (sources + step.stores_source) + width * phases * (others + epilogue.outputs)
    beside = step.shortcut.in_channels if step.shortcut else 0
    per_tap = 1 if geometry.groups > 1 else ceil_div(fold * depth, chunk)
    has_sums = bool(epilogue.reduction) or step.has_both_gradients
    return Work(
        fold=fold,
        halo=halo,
        tiles=ceil_div(math.prod(pixels), fold * phases * MMA_ROWS),
        phases=phases,
        chunks=math.prod(geometry.window) * per_tap + ceil_div(beside, chunk),
        shortcut=ceil_div(beside, chunk),
        columns=ceil_div(fold * width, chunk),
        sources=sources,
        others=others,
        traffic=(fold * moved + beside) / chunk,
        fields=epilogue.reduction.fields if epilogue.reduction else 0,
        is_diagonal=geometry.groups > 1,
        has_prologue=step.prologue is not None,
        exchanges=has_sums and not epilogue.stores_product,
        has_both_gradients=step.has_both_gradients,
    )


def works(step: Convolution, operands: Operands) -> Iterator[Work]:
    """The ways to take the pixels. Folded, narrow 1x1 layers fill their chunks better."""
    geometry, shape = step.geometry, step.product_shape
    yield (plain := _work(step, operands, 1, 1))
    is_narrow = min(geometry.in_channels, geometry.out_channels) < boxes.chunk_of(step.dtype)
    if geometry.is_pointwise and is_narrow and not (step.shortcut or plain.is_diagonal):
        pixels = math.prod(shape[1:-1])
        yield from (_work(step, operands, fold, 1) for fold in _FOLDS if pixels % fold == 0)
    fills_boxes = len(shape) == len(HALO_BOX) + 1 and not any(map(operator.mod, shape, HALO_BOX))
    is_adjacent = geometry.stride[0] == geometry.dilation[0] == plain.phases == 1
    if fills_boxes and is_adjacent and geometry.window[0] > 1:
        yield _work(step, operands, 1, geometry.window[0])


def _slower(step: Convolution) -> str | None:
    geometry, chunk = step.geometry, boxes.chunk_of(step.dtype)
    channels, taps = geometry.kernel_shape[-2:], math.prod(geometry.window)
    if len(geometry.window) == 2 and (geometry.groups > 1 or step.overflows_in_cudnn):
        return None
    for each in filter(None, (geometry, step.shortcut)):
        if reason := boxes.why_cudnn_wins(each):
            return reason
    is_large = math.prod(step.product_shape) >= FULL_GPU
    if step.epilogue.is_free_in_cudnn and not step.is_training:
        is_strided = step.direction == "data" and geometry.stride == (2, 2)
        wins = is_strided and is_large and not any(count % chunk for count in channels)
        return None if wins else "cuDNN is as fast on this dense convolution"
    # In the rest cuDNN wins although batch norm then takes passes of its own.
    chunks = [ceil_div(count, chunk) for count in channels]
    if taps > 1 and math.prod(channels) < _LEAST_FILL * math.prod(chunks) * chunk**2:
        return f"channels {channels} leave much of the kernel's tiles of {chunk} empty"
    if taps * chunks[step.direction == "data"] > _MOST_LONE_DEPTH and not is_large:
        return "a few long sums leave most SMs idle, and cuDNN splits them"
    return None


def plan(step: Convolution, operands: Operands, target: Target, stem: Stem | None = None) -> Plan:
    """With a `stem`, `step` is the convolution over its blocks."""
    geometry, shortcut = step.geometry, step.shortcut
    tensors = jax.tree.leaves((operands.source, operands.tensors, operands.shortcut))
    dtypes = sorted({str(step.epilogue.dtype), *(str(tensor.dtype) for tensor in tensors)})
    require(
        len(dtypes) == 1, f"dense and grouped kernels take one type, got {' and '.join(dtypes)}"
    )
    boxes.require_narrow_groups(geometry, boxes.chunk_of(step.dtype))
    require(
        geometry.groups == 1 or not (step.is_training or shortcut),
        "grouped kernels do none of batch norm's training",
    )
    require(
        geometry.is_pointwise or not (step.prologue or step.has_both_gradients or shortcut),
        "only 1x1 convolutions take a prologue, a shortcut or both gradients",
    )
    require(
        not (step.is_training and step.direction == "data" and max(geometry.stride) > 1),
        "a strided data gradient takes no sums",
    )
    if shortcut:
        is_simple = dataclasses.replace(shortcut, stride=(1,)).is_pointwise and shortcut.groups == 1
        require(is_simple, "only a dense 1x1 shortcut shares a kernel")
    if not (fastest := config.fastest(tuple(works(step, operands)), target)):
        raise Unsupported("the weight gradient's sums would not fit an SM")
    return Plan(Gemm(step, fastest, target, stem), _slower(step))
