"""What the linen and NNX layers share. They hold the variables; this calls jbn's functions."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbn import activations, checks
from jbn.activations import ActivationLike
from jbn.normalization.api import batch_norm_infer, batch_norm_train
from jbn.normalization.statistics import update_running
from jbn.results import RunningStats


@contextlib.contextmanager
def importing_flax() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. jbn's layers need its flax extra: pip install '.[flax]' in the clone",
            name=error.name,
        ) from error


def feature_axes(layer: Any, x: Array) -> tuple[int, ...]:
    axes = layer.axis if isinstance(layer.axis, Iterable) else [layer.axis]
    return tuple(sorted({axis + x.ndim if axis < 0 else axis for axis in axes}))


def is_left_to_flax(layer: Any, x: Array) -> bool:
    """Tells whether jbn's functions refuse this input of a `BatchNorm`."""
    dtypes = (x.dtype, layer.param_dtype, layer.dtype or x.dtype)
    is_complex = any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes)
    refused = is_complex or len(feature_axes(layer, x)) in (0, x.ndim)
    if refused and layer.running_variance != "biased":
        raise ValueError(
            f"running_variance={layer.running_variance!r} needs real values, a feature axis and "
            f"an axis to reduce; got x of {x.dtype} {x.shape} and axis={layer.axis}"
        )
    return refused


def batch_norm(
    layer: Any,
    x: Array,
    running: RunningStats,
    scale: Array | None,
    bias: Array | None,
    *,
    dtype: DTypeLike,
    training: bool,
    axis_name: Hashable,
    mask: Array | None,
    residual: Array | None,
) -> tuple[Array, RunningStats]:
    """Returns a `BatchNorm`'s output, in `dtype`, and its next running statistics."""
    if x.dtype != dtype or not checks.is_float(x.dtype):
        x = x.astype(checks.working_type(x.dtype, dtype))
    options: dict[str, Any] = {
        "axis": feature_axes(layer, x),
        "epsilon": layer.epsilon,
        "activation": layer.activation,
        "residual": residual,
    }
    if not training:
        return batch_norm_infer(x, *running, scale, bias, **options).astype(dtype), running
    y, batch = batch_norm_train(
        x,
        scale,
        bias,
        mask=None if mask is None else jnp.asarray(mask, bool),
        axis_name=axis_name,
        axis_index_groups=None if axis_name is None else layer.axis_index_groups,
        **options,
    )
    running = update_running(
        running, batch, decay=layer.momentum, variance=layer.running_variance, epsilon=layer.epsilon
    )
    return y.astype(dtype), running


def finish(y: Array, activation: ActivationLike, residual: Array | None) -> Array:
    """Returns `activation(y + residual)`, for a `y` that Flax's own code computed."""
    if residual is not None:
        residual = checks.array("residual", residual)
        if residual.shape != y.shape:
            raise ValueError(f"residual must have the shape of y, {y.shape}, got {residual.shape}")
        y = (y + residual).astype(y.dtype)
    if activation is None:
        return y
    known, other = activations.resolve(activation)
    return (known if other is None else other)(y).astype(y.dtype)
