"""Max pooling that passes a pending batch norm through."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jbn._src import checks
from jbn._src.ops.convolution import arguments
from jbn._src.ops.convolution.arguments import Padding, Sizes
from jbn._src.ops.pending import Pending, Unfinished, array_of
from jbn._src.ops.window_max import pool
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.moments import Input
from jbn.activations import Identity, LeakyRelu, Relu, Sigmoid, Softplus


def _keeps_order(x: Unfinished, geometry: Geometry) -> bool:
    """Whether finishing `x` is monotonic in each channel, with no gradient where it makes ties."""
    f = x.activation
    # Not `ClippedRelu`: a value at the ceiling has a gradient, and ties with those above it.
    rises = type(f) in (Identity, Relu, Sigmoid, Softplus) or (type(f) is LeakyRelu and f.slope > 0)
    return rises and x.tensors.residual is None and x.axis == geometry.channel_axis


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
    content = pending.content
    if isinstance(content, Unfinished) and _keeps_order(content, geometry):
        # A negative gain makes the smallest value the largest, and a gain of 0 makes them all tie.
        gain = content.terms.gain
        sign = jnp.where(jnp.isnan(gain), 0, jnp.sign(gain))
        y, carrier = pool(geometry, content.tensors.x, sign, content.carrier)
        return Pending(dataclasses.replace(content, tensors=Input(y), carrier=carrier))
    (y,) = pool(geometry, array_of(content), None)
    return Pending(y) if isinstance(x, Pending) else y
