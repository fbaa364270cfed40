"""Runs a reduce-map step as the one, two or three launches of its schedule."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbn._src.mosaic.launcher import Vectors
from jbn._src.mosaic.norm import schedule
from jbn._src.mosaic.norm.grid import Grid, Matrix
from jbn._src.mosaic.norm.kernel import Ins, Launch, Outs
from jbn._src.mosaic.norm.schedule import Schedule
from jbn._src.mosaic.program import Plan
from jbn._src.mosaic.target import LONGEST_AXIS, Target, require
from jbn._src.steps.reduce_map import Across, Operands, ReduceMap, Reduction, Results, State, kept
from jbn._src.steps.view import View


def plan(step: ReduceMap, operands: Operands, target: Target) -> Plan:
    view = step.view
    require(view.is_adjacent, f"kernels need the feature axes to be adjacent, got axes {view.axes}")
    require(
        max(view.rows, view.row_length) <= LONGEST_AXIS,
        f"kernels take up to 2**30 rows of up to 2**30 elements, got shape {view.shape}",
    )
    types = jax.eval_shape(step.run_with_xla, operands)
    arrays = jax.tree.leaves((operands.tensors, types.tensors))
    packs = any(array.dtype == jnp.uint8 for array in arrays)
    kernels = Launches(step, schedule.choose(step, operands, packs, target))
    return Plan(
        kernels, None if step.reduction else "XLA fuses elementwise work with its neighbours"
    )


@dataclasses.dataclass(frozen=True)
class _Merging:
    """Reduces partial totals of `inner`. Its tensors are their fields."""

    inner: Reduction

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def add(self, state: State, tiles: Sequence[tuple[State, Array | None]], vectors: Any) -> State:
        parts = [[kept(field, counted) for field in tile] for tile, counted in tiles]
        return self.inner.merge([*parts, state], Across())


def _as_matrix(dtype: Any, matrix: Matrix) -> jax.ShapeDtypeStruct:
    layers = 1 if dtype == jnp.uint8 else matrix.layers
    return jax.ShapeDtypeStruct(dataclasses.replace(matrix, layers=layers).shape, dtype)


def _flat(vectors: Any) -> Any:
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct((math.prod(v.shape),), v.dtype), vectors)


def merged(reduction: Reduction, partials: Sequence[Array]) -> Any:
    """The result of `reduction`, from another kernel's `[parts, channels]` of each field."""
    matrix = Matrix(len(partials[0]), 1, 1, partials[0].shape[1], by_plane=False)
    step = ReduceMap(View(partials[0].shape, (1,)), _Merging(reduction))
    types = jax.eval_shape(lambda: reduction.result([partial[0] for partial in partials]))
    ins = Ins(
        [partial.reshape(matrix.shape) for partial in partials], None, Vectors.of((None, None))
    )
    return Launch(step, schedule.merging(matrix))(ins, Outs(results=types)).results


@dataclasses.dataclass(frozen=True)
class Launches:
    step: ReduceMap
    schedule: Schedule

    def _mask_bytes(self, mask: Array) -> Array:
        """The mask as a matrix. One that is the same for all channels covers a single strip."""
        view, matrix, mask = self.step.view, self.schedule.matrix, mask.astype(jnp.int8)
        if matrix.channels != view.channels or any(mask.shape[axis] > 1 for axis in view.axes):
            return jnp.broadcast_to(mask, view.shape).reshape(matrix.shape)
        one_channel = [1 if axis in view.axes else size for axis, size in enumerate(view.shape)]
        mask = jnp.broadcast_to(mask, one_channel).reshape(matrix.rows, matrix.layers, 1, -1)
        grids = [grid for grid in (self.schedule.reduce, self.schedule.map) if grid]
        planes = max(grid.planes_per_strip for grid in grids)
        columns = matrix.columns if matrix.by_plane else max(grid.tile.columns for grid in grids)
        return jnp.broadcast_to(mask, (*mask.shape[:2], planes, columns))

    def _vectors(self, grid: Grid, vectors: Any, parameters: Any = None) -> Vectors:
        """Repeated where a channel has several columns."""
        view = self.step.view
        if grid.matrix.channels == view.channels:
            return Vectors.of((vectors, parameters))
        return Vectors.of((vectors, parameters), tiled=view.fold, repeated=view.inner)

    def _finish(self, operands: Operands, outs: Outs) -> Outs:
        """Runs every launch up to the one that finishes, which also maps unless another will."""
        step, (_, reduce, finish, mapping) = self.step, self.schedule
        assert step.reduction and reduce
        reduced, launch = operands.tensors, Launch(step, reduce)
        if finish or mapping:
            field = jax.ShapeDtypeStruct(
                reduce.matrix.partials(reduce.parts).shape, reduce.matrix.wide
            )
            ins = Ins(reduced, None, self._vectors(reduce, operands.vectors))
            first = Launch(ReduceMap(step.view, step.reduction), reduce)
            partials = first(ins, Outs(partials=[field] * step.reduction.fields)).partials
            merging = dataclasses.replace(step, reduction=_Merging(step.reduction))
            if finish:
                launch = Launch(merging.reducing_part, finish)
            elif mapping:
                launch = Launch(merging, mapping, mapping.over_partials(reduce.parts))
            reduced = [p.reshape((launch.reducing or launch.grid).matrix.shape) for p in partials]
        vectors = self._vectors(launch.grid, operands.vectors, operands.parameters)
        if launch.step.map:
            return launch(Ins(reduced, operands.tensors, vectors), outs)
        return launch(Ins(reduced, None, vectors), outs._replace(tensors=None))

    def __call__(self, operands: Operands) -> Results:
        step, matrix, mapping = self.step, self.schedule.matrix, self.schedule.map
        types = jax.eval_shape(step.run_with_xla, operands)

        def as_matrix(tensor: Array) -> Array:
            if tensor.dtype == bool:
                return self._mask_bytes(tensor)
            return tensor.reshape(_as_matrix(tensor.dtype, matrix).shape)

        operands = operands._replace(tensors=jax.tree.map(as_matrix, operands.tensors))
        outs = Outs(tensors=jax.tree.map(lambda t: _as_matrix(t.dtype, matrix), types.tensors))
        results, tensors = None, None
        if step.reduction:
            _, results, tensors = self._finish(
                operands, outs._replace(results=_flat(types.vectors))
            )
        if mapping and tensors is None:
            vectors = self._vectors(mapping, step.for_map(operands.vectors, results))
            tensors = Launch(step.mapping_part, mapping)(
                Ins(None, operands.tensors, vectors), outs
            ).tensors
        return jax.tree.map(
            lambda t, found: found.reshape(t.shape), types, Results(results, tensors)
        )
