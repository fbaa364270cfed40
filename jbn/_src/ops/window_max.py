"""Picks the first largest value of each window, and routes gradients back to it.

A NaN is larger than anything, padding is never picked, and gradients add up in float32 or wider.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._src import checks, sharding
from jbn._src.autodiff import with_custom_vjp
from jbn._src.steps.geometry import Geometry, ceil_div

_MOST_UNROLLED_TAPS = 27
_MOST_POSITIONS = 2**20  # The program holds tables of them.


@functools.partial(jax.jit, static_argnums=0)
def pool(geometry: Geometry, x: Array, sign: Array | None, *companions: Array) -> tuple[Array, ...]:
    """`x` and each companion, at the position in each window where `sign * x` is first largest.

    Args:
        geometry: The windows.
        x: The values. Where a sign of 0 meets one that is not finite, the result is not finite.
        sign: -1, 0 or 1 for each channel, in any type. `None` means 1.
        *companions: Float arrays of the shape of `x`. Each has a gradient rule of its own, so a
            value or a gradient that goes unused costs nothing.
    """
    tensors = [_unsplit_in_space(geometry, tensor) for tensor in (x, *companions)]
    if sign is not None:
        sign = geometry.spread(lax.stop_gradient(sign).astype(x.dtype))
    is_small = (
        all(isinstance(size, int) for size in geometry.input_space)
        and math.prod(geometry.input_space) <= _MOST_POSITIONS
        and math.prod(geometry.window) <= _MOST_UNROLLED_TAPS
    )
    return (_unrolled if is_small else _axis_by_axis)(geometry, tensors, sign)


def _unsplit_in_space(geometry: Geometry, x: Array) -> Array:
    """Windows cross the parts of a spatial dimension, so Explicit mesh axes may not split one."""
    spec, space = sharding.spec_of(x), geometry.dimension_numbers.lhs_spec[2:]
    whole = tuple(None if axis in space else names for axis, names in enumerate(spec))
    return x if whole == spec else jax.reshard(x, jax.typeof(x).sharding.update(spec=whole))


def _axis_by_axis(
    geometry: Geometry, tensors: Sequence[Array], sign: Array | None
) -> tuple[Array, ...]:
    """Any size and window. The last axis goes first, so that ties break in row-major order."""
    wide = [tensor.astype(checks.working_type(tensor.dtype)) for tensor in tensors]
    space = geometry.dimension_numbers.lhs_spec[2:]
    sizes = zip(space, geometry.window, geometry.stride, geometry.padding, strict=True)
    for axis, window, stride, padding in reversed(list(sizes)):
        keys = wide[0] if sign is None else wide[0] * sign.astype(wide[0].dtype)
        positions = _first_largest(lax.stop_gradient(keys), axis, window, stride, padding)
        wide = [jnp.take_along_axis(w, positions, axis, mode="promise_in_bounds") for w in wide]
    return tuple(w.astype(tensor.dtype) for w, tensor in zip(wide, tensors, strict=True))


def _first_largest(
    keys: Array, axis: int, window: int, stride: int, padding: tuple[int, int]
) -> Array:
    """Where along `axis` each window has its first largest key."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        largest = lax.max(a[0], b[0])
        a_has_it, b_has_it = _is_largest(a[0], largest), _is_largest(b[0], largest)
        return largest, lax.select(a_has_it & (~b_has_it | (a[1] < b[1])), a[1], b[1])

    def along(given: Any, others: Any) -> list[Any]:
        return [given if other == axis else others for other in range(keys.ndim)]

    positions = jnp.zeros_like(keys, np.int32) + lax.broadcasted_iota(np.int32, keys.shape, axis)
    # Padding comes after every position, so it loses even to minus infinity.
    outside = np.array(-np.inf, keys.dtype), np.int32(np.iinfo(np.int32).max)
    sizes = along(window, 1), along(stride, 1), along(padding, (0, 0))
    return lax.reduce_window((keys, positions), outside, better, *sizes)[1]


def _is_largest(key: Array, largest: Array) -> Array:
    return (key == largest) | jnp.isnan(key)


