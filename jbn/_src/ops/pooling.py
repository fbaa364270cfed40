"""Max pooling that passes a pending batch norm through, and saves a byte an output for backward."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbn._src import checks, sharding
from jbn._src.autodiff import with_custom_vjp
from jbn._src.ops.convolution import arguments
from jbn._src.ops.convolution.arguments import Padding, Sizes
from jbn._src.ops.pending import Pending
from jbn._src.steps.geometry import Geometry, ceil_div
from jbn._src.steps.sweep import Values
from jbn.activations import ClippedRelu, Identity, LeakyRelu, Relu, Sigmoid, Softplus

_MOST_UNROLLED_TAPS = 27
_MOST_POSITIONS = 2**20  # The program holds tables of them.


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


def _largest_and_tap(geometry: Geometry, x: Array) -> tuple[Array, Array]:
    """Each window's largest value, and the number of the first tap that has it."""
    sizes = zip(geometry.output_space, geometry.stride, geometry.padding, strict=True)
    starts = [np.arange(size) * step - low for size, step, (low, _) in sizes]
    values, numbers = [], []
    for tap in np.ndindex(*geometry.window):
        # A tap on the padding repeats its neighbour inside.
        sides = zip(starts, tap, geometry.input_space, strict=True)
        positions = [np.clip(start + at, 0, size - 1) for start, at, size in sides]
        values.append(_at(geometry, x, positions))
        numbers.append(_tap_numbers(geometry, list(map(np.subtract, positions, starts))))
    largest = functools.reduce(jnp.maximum, values)
    chosen = jnp.zeros_like(largest, jnp.int8) + numbers[-1]
    for value, number in zip(values[-2::-1], numbers[-2::-1], strict=True):
        chosen = jnp.where(value == largest, number, chosen)
    return largest, chosen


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


def _pool(geometry: Geometry, x: Array) -> Array:
    is_tabled = all(isinstance(size, int) for size in geometry.input_space)
    is_tabled = is_tabled and math.prod(geometry.input_space) <= _MOST_POSITIONS
    is_whole = not sharding.splits_examples(x)
    if not (is_tabled and is_whole and math.prod(geometry.window) <= _MOST_UNROLLED_TAPS):
        window, stride = (_by_axis(geometry, s, 1) for s in (geometry.window, geometry.stride))
        padding = _by_axis(geometry, geometry.padding, (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, window, stride, padding)

    def forward(inputs: Values, saving: bool) -> tuple[Array, None, Any]:
        largest, chosen = _largest_and_tap(geometry, inputs["x"])
        return largest, None, chosen

    def backward(chosen: Array, dy: Array) -> Values:
        return {"x": _routed(geometry, dy, chosen)}

    return with_custom_vjp(forward, backward, {"x": x})[0]


@functools.partial(jax.jit, static_argnums=0)
def _pool_pending(geometry: Geometry, x: Pending) -> Pending:
    if not x.terms:
        return Pending.of(_pool(geometry, x.value()))
    # Where the gain is negative, the smallest value is the one that ends up largest.
    sign = geometry.spread(jnp.where(x.terms["gain"] < 0, -1, 1).astype(x.dtype))
    return dataclasses.replace(x, tensors={"x": sign * _pool(geometry, sign * x.tensors["x"])})


def _keeps_order(x: Pending, geometry: Geometry) -> bool:
    """Whether finishing `x` is monotonic within each channel."""
    f = x.activation
    rises = type(f) in (Identity, Relu, ClippedRelu, Sigmoid, Softplus)
    rises = rises or (type(f) is LeakyRelu and f.slope >= 0)
    return rises and len(x.tensors) == 1 and x.axis % x.ndim == geometry.channel_axis


def max_pool(
    x: ArrayLike | Pending,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    layout: str | None = None,
) -> Any:
    """Returns the largest value in each window: a `Pending` for a `Pending`, else an array.

    After ReLU and the like it pools the unnormalized values, so the full-size output of the batch
    norm is never stored. Of equal values, the first gets the gradient.

    Args:
        x: A float array of rank 3, 4 or 5, or a `Pending`.
        window: An int, or one for each spatial dimension.
        stride: Given like `window`, and by default equal to it.
        padding: As in `conv`, and less than the window. It is never the largest value.
        layout: As in `conv`.
    """
    pending = x if isinstance(x, Pending) else Pending.of(checks.float_array("x", x))
    geometry = arguments.of_pooling(pending.shape, window, stride, padding, layout)
    if not _keeps_order(pending, geometry):
        pending = Pending.of(pending.value())
    pooled = _pool_pending(geometry, pending)
    return pooled if isinstance(x, Pending) else pooled.value()
