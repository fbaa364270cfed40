"""The formulas of batch normalization and its gradients.

Per channel, `y = activation((x - center) * gain + offset + residual)`. The mean is `center + rest`,
and `offset` has taken in `rest`. `pulled` is the gradient of the activation's argument.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._src.results import Moments
from jbn._src.steps.barriers import afresh
from jbn._src.steps.moments import Input, PivotedSums, per_value
from jbn._src.steps.reduce_map import Across, State, kept
from jbn._src.steps.view import View
from jbn.activations import Activation, Gated, Identity


class Parameters(NamedTuple):
    scale: Array | None = None
    bias: Array | None = None


class Terms(NamedTuple):
    """The per-channel affine map. The last two normalize a residual that is itself still raw."""

    center: Array
    gain: Array
    offset: Array
    residual_center: Array | None = None
    residual_gain: Array | None = None

    def with_residual(self, residual: "Terms") -> "Terms":
        """The terms of a sum of two normalizations."""
        offset = self.offset + residual.offset
        return Terms(self.center, self.gain, offset, residual.center, residual.gain)


class Statistics(NamedTuple):
    """What to normalize with. The mean is `center + rest`."""

    center: Array
    var: Array
    rest: Array | None = None

    @classmethod
    def of(cls, moments: Moments) -> "Statistics":
        return cls(moments.mean, moments.var, jnp.asarray(moments.mean_low))

    def terms(self, parameters: Parameters, epsilon: float) -> Terms:
        gain = lax.rsqrt(self.var + epsilon)
        gain = gain if parameters.scale is None else gain * parameters.scale
        offset = jnp.zeros_like(gain) if parameters.bias is None else parameters.bias
        return Terms(self.center, gain, offset if self.rest is None else offset - self.rest * gain)


class Batch(NamedTuple):
    """What training's backward pass needs to know of the statistics, beside the terms."""

    rest: Array
    count: Array  # type: ignore[assignment]  # Hides tuple.count.
    inv_std: Array


class Line(NamedTuple):
    """The gradient that reaches `x` by way of its moments: `intercept + (x - center) * slope`."""

    intercept: Array
    slope: Array

    @classmethod
    def of(cls, dmean: Array, dvar: Array, rest: Array, count: Array) -> "Line":
        slope = per_value(2 * dvar, count)
        return cls(per_value(dmean, count) - rest * slope, slope)

    def at(self, deviation: Array) -> Array:
        return self.intercept + deviation * self.slope


class Backward(NamedTuple):
    """The tensors of a backward pass. `dskip` reaches `y` by another path, and adds to `dy`."""

    input: Input
    dy: Array
    gate: Array | None = None
    dskip: Array | None = None


def _is_read(tensors: Input) -> Array | None:
    """Where `x` stands for itself: a masked value that is not finite is read as zero."""
    return None if tensors.mask is None else tensors.mask | jnp.isfinite(tensors.x)


def _centered(tensors: Input, center: Array) -> Array:
    return kept(tensors.x, _is_read(tensors)) - center


def _centered_residual(tensors: Input, terms: Terms) -> Array:
    assert tensors.residual is not None and terms.residual_center is not None
    return tensors.residual - terms.residual_center


def preactivation(tensors: Input, terms: Terms) -> Array:
    z = _centered(tensors, terms.center) * terms.gain + terms.offset
    if terms.residual_gain is not None:
        return z + _centered_residual(tensors, terms) * terms.residual_gain
    return z if tensors.residual is None else z + tensors.residual


def pulled(activation: Activation, tensors: Backward, terms: Terms) -> Array:
    dy = tensors.dy if tensors.dskip is None else tensors.dy + tensors.dskip
    if isinstance(activation, Gated) and tensors.gate is not None:
        return activation.pull_gated(dy, tensors.gate)
    if type(activation) is Identity:  # Then the residual need not be at hand.
        return dy
    return activation.pull(dy, preactivation(tensors.input, terms))


class Trained(NamedTuple):
    moments: Moments
    terms: Terms
    rest: Array
    inv_std: Array


@dataclasses.dataclass(frozen=True)
class FinishTraining:
    """From the sums of `MomentSums` to the terms."""

    epsilon: float

    def __call__(self, totals: State, vectors: None, parameters: Parameters) -> Trained:
        sums = PivotedSums(*totals)
        batch = sums.moments()
        # Centered on the pivot, XLA can reuse the deviations that it summed.
        terms = Statistics(sums.pivot, batch.var, sums.rest).terms(parameters, self.epsilon)
        return Trained(batch, terms, sums.rest, batch.inv_std(self.epsilon))

    def for_map(self, vectors: None, results: Trained) -> Terms:
        return results.terms


class Normalized(NamedTuple):
    y: Array
    gate: Array | None = None


