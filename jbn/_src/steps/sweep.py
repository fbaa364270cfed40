"""A sweep: reduce tensors per channel, finish the totals, then map the tensors per channel.

Every batch norm step is a sweep with some of those three parts. `run_with_xla` here and the
kernels are the two ways to run one.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbn._src import checks
from jbn._src.steps.barriers import afresh, settled, unchanged
from jbn._src.steps.view import View

Values = dict[str, Array]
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


class Reduction(Protocol):
    """Per-channel totals, kept as `fields` arrays that are all zero when nothing was seen."""

    @property
    def fields(self) -> int: ...

    @property
    def reads_channel(self) -> bool:
        """Whether it needs the per-channel inputs."""

    def whole(self, view: View, tensors: Values, channel: Values) -> State:
        """The totals of whole tensors."""

    def add(
        self, state: State, tiles: Sequence[tuple[Values, Array | None]], channel: Values
    ) -> State:
        """Adds tiles to `state` elementwise. Each comes with where it counts; `None` is all."""

    def merge(self, states: Sequence[State], across: Across) -> State:
        """Merges the states with each other and along the axes of `across`."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What to compute. Formulas see float tensors widened to the working type.

    A boolean output is stored by `View.pack`, and a uint8 input is read back as one. A boolean
    input may be any shape that broadcasts.

    Attributes:
        reduction: Totals per channel.
        finish: From the totals and the per-channel inputs to per-channel results.
        apply: From the tensors and all per-channel values, inputs and results, to tensors.
        out_types: The type in which each result of `apply` is stored.
        kept: The tensors that a later sweep reads again.
    """

    reduction: Reduction | None = None
    finish: Callable[[State, Values], Values] | None = None
    apply: Callable[[Values, Values], Values] | None = None
    out_types: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()

    @property
    def reducing_part(self) -> "Sweep":
        return Sweep(self.reduction, self.finish)

    @property
    def mapping_part(self) -> "Sweep":
        return dataclasses.replace(self, reduction=None, finish=None)


@dataclasses.dataclass(frozen=True)
class Sums:
    """The plain sums of the `fields` arrays that `terms(tensors, channel)` returns."""

    terms: Callable[[Values, Values], State]
    fields: int
    reads_channel = True

    def whole(self, view: View, tensors: Values, channel: Values) -> State:
        totals = []
        for field in range(self.fields):
            channel = afresh(channel)
            totals.append(self.terms(tensors, channel)[field].sum(view.reduced_axes))
        return totals

    def add(
        self, state: State, tiles: Sequence[tuple[Values, Array | None]], channel: Values
    ) -> State:
        terms = [[kept(t, counted) for t in self.terms(tile, channel)] for tile, counted in tiles]
        # Adding the running total last keeps its rounding error to one per call.
        return self.merge([*terms, state], Across())

    def merge(self, states: Sequence[State], across: Across) -> State:
        return [across.total(field) for field in zip(*states, strict=True)]


@dataclasses.dataclass(frozen=True)
class Merging:
    """Reduces partial totals of `inner`, given as tensors named by their field's number."""

    inner: Reduction
    reads_channel = False

    @property
    def fields(self) -> int:
        return self.inner.fields

    def whole(self, view: View, tensors: Values, channel: Values) -> State:
        return self.merge([self._state(tensors, None)], along(view.reduced_axes))

    def add(
        self, state: State, tiles: Sequence[tuple[Values, Array | None]], channel: Values
    ) -> State:
        return self.merge([*(self._state(*tile) for tile in tiles), state], Across())

    def _state(self, tensors: Values, counted: Array | None) -> State:
        return [kept(tensors[str(field)], counted) for field in range(self.fields)]

    def merge(self, states: Sequence[State], across: Across) -> State:
        return self.inner.merge(states, across)


def kept(x: Array, where: Array | None) -> Array:
    """`x`, with zeros outside `where`."""
    return x if where is None else jnp.where(where, x, 0.0)


def working_type(tensors: Values) -> np.dtype:
    return checks.working_type(tensors["x" if "x" in tensors else "dy"].dtype)


def run_with_xla(
    sweep: Sweep, view: View, tensors: Values, channel: Values
) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors, in plain `jax.numpy`."""
    wide = working_type(tensors)

    def read(tensor: Array) -> Array:
        if tensor.dtype == np.uint8:
            return view.unpack(tensor)
        return tensor if tensor.dtype == bool else tensor.astype(wide)

    def spread(values: Values) -> Values:
        # With one `center`, both passes can share the deviations from it.
        return {k: view.spread(v if k == "center" else settled(v)) for k, v in values.items()}

    tensors = {name: read(tensor) for name, tensor in tensors.items()}
    results, outputs = {}, {}
    if sweep.reduction and sweep.finish:
        results = sweep.finish(sweep.reduction.whole(view, tensors, spread(channel)), channel)
    if sweep.apply:
        channel = afresh(channel) if sweep.reduction and sweep.reduction.reads_channel else channel
        values = sweep.apply(tensors, spread(channel | results))
        for name, dtype in sweep.out_types.items():
            outputs[name] = view.pack(values[name]) if dtype is bool else values[name].astype(dtype)
    return results, outputs
