"""What the linen and NNX layers share. They hold the variables; this calls jbn's functions."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jbn import activations
from jbn._src import checks
from jbn._src.ops.batch_norm.api import batch_norm_infer, batch_norm_train
from jbn._src.ops.batch_norm.statistics import update_running
from jbn._src.ops.fused.api import conv_batch_norm_infer, conv_batch_norm_train
from jbn._src.ops.pending import Pending, finished
from jbn._src.results import Moments, RunningStats
from jbn.activations import ActivationLike


class FusedParameters(NamedTuple):
    """The parameters of a `ConvBatchNorm`."""

    kernel: Array
    conv_bias: Array | None
    scale: Array | None
    bias: Array | None


@contextlib.contextmanager
def importing_flax() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. jbn's layers need its flax extra: pip install '.[flax]' in the clone",
            name=error.name,
        ) from error


def promoting() -> contextlib.AbstractContextManager[None]:
    """Lets types mix under strict promotion, as they may in jbn's functions."""
    return jax.numpy_dtype_promotion("standard")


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
    residual: Array | Pending | None,
) -> tuple[Array, RunningStats]:
    """Returns a `BatchNorm`'s output, in `dtype`, and its next running statistics."""
    if x.dtype != dtype or not checks.is_float(x.dtype):
        x = x.astype(checks.working_type(x.dtype, dtype))
    options: dict[str, Any] = {
        "axis": feature_axes(layer, x),
        "epsilon": layer.epsilon,
        "activation": layer.activation,
        "residual": finished(residual),
    }
    if not training:
        return batch_norm_infer(x, *running, scale, bias, **options).astype(dtype), running
    y, batch = batch_norm_train(x, scale, bias, **_counted(layer, mask, axis_name), **options)
    return y.astype(dtype), _updated(layer, running, batch)


def kernel_shape(
    kernel_size: int | Sequence[int], in_features: int, features: int, groups: int
) -> tuple[int, ...]:
    if groups < 1 or in_features % groups or features % groups:
        raise ValueError(
            f"feature_group_count must divide the {in_features} input and {features} output "
            f"features, got {groups}"
        )
    window = kernel_size if isinstance(kernel_size, Sequence) else [kernel_size]
    return (*window, in_features // groups, features)


def conv_batch_norm(
    layer: Any,
    x: Array | Pending,
    running: RunningStats,
    parameters: FusedParameters,
    *,
    training: bool,
    axis_name: Hashable,
    mask: Array | None,
    residual: Array | Pending | None,
    return_input: bool,
) -> tuple[Any, RunningStats]:
    """Returns what a call of `ConvBatchNorm` returns, and its next running statistics."""
    kernel, conv_bias, scale, bias = parameters
    if x.ndim != kernel.ndim:
        raise ValueError(
            f"x must have one batch axis, {kernel.ndim - 2} spatial axes for kernel_size="
            f"{layer.kernel_size} and a feature axis, got shape {x.shape}"
        )
    dtype = layer.dtype or jnp.result_type(x.dtype, *(p for p in parameters if p is not None))
    if x.dtype != dtype:
        x = finished(x).astype(dtype)
    # The kernel stays uncast, so that its gradient is not rounded to `dtype`.
    options: dict[str, Any] = {
        "conv_bias": conv_bias,
        "stride": 1 if layer.strides is None else layer.strides,
        "padding": layer.padding,
        "dilation": 1 if layer.kernel_dilation is None else layer.kernel_dilation,
        "groups": layer.feature_group_count,
        "precision": layer.precision,
        "epsilon": layer.epsilon,
        "activation": layer.activation,
        "residual": residual,
    }
    if training:
        options |= _counted(layer, mask, axis_name)
        y, batch, *inputs = conv_batch_norm_train(
            x, kernel, scale, bias, defer=layer.defer, return_input=return_input, **options
        )
        return (y, *inputs) if return_input else y, _updated(layer, running, batch)
    if return_input:
        x = finished(x)
    y = conv_batch_norm_infer(x, kernel, *running, scale, bias, defer=layer.defer, **options)
    return (y, x) if return_input else y, running


def _counted(layer: Any, mask: Array | None, axis_name: Hashable) -> dict[str, Any]:
    """The options that say which values enter a batch's statistics."""
    return {
        "mask": None if mask is None else jnp.asarray(mask, bool),
        "axis_name": axis_name,
        "axis_index_groups": None if axis_name is None else layer.axis_index_groups,
    }


def _updated(layer: Any, running: RunningStats, batch: Moments) -> RunningStats:
    return update_running(
        running, batch, decay=layer.momentum, variance=layer.running_variance, epsilon=layer.epsilon
    )


def finish(y: Array, activation: ActivationLike, residual: Array | Pending | None) -> Array:
    """Returns `activation(y + residual)`, for a `y` that Flax's own code computed."""
    if residual is not None:
        residual = checks.array("residual", finished(residual))
        if residual.shape != y.shape:
            raise ValueError(f"residual must have the shape of y, {y.shape}, got {residual.shape}")
        with promoting():
            y = (y + residual).astype(y.dtype)
    if activation is None:
        return y
    known, other = activations.resolve(activation)
    return known(y).astype(y.dtype) if other is None else activations.apply_unfused(other, y)
