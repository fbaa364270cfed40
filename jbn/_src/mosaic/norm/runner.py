"""Runs a sweep as the one, two or three launches of its schedule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.hardware import Hardware
from jbn._src.mosaic.norm import schedule
from jbn._src.mosaic.norm.grid import Grid, Matrix
from jbn._src.mosaic.norm.launch import Launch
from jbn._src.steps.sweep import Merging, Sweep, Values
from jbn._src.steps.view import View


def _stored_type(dtype: Any, matrix: Matrix) -> jax.ShapeDtypeStruct:
    if dtype in (bool, jnp.uint8):
        return jax.ShapeDtypeStruct(dataclasses.replace(matrix, layers=1).shape, jnp.uint8)
    return jax.ShapeDtypeStruct(matrix.shape, dtype)


def _mask_bytes(mask: Array, view: View, plan: schedule.Schedule) -> Array:
    """The mask as a matrix. One that is the same for all channels covers a single strip."""
    matrix, mask = plan.matrix, mask.astype(jnp.int8)
    mask = mask.reshape((1,) * (len(view.shape) - mask.ndim) + mask.shape)
    if matrix.channels != view.channels or any(mask.shape[axis] > 1 for axis in view.axes):
        return jnp.broadcast_to(mask, view.shape).reshape(matrix.shape)
    one_channel = [1 if axis in view.axes else size for axis, size in enumerate(view.shape)]
    mask = jnp.broadcast_to(mask, one_channel).reshape(matrix.rows, matrix.layers, 1, -1)
    grids = [grid for grid in (plan.reduce, plan.map) if grid]
    planes = max(grid.planes_per_strip for grid in grids)
    columns = matrix.columns if matrix.by_plane else max(grid.tile.columns for grid in grids)
    return jnp.broadcast_to(mask, (*mask.shape[:2], planes, columns))


def _by_column(channel: Values, view: View, matrix: Matrix) -> dict[tuple[str, ...], Array]:
    """Stacks of per-channel values, repeated where a channel has several columns."""
    if matrix.channels == view.channels or not channel:
        return {(name,): vector.reshape(1, -1) for name, vector in channel.items()}
    # As one stack, they take one launch to repeat.
    stack = jnp.stack(list(channel.values())).reshape(len(channel), 1, view.channels, 1)
    repeated = jnp.broadcast_to(stack, (len(channel), view.fold, view.channels, view.inner))
    return {tuple(channel): repeated.reshape(len(channel), -1)}


def _partial_totals(sweep: Sweep, view: View, grid: Grid, tensors: Values, channel: Values) -> Any:
    assert sweep.reduction
    fields = [jax.ShapeDtypeStruct(grid.matrix.partials(grid.parts).shape, grid.matrix.wide)]
    fields *= sweep.reduction.fields
    vectors = _by_column(channel if sweep.reduction.reads_channel else {}, view, grid.matrix)
    launch = Launch(Sweep(sweep.reduction), grid)
    return launch({"reduced": tensors, "channel": vectors}, {"partials": fields})["partials"]


def _result_types(sweep: Sweep, shape: tuple[int, ...], wide: Any, channel: Values) -> Refs:
    assert sweep.reduction and sweep.finish
    totals = [jax.ShapeDtypeStruct(shape, wide)] * sweep.reduction.fields
    vector = jax.ShapeDtypeStruct((math.prod(shape),), wide)
    return dict.fromkeys(jax.eval_shape(sweep.finish, totals, channel), vector)


def _by_field(partials: Sequence[Array], matrix: Matrix) -> Values:
    return {str(field): total.reshape(matrix.shape) for field, total in enumerate(partials)}


def finish_partials(sweep: Sweep, partials: Sequence[Array]) -> Values:
    """The results of `sweep`, from another kernel's `[parts, channels]` of each field."""
    assert sweep.reduction
    parts, channels = partials[0].shape
    matrix = Matrix(parts, 1, 1, channels, by_plane=False)
    launch = Launch(Sweep(Merging(sweep.reduction), sweep.finish), schedule.merging(matrix))
    ins = {"reduced": _by_field(partials, matrix), "channel": {}}
    return launch(ins, {"results": _result_types(sweep, (channels,), matrix.wide, {})})["results"]


def _finish(
    sweep: Sweep, view: View, plan: schedule.Schedule, tensors: Values, channel: Values, outs: Refs
) -> Refs:
    """Runs every launch up to the one that finishes, which also maps unless another will."""
    assert sweep.reduction and sweep.finish and plan.reduce
    results = _result_types(sweep, view.feature_shape, plan.matrix.wide, channel)
    ins: Refs = {"reduced": tensors, "mapped": tensors}
    launch = Launch(sweep, plan.reduce)
    if plan.finish or plan.map:
        partials = _partial_totals(sweep, view, plan.reduce, tensors, channel)
        merging = dataclasses.replace(sweep, reduction=Merging(sweep.reduction))
        if plan.finish:
            launch = Launch(merging.reducing_part, plan.finish)
        elif plan.map:
            launch = Launch(merging, plan.map, plan.map.over_partials(plan.reduce.parts))
        ins["reduced"] = _by_field(partials, (launch.reducing or launch.grid).matrix)
    if not launch.sweep.apply:
        ins["mapped"], outs = {}, {}
    ins["channel"] = _by_column(channel, view, launch.grid.matrix)
    return launch(ins, outs | {"results": results})


def run(
    sweep: Sweep, view: View, tensors: Values, channel: Values, hardware: Hardware
) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors."""
    plan = schedule.choose(sweep, view, tensors, hardware)
    matrix = plan.matrix
    tensors = {
        name: _mask_bytes(tensor, view, plan)
        if tensor.dtype == bool
        else tensor.reshape(_stored_type(tensor.dtype, matrix).shape)
        for name, tensor in tensors.items()
    }
    outs = {"outputs": {k: _stored_type(dtype, matrix) for k, dtype in sweep.out_types.items()}}
    found: Refs = {"results": {}, "outputs": {}}
    if sweep.reduction:
        found = _finish(sweep, view, plan, tensors, channel, outs)
    results = {name: v.reshape(view.feature_shape) for name, v in found["results"].items()}
    if plan.map and not found["outputs"]:
        ins = {"mapped": tensors, "channel": _by_column(channel | results, view, matrix)}
        found = Launch(sweep.mapping_part, plan.map)(ins, outs)
    return results, {
        name: output.reshape((-1, view.row_length) if output.dtype == jnp.uint8 else view.shape)
        for name, output in found["outputs"].items()
    }
