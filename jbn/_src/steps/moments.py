"""Mean and variance from sums about a pivot, which stay accurate far from zero."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._src.results import Moments
from jbn._src.steps.barriers import settled
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.reduce_map import Across, State, along, kept
from jbn._src.steps.view import View

_SAMPLED = 8


class Input(NamedTuple):
    """The full-size tensors that a batch norm reads. `mask` has the rank of `x`, and broadcasts."""

    x: Array
    residual: Array | None = None
    mask: Array | None = None


class PivotedSums(NamedTuple):
    """The sums of `x - pivot` and of its square over `size` values.

    Any pivot describes the same values. One near their mean leaves nothing to cancel.
    """

    size: Array
    pivot: Array
    first: Array
    second: Array

    @classmethod
    def of(cls, moments: Moments) -> "PivotedSums":
        mean, var, count, low = (kept(jnp.asarray(field), moments.count > 0) for field in moments)
        return cls(count, mean, count * low, count * (var + low * low))

    def about(self, pivot: Array) -> "PivotedSums":
        """The same values, about another pivot."""
        move = pivot - self.pivot
        first = self.first - self.size * move
        return PivotedSums(self.size, pivot, first, self.second - move * (self.first + first))

    @property
    def rest(self) -> Array:
        """The mean less the pivot."""
        return per_value(self.first, self.size)

    def moments(self) -> Moments:
        rest = self.rest
        mean = self.pivot + rest
        var = per_value(self.second, self.size) - rest * rest
        low = lax.stop_gradient((self.pivot - mean) + rest)
        return Moments(mean, jnp.where(var < 0, 0.0, var), self.size, low)


def per_value(total: Array, count: Array | int) -> Array:
    """`total / count`, and `total` where nothing was counted."""
    quotient = total / jnp.where(count > 0, count, 1.0)
    # XLA divides by a constant by multiplying, and may fuse that with a later add in one copy of
    # a mean but not in another. The select, which changes nothing, keeps them the same bits.
    return jnp.where(jnp.isnan(quotient), total, quotient)


def _largest(arrays: Sequence[Array], wheres: Sequence[Array], across: Across) -> Array:
    """The largest value inside `wheres`, or 0 if there is none."""
    candidates = [jnp.where(w, a, -jnp.inf) for a, w in zip(arrays, wheres, strict=True)]
    largest = across.max(functools.reduce(jnp.maximum, candidates))
    return jnp.where(largest == -jnp.inf, 0.0, largest)


def _can_index(view: View, x: Array, mask: Array | None) -> bool:
    """Whether `x` lies on one device, and every channel counts the same places."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec) or sharding.mesh.auto_axes or not (view.is_static and x.size):
        return False
    return mask is None or (mask.size < 2**31 and all(mask.shape[a] == 1 for a in view.axes))


def _count(view: View, x: Array, mask: Array | None) -> Array:
    each = x.size // max(view.channels, 1)
    if mask is None:
        return jnp.full(view.feature_shape, each, x.dtype)
    repeats = math.prod(x.shape[a] for a in view.reduced_axes if mask.shape[a] == 1)
    return jnp.broadcast_to(
        mask.sum(view.reduced_axes, dtype=x.dtype) * repeats, view.feature_shape
    )


def _anchor(view: View, x: Array, mask: Array | None) -> Array:
    """One counted value of each channel."""
    place: Sequence[Any] | None = None
    if mask is None and not any(jax.typeof(x).sharding.spec):
        place = [0] * x.ndim
    elif mask is not None and _can_index(view, x, mask):
        place = jnp.unravel_index(mask.argmax(), mask.shape)
    if place is None or not x.size:
        counted = jnp.ones_like(x, bool) if mask is None else mask
        return _largest([x], [counted], along(view.reduced_axes))
    first = x[tuple(slice(None) if axis in view.axes else at for axis, at in enumerate(place))]
    return first if mask is None else kept(first, mask.any())


def _sample(view: View, x: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """An eighth of the counted values or more, whose mean is within √7 standard deviations."""
    if not _can_index(view, x, mask):
        return x, mask
    axis = max(view.reduced_axes, key=lambda axis: min(x.shape[axis], _SAMPLED))
    size = ceil_div(x.shape[axis], _SAMPLED)
    if mask is None or mask.shape[axis] == 1:
        return lax.slice_in_dim(x, 0, size, axis=axis), mask
    counts = mask.sum([other for other in range(x.ndim) if other != axis])
    fullest = jnp.pad(counts, (0, -len(counts) % size)).reshape(-1, size).sum(1).argmax()
    part = functools.partial(
        lax.dynamic_slice_in_dim, start_index=fullest * size, slice_size=size, axis=axis
    )
    return part(x), part(mask)


@dataclasses.dataclass(frozen=True)
class MomentSums:
    """The reduction whose state is the `PivotedSums` of `x`, where `mask` is set.

    Every mean here is taken about an anchor, one of the values themselves. A constant channel then
    sums only zeros, and gets its mean exactly.
    """

    fields = len(PivotedSums._fields)

    def whole(self, view: View, tensors: Input, vectors: Any) -> PivotedSums:
        x, mask, across = tensors.x, tensors.mask, along(view.reduced_axes)
        fixed = lax.stop_gradient(x)
        anchor = settled(_anchor(view, fixed, mask))
        sample, sampled = _sample(view, fixed, mask)
        offset = across.sum(kept(sample - across.spread(anchor), sampled))
        pivot = settled(anchor + per_value(offset, _count(view, sample, sampled)))
        deviation = kept(x - across.spread(pivot), mask)
        sums = across.sum(deviation), across.sum(deviation * deviation)
        return PivotedSums(_count(view, x, mask), pivot, *sums)

    def add(
        self, state: State, tiles: Sequence[tuple[Input, Array | None]], vectors: Any
    ) -> PivotedSums:
        old = PivotedSums(*state)
        anchor = tiles[0][0].x
        for tile, _ in tiles:
            if tile.mask is not None:
                anchor = jnp.where(tile.mask, tile.x, anchor)
        pivot = jnp.where(old.size > 0, old.pivot, anchor)
        wheres = [_both(tile.mask, counted) for tile, counted in tiles]
        deviations = [kept(t.x - pivot, w) for (t, _), w in zip(tiles, wheres, strict=True)]
        size = old.size + sum(1.0 if w is None else jnp.where(w, 1.0, 0.0) for w in wheres)
        first = old.first + Across().total(deviations)
        second = old.second + Across().total([d * d for d in deviations])
        pivot = kept(pivot, size > 0)
        # Following the mean limits the harm of an outlying anchor to this one call.
        return PivotedSums(size, pivot, first, second).about(pivot + per_value(first, size))

    def merge(self, states: Sequence[State], across: Across) -> PivotedSums:
        parts = [PivotedSums(*state) for state in states]
        size = across.total([part.size for part in parts])
        anchor = _largest([p.pivot for p in parts], [p.size > 0 for p in parts], across)
        offset = across.total([part.about(across.spread(anchor)).first for part in parts])
        pivot = lax.stop_gradient(anchor + per_value(offset, size))
        parts = [part.about(across.spread(pivot)) for part in parts]
        first, second = (across.total([part[field] for part in parts]) for field in (2, 3))
        return PivotedSums(size, pivot, first, second)

    def result(self, totals: State) -> Moments:
        return PivotedSums(*totals).moments()


def _both(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a & b