def _unrolled(
    geometry: Geometry, tensors: Sequence[Array], sign: Array | None
) -> tuple[Array, ...]:
    """Small windows, tap by tap. The backward pass needs a byte an output, and scatters nothing."""
    grids, numbers = zip(*_taps(geometry), strict=True)
    values, *others = ([_at(geometry, t, g) for g in grids] for t in lax.stop_gradient(tensors))
    keys = values if sign is None else [sign * value for value in values]
    largest = functools.reduce(jnp.maximum, keys)

    def first_largest(options: Sequence[Any]) -> Array:
        found = options[-1]
        for key, option in zip(keys[-2::-1], options[-2::-1], strict=True):
            found = jnp.where(_is_largest(key, largest), option, found)
        return found

    chosen = first_largest([*numbers[:-1], jnp.zeros_like(largest, jnp.int8) + numbers[-1]])
    # Cheaper than `first_largest(values)`. Under a sign of 0, `largest` is 0 or NaN.
    y = largest if sign is None else jnp.where(sign == 0, values[0] + largest, sign * largest)
    pairs = zip(tensors, [y, *map(first_largest, others)], strict=True)
    return tuple(_picked(geometry, tensor, chosen, value) for tensor, value in pairs)


def _picked(geometry: Geometry, x: Array, chosen: Array, value: Array) -> Array:
    """Gives `value`, which is `x` at the `chosen` taps, its derivative."""

    def forward(
        x: Array, constants: tuple[Array, Array], saving: bool
    ) -> tuple[Array, None, Array]:
        chosen, value = constants
        # A higher derivative differentiates the saving pass, so that needs this rule too.
        return _picked(geometry, x, chosen, value) if saving else value, None, chosen

    def backward(chosen: Array, dy: Array) -> Array:
        return _routed(geometry, dy, chosen)

    return with_custom_vjp(forward, backward, x, (chosen, value))[0]


def _by_axis(geometry: Geometry, spatial: Any, others: Any) -> list[Any]:
    """An entry for every axis, from those of the spatial ones."""
    return [others, *spatial, others] if geometry.channels_last else [others, others, *spatial]


def _at(geometry: Geometry, array: Array, positions: Sequence[np.ndarray]) -> Array:
    """`array` on a grid of positions. XLA vectorizes this, unlike a slice of a padded array."""
    index = _by_axis(geometry, np.ix_(*positions), slice(None))
    return array.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _tap_numbers(geometry: Geometry, taps: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers a grid of taps, given for each dimension; negative where any tap is."""
    grid = np.meshgrid(*taps, indexing="ij")
    numbers = np.ravel_multi_index(grid, geometry.window, mode="clip")
    numbers = np.where(np.min(grid, axis=0) < 0, -1, numbers).astype(np.int8)
    return numbers[tuple(_by_axis(geometry, [...], None))]


def _taps(geometry: Geometry) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """For each tap, the grid of positions that it reads and its number in each window."""
    sizes = zip(geometry.output_space, geometry.stride, geometry.padding, strict=True)
    starts = [np.arange(size) * step - low for size, step, (low, _) in sizes]
    for tap in np.ndindex(*geometry.window):
        # A tap on the padding repeats its neighbour inside.
        sides = zip(starts, tap, geometry.input_space, strict=True)
        positions = [np.clip(start + at, 0, size - 1) for start, at, size in sides]
        yield positions, _tap_numbers(geometry, list(map(np.subtract, positions, starts)))


def _windows_over(geometry: Geometry, axis: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each time, one more window over every position of a dimension, and its tap there or -1."""
    size, step, count = geometry.window[axis], geometry.stride[axis], geometry.output_space[axis]
    last, first_tap = np.divmod(
        np.arange(geometry.input_space[axis]) + geometry.padding[axis][0], step
    )
    for back in range(ceil_div(size, step)):
        window, tap = last - back, first_tap + back * step
        exists = (window >= 0) & (window < count) & (tap < size)
        yield np.clip(window, 0, count - 1), np.where(exists, tap, -1)


def _routed(geometry: Geometry, dy: Array, chosen: Array) -> Array:
    """Each input position collects `dy` from the windows that chose it, so nothing is scattered."""
    total: Any = 0
    for choice in itertools.product(*(_windows_over(geometry, a) for a in range(dy.ndim - 2))):
        windows, taps = zip(*choice, strict=True)
        is_chosen = _at(geometry, chosen, windows) == _tap_numbers(geometry, taps)
        total += jnp.where(is_chosen, _at(geometry, dy, windows), 0).astype(
            checks.working_type(dy.dtype)
        )
    return total
