"""Lays a convolution's arrays out for the persistent kernel, and its results back."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv import boxes, common
from jbn._src.mosaic.conv.boxes import OPERAND, Staged
from jbn._src.mosaic.conv.common import Vectors
from jbn._src.mosaic.conv.persistent import plan as planning
from jbn._src.mosaic.conv.persistent import worker
from jbn._src.mosaic.conv.persistent.plan import Plan
from jbn._src.mosaic.conv.persistent.rings import Rings, Tiling
from jbn._src.mosaic.conv.stencil import stencils_over
from jbn._src.mosaic.hardware import CHUNK, Hardware
from jbn._src.steps.convolution import PREPARED, SHORTCUT, Convolution
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.sweep import Values


def _scratch_types(tiling: Tiling, ins: Refs, hardware: Hardware) -> Refs:
    plan, dtype = tiling.plan, ins["weights"].dtype
    depth, chunks = plan.weights_depth, plan.work.chunks
    matrix = (CHUNK, plan.span * CHUNK)[:: -1 if tiling.backward else 1]

    def buffers(each: int, box: Sequence[int] = tiling.box) -> Staged | None:
        return Staged.of(plan.warpgroups * each, box, dtype, hardware) if each else None

    scratch: Refs = {
        "weights": plgpu.SMEM((depth or chunks, *matrix), dtype, transforms=OPERAND),
        "weights ready": plgpu.Barrier(
            num_arrivals=1 if depth else chunks, num_barriers=depth or 1
        ),
        "held": buffers(plan.held),
        "out": buffers(1),
    }
    if depth:
        scratch["weights read"] = plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=depth)
    if plan.work.exchanges:
        scratch["exchange"] = plgpu.SMEM((plan.warpgroups, CHUNK, CHUNK), dtype, transforms=OPERAND)
    for side, slots, box in (
        ("source", plan.source_depth, tiling.source_box),
        ("others", plan.others_depth, tiling.box),
    ):
        if ins[side]:
            scratch[side] = {name: buffers(slots, box) for name in ins[side]}
            scratch[f"{side} ready"] = plgpu.Barrier(
                num_arrivals=len(ins[side]), num_barriers=plan.warpgroups * slots
            )
    return scratch


def _folded(convolution: Convolution, kernel: Array, fold: int) -> tuple[Geometry, Array]:
    """A 1x1 convolution of `fold` pixels at a time has a block diagonal for its kernel."""
    if convolution.shortcut and not convolution.shortcut.is_pointwise:
        return convolution.geometry, kernel
    flat = boxes.flattened(convolution.geometry)
    if fold == 1:
        return flat, kernel
    diagonal = jnp.eye(fold, dtype=bool)[:, None, :, None]
    kernel = jnp.where(diagonal, kernel[0, 0, :, None], 0).reshape(
        1, 1, fold * flat.in_channels, -1
    )
    shape = (flat.batch // fold, 1, 1, fold * flat.in_channels)
    return dataclasses.replace(flat, input_shape=shape, kernel_shape=kernel.shape), kernel


def _weight_gradient(partials: Array, kernel_shape: Sequence[int], fold: int) -> Array:
    *_, depth, width = kernel_shape
    blocks = [partials[:, n * depth :, n * width :][:, :depth, :width] for n in range(fold)]
    return sum(blocks[1:], blocks[0]).sum(0).reshape(kernel_shape)


def _launch(
    convolution: Convolution,
    plan: Plan,
    tensors: Values,
    vectors: list[Vectors],
    hardware: Hardware,
) -> Refs:
    """Returns the stored tensors, and the workers' partial `totals` and `dkernel`."""
    geometry, direction = convolution.geometry, convolution.direction
    shape = convolution.product_shape
    source_shape = geometry.output_shape if direction == "data" else geometry.input_shape
    sources, others = convolution.split_tensors(tensors)
    sources = {name: tensor.reshape(source_shape) for name, tensor in sources.items()}
    sources, stencils = stencils_over(sources, direction, geometry, hardware)
    box = planning.HALO_BOX if plan.work.halo > 1 else boxes.choose(shape[:3], CHUNK)
    # Of two layers in a row, one widens and one narrows. The wide tensor between them counts most.
    parts, reverses = plan.parts(hardware.cores), source_shape[-1] > shape[-1]
    tiling = Tiling(plan, stencils, shape[:3], box, parts, direction == "data", reverses)
    ins: Refs = {
        "source": {k: boxes.by_phase(t, geometry.stride) for k, t in sources.items()},
        "others": {k: boxes.by_phase(t.reshape(shape), (1, 1)) for k, t in others.items()},
        "weights": boxes.weight_matrices(tensors["kernel"], 1, direction),
        "before": vectors[0],
        "after": vectors[1],
    }
    if shortcut := convolution.shortcut:  # Its chunks follow the source's, through the same ring.
        x, kernel = (tensors[name] for name in SHORTCUT.values())
        x = x.reshape(*shape[:-1], -1) if shortcut.is_pointwise else x
        ins["shortcut"] = {"x": boxes.by_phase(x, shortcut.stride)}
        ins["weights"] = jnp.hstack([ins["weights"], boxes.weight_matrices(kernel, 1, direction)])
    shapes = dict.fromkeys(convolution.stored, shape)
    shapes |= {PREPARED: source_shape} if PREPARED in convolution.out_types else {}
    outs: Refs = {
        name: jax.ShapeDtypeStruct((images, rows, 1, columns, 1, channels), ins["weights"].dtype)
        for name, (images, rows, columns, channels) in shapes.items()
    }
    width, depth = plan.work.columns * CHUNK, plan.work.chunks * CHUNK
    states = tiling.workers if plan.carries else tiling.tiles
    outs["totals"] = common.partial_totals(convolution, states, width)
    if convolution.with_weights:
        outs["dkernel"] = jax.ShapeDtypeStruct((tiling.workers, width, depth), jnp.float32)

    def body(block: Sequence[Array], ins: Refs, outs: Refs, scratch: Refs) -> None:
        rings = Rings(
            tiling, block[0], block[1] * plan.span, lax.axis_index("warpgroup"), ins, scratch
        )
        worker.run(convolution, rings, outs)

    scratch, grid = _scratch_types(tiling, ins, hardware), (parts, plan.slices)
    return common.launch("jbn_persistent", body, grid, ins, outs, scratch, plan.warpgroups)