@dataclasses.dataclass(frozen=True)
class Normalize:
    """The map to `y`, and perhaps to the bit that decides a `Gated` activation's slope."""

    activation: Activation
    dtype: np.dtype
    stores_gate: bool = False

    def __call__(self, tensors: Input, terms: Terms) -> Normalized:
        z, f = preactivation(tensors, terms), self.activation
        gate = f.gate(z) if isinstance(f, Gated) and self.stores_gate else None
        return Normalized(f.value(z).astype(self.dtype), gate)


class TermSums(NamedTuple):
    """The gradients of a `Terms`' offset and gains."""

    doffset: Array
    dgain: Array
    dresidual_gain: Array | None = None

    def gradient_of(self, terms: Terms) -> Terms:
        own = Terms(-terms.gain * self.doffset, self.dgain, self.doffset)
        if terms.residual_gain is None:
            return own
        dcenter = -terms.residual_gain * self.doffset
        return own._replace(residual_center=dcenter, residual_gain=self.dresidual_gain)


@dataclasses.dataclass(frozen=True)
class GradientSums:
    """The reduction to the first `fields` of `TermSums`."""

    activation: Activation
    fields: int = 2

    @classmethod
    def of(cls, activation: Activation, terms: Terms) -> "GradientSums":
        return cls(activation, 2 + (terms.residual_gain is not None))

    def _summands(self, tensors: Backward, terms: Terms) -> State:
        gradient = pulled(self.activation, tensors, terms)
        factors = [_centered(tensors.input, terms.center)]
        factors += [_centered_residual(tensors.input, terms)] if self.fields > 2 else []
        return [gradient, *(gradient * factor for factor in factors)]

    def whole(self, view: View, tensors: Backward, vectors: Terms) -> State:
        totals = []
        for field in range(self.fields):
            vectors = afresh(vectors)
            totals.append(self._summands(tensors, vectors)[field].sum(view.reduced_axes))
        return totals

    def add(
        self, state: State, tiles: Sequence[tuple[Backward, Array | None]], vectors: Terms
    ) -> State:
        parts = [[kept(t, where) for t in self._summands(tile, vectors)] for tile, where in tiles]
        # Adding the running total last keeps its rounding error to one per call.
        return self.merge([*parts, state], Across())

    def merge(self, states: Sequence[State], across: Across) -> State:
        return [across.total(field) for field in zip(*states, strict=True)]

    def result(self, totals: State) -> TermSums:
        return TermSums(*totals)


class ParameterGradients(NamedTuple):
    dscale: Array
    dbias: Array
    line: Line


@dataclasses.dataclass(frozen=True)
class FinishGradients:
    """From the sums of `GradientSums` to training's per-channel gradients."""

    def __call__(self, totals: State, vectors: Terms, parameters: Batch) -> ParameterGradients:
        (dbias, dgain), (rest, count, inv_std) = totals, parameters
        dscale = (dgain - rest * dbias) * inv_std
        dmean, dvar = -vectors.gain * dbias, -0.5 * vectors.gain * inv_std * dscale
        return ParameterGradients(dscale, dbias, Line.of(dmean, dvar, rest, count))

    def for_map(self, vectors: Terms, results: ParameterGradients) -> tuple[Terms, Line]:
        return vectors, results.line


class TensorGradients(NamedTuple):
    """Of `x`, and of the activation's argument. A residual has the latter."""

    dx: Array | None
    pulled: Array | None


@dataclasses.dataclass(frozen=True)
class InputGradient:
    """The map to those `TensorGradients` that have a type. The moments count if given a line."""

    activation: Activation
    dx_type: np.dtype | None
    pulled_type: np.dtype | None

    def __call__(self, tensors: Backward, vectors: tuple[Terms, Line | None]) -> TensorGradients:
        terms, line = vectors
        gradient = pulled(self.activation, tensors, terms)
        dx = kept(gradient * terms.gain, _is_read(tensors.input))
        if line:
            dx += kept(line.at(_centered(tensors.input, terms.center)), tensors.input.mask)
        return TensorGradients(
            None if self.dx_type is None else dx.astype(self.dx_type),
            None if self.pulled_type is None else gradient.astype(self.pulled_type),
        )


@dataclasses.dataclass(frozen=True)
class MomentsGradient:
    """The map to the gradient of `x`, from its moments and their `dmean` and `dvar`."""

    dtype: np.dtype

    def __call__(self, tensors: Input, vectors: tuple[Moments, tuple[Array, Array]]) -> Array:
        batch, (dmean, dvar) = vectors
        line = Line.of(dmean, dvar, jnp.asarray(batch.mean_low), batch.count)
        return kept(line.at(_centered(tensors, batch.mean)), tensors.mask).astype(self.dtype)
