"""Max pooling that passes a pending batch norm through."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jbn._src import checks
from jbn._src.ops.convolution import arguments
from jbn._src.ops.convolution.arguments import Padding, Sizes
from jbn._src.ops.pending import Pending
from jbn._src.ops.window_max import pool
from jbn._src.steps.geometry import Geometry
from jbn.activations import Identity, LeakyRelu, Relu, Sigmoid, Softplus


def _keeps_order(x: Pending, geometry: Geometry) -> bool:
    """Whether finishing `x` is monotonic in each channel, with no gradient where it makes ties."""
    f = x.activation
    # Not `ClippedRelu`: a value at the ceiling has a gradient, and ties with those above it.
    rises = type(f) in (Identity, Relu, Sigmoid, Softplus) or (type(f) is LeakyRelu and f.slope > 0)
    is_per_channel = bool(x.terms) and x.terms["gain"].ndim == 1 and len(x.tensors) == 1
    return rises and is_per_channel and x.axis % x.ndim == geometry.channel_axis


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
    norm is never stored. A NaN is the largest value. Of equal ones, the first gets the gradient.

    Args:
        x: A float array of rank 3, 4 or 5, or a `Pending`.
        window: An int, or one for each spatial dimension.
        stride: Given like `window`, and by default equal to it.
        padding: As in `conv`, and less than the window. It is never the largest value.
        layout: As in `conv`.
    """
    pending = x if isinstance(x, Pending) else Pending.of(checks.float_array("x", x))
    geometry = arguments.of_pooling(pending.shape, window, stride, padding, layout)
    if _keeps_order(pending, geometry):
        # A negative gain makes the smallest value the largest, and a gain of 0 makes them all tie.
        gain = pending.terms["gain"]
        sign = jnp.where(jnp.isnan(gain), 0, jnp.sign(gain))
        (y,) = pool(geometry, pending.tensors["x"], sign)
        return dataclasses.replace(pending, tensors={"x": y})
    (y,) = pool(geometry, pending.value(), None)
    return Pending.of(y) if isinstance(x, Pending) else y
