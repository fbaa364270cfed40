"""Convolution in float64: a sum over window positions, and autodiff for the other directions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jbn.reference.activations import ActivationLike, activate
from jbn.reference.pending import Pending, value_of
from jbn.reference.precision import as_float64

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


def conv(
    x: ArrayLike | Pending,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    activation: ActivationLike = None,
    residual: ArrayLike | Pending | None = None,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """activation(sum over taps t of x[stride * i + dilation * t - low] @ kernel[t] + ...)."""
    x, kernel = value_of(x), as_float64(kernel)
    if is_channels_first(layout):
        x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, (0, 1), (-1, -2))
    y = _sum_over_window(x, kernel, stride, padding, dilation, groups)
    if is_channels_first(layout):
        y = jnp.moveaxis(y, -1, 1)
    y = _with_bias(y, bias, layout)
    return activate(activation, y if residual is None else y + value_of(residual))


def conv_backward_data(
    dy: ArrayLike,
    kernel: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.vjp` of `conv` in `x`."""

    def output(x: jax.Array) -> jax.Array:
        return conv(
            x,
            kernel,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            layout=layout,
        )

    return jax.vjp(output, as_float64(jnp.zeros(input_shape)))[1](as_float64(dy))[0]


def conv_backward_weights(
    dy: ArrayLike,
    x: ArrayLike,
    kernel_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.vjp` of `conv` in `kernel`."""

    def output(kernel: jax.Array) -> jax.Array:
        return conv(
            x,
            kernel,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            layout=layout,
        )

    return jax.vjp(output, as_float64(jnp.zeros(kernel_shape)))[1](as_float64(dy))[0]


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: Any = None,
    output_padding: Sizes = 0,
    implementation: str | None = None,
) -> jax.Array:
    """`conv_backward_data` into the size that `output_padding` chooses, plus `bias`."""
    x, kernel = as_float64(x), as_float64(kernel)
    if is_channels_first(layout):
        (batch, _, *sizes), (_, per_group, *window) = x.shape, kernel.shape
    else:
        (batch, *sizes, _), (*window, per_group, _) = x.shape, kernel.shape
    space = np.multiply(sizes, stride)
    if not _is_same(padding):
        pads = padding_rows(padding, space, window, stride, dilation).sum(1)
        space = space - stride + _span(window, dilation) - pads + output_padding
    shape = [batch, *space.tolist()]
    shape.insert(1 if is_channels_first(layout) else x.ndim, per_group * groups)
    y = conv_backward_data(
        x,
        kernel,
        shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
    )
    return _with_bias(y, bias, layout)


def _sum_over_window(
    x: jax.Array, kernel: jax.Array, stride: Sizes, padding: Padding, dilation: Sizes, groups: int
) -> jax.Array:
    """The channels-last convolution."""
    *window, per_group, out_channels = kernel.shape
    pads = padding_rows(padding, x.shape[1:-1], window, stride, dilation)
    x = jnp.pad(x, [(0, 0), *pads.tolist(), (0, 0)])
    starts = x.shape[1:-1] - _span(window, dilation) + 1  # Where a window fits, before striding.
    every = (
        slice(None),
        *(slice(None, None, int(s)) for s in np.broadcast_to(stride, len(window))),
    )

    # A scan keeps the program, and the memory of a large case, to that of one tap.
    @jax.checkpoint
    def term(offset: jax.Array, weights: jax.Array) -> jax.Array:
        seen = x
        for axis, size in enumerate(starts):
            seen = jax.lax.dynamic_slice_in_dim(seen, offset[axis], int(size), axis + 1)
        seen = seen[every]
        grouped = seen.reshape(*seen.shape[:-1], groups, per_group)
        weights = weights.reshape(per_group, groups, out_channels // groups)
        return jnp.einsum("...gi,igo->...go", grouped, weights).reshape(
            *seen.shape[:-1], out_channels
        )

    offsets = jnp.asarray(np.multiply(list(np.ndindex(*window)), dilation))
    taps = kernel.reshape(-1, per_group, out_channels)
    zeros = jnp.zeros_like(term(offsets[0], taps[0]))
    return jax.lax.scan(lambda y, tap: (y + term(*tap), None), zeros, (offsets, taps))[0]


def _span(window: Sequence[int], dilation: Sizes) -> np.ndarray:
    return np.subtract(window, 1) * dilation + 1


def padding_rows(
    padding: Padding, sizes: Any, window: Sequence[int], stride: Sizes, dilation: Sizes
) -> np.ndarray:
    """A row of (low, high) for each spatial dimension."""
    if _is_same(padding):
        outputs = -(-np.asarray(sizes) // stride)
        total = np.maximum((outputs - 1) * stride + _span(window, dilation) - sizes, 0)
        low = total // 2 if padding == "SAME" else total - total // 2
        return np.stack([low, total - low], axis=1)
    entries: Any = 0 if isinstance(padding, str) else padding
    if np.isscalar(entries):
        entries = [entries] * len(window)
    return np.array([np.broadcast_to(entry, 2) for entry in entries])


def _is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.startswith("SAME")


def is_channels_first(layout: str | None) -> bool:
    return layout is not None and layout.startswith("NC")


def _with_bias(y: jax.Array, bias: ArrayLike | None, layout: str | None) -> jax.Array:
    if bias is None:
        return y
    axis = 1 if is_channels_first(layout) else y.ndim - 1
    return y + as_float64(bias).reshape([-1 if i == axis else 1 for i in range(y.ndim)])
