"""Runs a sweep as one, two or three launches."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn.formulas.sweep import Across, State, Sweep, Values
from jbn.formulas.view import BITS, View
from jbn.kernels import schedule
from jbn.kernels.grid import Grid, Matrix
from jbn.kernels.sweep import Refs, launch


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _packed_shape(matrix: Matrix) -> tuple[int, ...]:
    return matrix.rows, 1, matrix.planes, matrix.columns


def _as_matrix(tensor: Array, view: View, matrix: Matrix) -> Array:
    if tensor.dtype == jnp.uint8:
        return tensor.reshape(_packed_shape(matrix))
    if tensor.dtype == bool:
        tensor = jnp.broadcast_to(tensor, view.shape).astype(jnp.int8)
    return tensor.reshape(matrix.shape)


def _by_column(channel: Values, view: View, matrix: Matrix) -> dict[tuple[str, ...], Array]:
    """Stacks of per-channel values, repeated where a channel has several columns."""
    if matrix.channels == view.channels or not channel:
        return {(name,): vector.reshape(1, -1) for name, vector in channel.items()}
    # As one stack, they take one launch to repeat.
    stack = jnp.stack(list(channel.values())).reshape(len(channel), 1, view.channels, 1)
    repeated = jnp.broadcast_to(stack, (len(channel), view.fold, view.channels, view.inner))
    return {tuple(channel): repeated.reshape(len(channel), -1)}


def _partials_type(sweep: Sweep, writer: Grid, rows_per_read: int) -> list[jax.ShapeDtypeStruct]:
    assert sweep.reduction
    matrix, rows = writer.matrix, -(-writer.parts // rows_per_read) * rows_per_read
    columns = writer.tile.columns if matrix.by_plane else matrix.columns
    return [_floats(rows, matrix.planes, columns)] * sweep.reduction.fields


def _finish_with_xla(sweep: Sweep, view: View, partials: State, channel: Values) -> Values:
    """Merges the columns of each channel too, which no one block can see."""
    reduction = sweep.reduction
    assert reduction and sweep.finish
    fields = tuple(field.reshape(-1, view.channels, view.inner) for field in partials)
    zeros = (jnp.float32(0),) * reduction.fields
    # Pairwise, since the several rounds of a merge along axes would each be a launch.
    totals = lax.reduce(fields, zeros, lambda *two: tuple(reduction.merge(two, Across())), (0, 2))
    return sweep.finish([total.reshape(view.feature_shape) for total in totals], channel)


def run(
    sweep: Sweep, view: View, tensors: Values, channel: Values, *, cores: int
) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors."""
    packs = bool in sweep.out_types.values() or any(t.dtype == jnp.uint8 for t in tensors.values())
    plan = schedule.choose(sweep, view, tensors, BITS if packs else 1, cores)
    matrix = plan.matrix
    tensors = {name: _as_matrix(tensor, view, matrix) for name, tensor in tensors.items()}
    output_types = {
        name: jax.ShapeDtypeStruct(_packed_shape(matrix), jnp.uint8)
        if dtype == bool
        else jax.ShapeDtypeStruct(matrix.shape, dtype)
        for name, dtype in sweep.out_types.items()
    }

    def start(part: Sweep, grid: Grid, ins: Refs, outs: Refs, parts_given: int = 0) -> Refs:
        ins = {"tensors": tensors, "channel": _by_column(channel, view, matrix)} | ins
        return launch(part, grid, ins, {"results": {}, "outputs": {}} | outs, parts_given)

    found: Refs = {"results": {}, "outputs": {}}
    if plan.reduce:
        assert sweep.reduction and sweep.finish
        totals = [_floats(*view.feature_shape)] * sweep.reduction.fields
        names = jax.eval_shape(sweep.finish, totals, channel)
        wanted: Refs = {"results": dict.fromkeys(names, _floats(view.channels))}
        if not plan.map:
            wanted["outputs"] = output_types
        if plan.finish is plan.reduce:
            if plan.reduce.parts > 1:
                wanted["partials"] = _partials_type(sweep, plan.reduce, plan.reduce.tile.rows)
            found = start(sweep, plan.reduce, {}, wanted)
        else:
            rows_per_read = plan.finish.tile.rows if plan.finish else 1
            partials_type = _partials_type(sweep, plan.reduce, rows_per_read)
            ins: Refs = {} if sweep.reduction.reads_channel else {"channel": {}}
            partials = start(sweep, plan.reduce, ins, {"partials": partials_type})["partials"]
            if plan.finish:
                found = start(sweep, plan.finish, {"partials": partials}, wanted, plan.reduce.parts)
            else:
                found["results"] = _finish_with_xla(sweep, view, partials, channel)
    results = {name: v.reshape(view.feature_shape) for name, v in found["results"].items()}
    if plan.map:
        ins = {"channel": _by_column(channel | results, view, matrix)}
        found = start(sweep.mapping_part, plan.map, ins, {"outputs": output_types})
    return results, {
        name: output.reshape((-1, view.row_length) if output.dtype == jnp.uint8 else view.shape)
        for name, output in found["outputs"].items()
    }