def run(
    convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware, pixels: int = 1
) -> Values:
    """Returns the outputs of the forward direction or the data gradient.

    The product's channels may be those of several `pixels`, which then share values and totals.
    """
    plan = planning.choose(convolution, tensors, hardware.cores)
    assert plan
    fold, shape = plan.work.fold, convolution.product_shape
    geometry, kernel = _folded(convolution, tensors["kernel"], fold)
    vectors = [
        Vectors.of(side, CHUNK, fold * pixels) for side in convolution.split_channel(channel)
    ]
    folded = dataclasses.replace(convolution, geometry=geometry)
    found = _launch(folded, plan, tensors | {"kernel": kernel}, vectors, hardware)

    outputs = {name: found[name].reshape(shape) for name in convolution.stored}
    if PREPARED in found:
        outputs[PREPARED] = found[PREPARED].reshape(tensors[convolution.source].shape)
    if convolution.with_weights:
        dkernel = _weight_gradient(found["dkernel"], tensors["kernel"].shape, fold)
        outputs["dkernel"] = dkernel.astype(convolution.out_types["dkernel"])
    channels, totals = shape[-1] // pixels, found["totals"]
    if fold * pixels > 1:
        totals = [total[:, : fold * shape[-1]].reshape(-1, channels) for total in totals]
    return outputs | common.finished_totals(convolution, totals, channels)
