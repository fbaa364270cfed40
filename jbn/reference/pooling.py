"""Max-pooling in float64: every window written out, and its first largest value picked."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbn.reference.convolution import Padding, Sizes, is_channels_first, padding_rows
from jbn.reference.pending import Pending, value_of


def max_pool(
    x: ArrayLike | Pending,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    layout: str | None = None,
) -> jax.Array | Pending:
    """A NaN is larger than anything, and padding loses even to minus infinity."""
    values = value_of(x)
    if is_channels_first(layout):
        values = jnp.moveaxis(values, 1, -1)
    sides = np.broadcast_to(window, values.ndim - 2).tolist()
    steps = np.broadcast_to(sides if stride is None else stride, len(sides)).tolist()
    pads = padding_rows(padding, values.shape[1:-1], sides, steps, 1)

    def taps(array: jax.Array, outside: float) -> jax.Array:
        array = jnp.pad(array, [(0, 0), *pads.tolist(), (0, 0)], constant_values=outside)
        for axis, (side, step) in enumerate(zip(sides, steps, strict=True)):
            starts = np.arange(0, array.shape[2 * axis + 1] - side + 1, step)
            windows = np.arange(side)[:, None] + starts[None]
            array = jnp.moveaxis(jnp.take(array, windows, 2 * axis + 1), 2 * axis + 1, axis)
        return array.reshape(math.prod(sides), *array.shape[len(sides) :])

    candidates, inside = taps(values, -np.inf), taps(jnp.ones_like(values, bool), False)
    # Not `max`, which can drop a NaN on a CPU.
    largest = jnp.take_along_axis(candidates, candidates.argmax(0, keepdims=True), 0)
    is_largest = (candidates == largest) | jnp.isnan(candidates)
    y = jnp.take_along_axis(candidates, (inside & is_largest).argmax(0, keepdims=True), 0)[0]
    if is_channels_first(layout):
        y = jnp.moveaxis(y, -1, 1)
    return Pending(y) if isinstance(x, Pending) else y
