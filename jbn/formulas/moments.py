"""Mean and variance from sums about a pivot, which stay accurate far from zero."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn.formulas.sweep import Across, State, Values, along, kept
from jbn.formulas.view import View
from jbn.results import Moments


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


def per_value(total: Array, count: Array) -> Array:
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


class MomentSums:
    """The reduction whose state is the `PivotedSums` of `x`, where `mask` is set.

    Every mean here is taken about an anchor, one of the values themselves. A constant channel then
    sums only zeros, and gets its mean exactly.
    """

    fields = len(PivotedSums._fields)
    reads_channel = False

    def whole(self, view: View, tensors: Values, channel: Values) -> PivotedSums:
        x, mask, across = tensors["x"], tensors.get("mask"), along(view.reduced_axes)
        counted = jnp.ones_like(x, bool) if mask is None else jnp.broadcast_to(mask, x.shape)
        fixed = lax.stop_gradient(x)
        if mask is None and x.size and not any(jax.typeof(x).sharding.spec):
            anchor = fixed[tuple(slice(None) if a in view.axes else 0 for a in range(x.ndim))]
        else:  # The first value may be masked, missing or on another device.
            anchor = _largest([fixed], [counted], across)
        if mask is None:
            count = jnp.full_like(anchor, x.size // max(view.channels, 1))
        else:
            count = across.sum(counted.astype(x.dtype))
        pivot = anchor + per_value(across.sum(kept(fixed - across.spread(anchor), mask)), count)
        deviation = kept(x - across.spread(pivot), mask)
        return PivotedSums(count, pivot, across.sum(deviation), across.sum(deviation * deviation))

    def add(
        self, state: State, tiles: Sequence[tuple[Values, Array | None]], channel: Values
    ) -> PivotedSums:
        old = PivotedSums(*state)
        anchor = tiles[0][0]["x"]
        for tile, _ in tiles:
            if "mask" in tile:
                anchor = jnp.where(tile["mask"], tile["x"], anchor)
        pivot = jnp.where(old.size > 0, old.pivot, anchor)
        wheres = [_both(tile.get("mask"), counted) for tile, counted in tiles]
        deviations = [kept(t["x"] - pivot, w) for (t, _), w in zip(tiles, wheres, strict=True)]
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


def _both(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a & b
