"""The step that reduces tensors per channel, finishes the totals, then maps the tensors.

Every batch norm step has some of those three parts. Each part is a hashable value, whose operands
are pytrees of its own types: *tensors* have the full size, and *vectors* one value a channel.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbn._src import checks
from jbn._src.steps.barriers import afresh, settled, unchanged
from jbn._src.steps.view import View

State = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Across:
    """Reductions over some axes of an array, and the broadcast that restores them."""

    sum: Callable[[Array], Array] = unchanged
    max: Callable[[Array], Array] = unchanged
    spread: Callable[[Array], Array] = unchanged

    def total(self, arrays: Sequence[Array]) -> Array:
        """Sums over the arrays and over the axes."""
        return self.sum(functools.reduce(operator.add, arrays))


def along(axes: tuple[int, ...]) -> Across:
    """Reductions over `axes` of ordinary arrays."""
    return Across(
        sum=lambda x: x.sum(axes),
        max=lambda x: x.max(axes, initial=-jnp.inf),
        spread=lambda x: jnp.expand_dims(x, axes),
    )


def kept(x: Array, where: Array | None) -> Array:
    """`x`, with zeros outside `where`."""
    return x if where is None else jnp.where(where, x, 0.0)


class Reduction(Protocol):
    """Per-channel totals, kept as `fields` arrays that are all zero when nothing was seen."""

    @property
    def fields(self) -> int: ...

    def whole(self, view: View, tensors: Any, vectors: Any) -> State:
        """The totals of whole tensors."""

    def add(self, state: State, tiles: Sequence[tuple[Any, Array | None]], vectors: Any) -> State:
        """Adds tiles to `state` elementwise. Each comes with where it counts; `None` is all."""

    def merge(self, states: Sequence[State], across: Across) -> State:
        """Merges the states with each other and along the axes of `across`."""

    def result(self, totals: State) -> Any:
        """The totals, under their names."""


class Finish(Protocol):
    """Per-channel arithmetic between a reduction and a map."""

    def __call__(self, totals: State, vectors: Any, parameters: Any) -> Any:
        """The step's per-channel results."""

    def for_map(self, vectors: Any, results: Any) -> Any:
        """Picks the vectors that the map takes."""


Map = Callable[[Any, Any], Any]
"""From tensors and vectors to tensors, in the types in which they are stored."""


class Operands(NamedTuple):
    """The first of `tensors` sets the working type. Only the finish sees `parameters`."""

    tensors: Any
    vectors: Any = None
    parameters: Any = None

    @property
    def working_type(self) -> np.dtype:
        return checks.working_type(jax.tree.leaves(self.tensors)[0].dtype)


class Results(NamedTuple):
    vectors: Any = None
    tensors: Any = None


@dataclasses.dataclass(frozen=True)
class ReduceMap:
    """What to compute. Formulas see float tensors widened to the working type.

    A boolean output is stored by `View.pack`, and a uint8 input is read back as one. A boolean
    input may have any shape that broadcasts.

    Attributes:
        finish: Without one, the per-channel results are the reduction's own.
        is_read_again: Whether a later step reads the first tensor, which should then stay cached.
    """

    view: View
    reduction: Reduction | None = None
    finish: Finish | None = None
    map: Map | None = None
    is_read_again: bool = False

    @property
    def reducing_part(self) -> "ReduceMap":
        return ReduceMap(self.view, self.reduction, self.finish)

    @property
    def mapping_part(self) -> "ReduceMap":
        return dataclasses.replace(self, reduction=None, finish=None)

    def finished(self, totals: State, vectors: Any, parameters: Any) -> Any:
        assert self.reduction
        if self.finish:
            return self.finish(totals, vectors, parameters)
        return self.reduction.result(totals)

    def for_map(self, vectors: Any, results: Any) -> Any:
        return self.finish.for_map(vectors, results) if self.finish else vectors

    def describe(self, operands: Operands) -> str:
        """The types of the full-size tensors."""
        tensors = [t for t in jax.tree.leaves(operands.tensors) if t.shape == self.view.shape]
        return " ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)

    def run_with_xla(self, operands: Operands) -> Results:
        view, wide = self.view, operands.working_type
        spread = functools.partial(jax.tree.map, view.spread)

        def read(tensor: Array) -> Array:
            if tensor.dtype == np.uint8:
                return view.unpack(tensor)
            return tensor if tensor.dtype == bool else tensor.astype(wide)

        tensors = jax.tree.map(read, operands.tensors)
        vectors = jax.tree.map(settled, operands.vectors)
        totals: State = ()
        results = None
        if self.reduction:
            totals = self.reduction.whole(view, tensors, spread(vectors))
            results = self.finished(totals, vectors, operands.parameters)
            vectors = afresh(vectors)
        if not self.map:
            return Results(results)
        # A total that is used as it is lets both passes share their deviations from it.
        stored = jax.tree.map(lambda v: v if any(v is t for t in totals) else settled(v), results)
        outputs = self.map(tensors, spread(self.for_map(vectors, stored)))
        return Results(
            results, jax.tree.map(lambda t: view.pack(t) if t.dtype == bool else t, outputs)
        )
