"""Drop-ins for `flax.linen`'s `BatchNorm` and `Conv`, and the two fused in one layer.

The drop-ins keep Flax's class names, which set checkpoint paths.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jbn._src import checks, layers
from jbn._src.dispatch import default_implementation
from jbn._src.ops.batch_norm.statistics import Variance
from jbn._src.ops.convolution.arguments import Padding, Sizes
from jbn._src.ops.convolution.general import conv_general_dilated
from jbn._src.ops.pending import Pending, finished
from jbn._src.results import RunningStats
from jbn.activations import ActivationLike

with layers.importing_flax():
    from flax import linen as nn
    from flax.linen.dtypes import canonicalize_dtype

__all__ = ["BatchNorm", "Conv", "ConvBatchNorm"]

# Without linen's wrapper, so that `capture_intermediates` and interceptors see one call.
_flax_batch_norm = inspect.unwrap(nn.BatchNorm.__call__)
_flax_conv = inspect.unwrap(nn.Conv.__call__)


def _with_xla_in_init(call: Callable[..., Any]) -> Any:
    """`init` runs each layer once, which does not repay compiling a kernel."""

    @functools.wraps(call)
    def wrapped(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with default_implementation("xla") if self.is_initializing() else contextlib.nullcontext():
            return call(self, *args, **kwargs)

    return wrapped


class BatchNorm(nn.BatchNorm):
    """Flax's `BatchNorm`, computing `activation(batch_norm(x) + residual)`.

    Attributes:
        activation: An instance or a name from `jbn.activations`, or an elementwise function.
        running_variance: What is averaged: `variance` of `jbn.update_running`.
        frozen: Always normalize with the running statistics, and never update them.
    """

    activation: ActivationLike = None
    running_variance: Variance = "biased"
    frozen: bool = False

    @nn.compact
    @_with_xla_in_init
    def __call__(
        self,
        x: Array | Pending,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        residual: Array | Pending | None = None,
    ) -> Array:
        x = jnp.asarray(finished(x))
        if self.frozen:
            # Flax takes the mode from the constructor or the call, never from both.
            use_running_average = True if self.use_running_average is None else None
        if layers.is_left_to_flax(self, x):
            if self.frozen and not (use_running_average or self.use_running_average):
                raise ValueError(
                    f"a frozen layer with x of {x.dtype} {x.shape} runs Flax's own code, "
                    "so it cannot be built with use_running_average=False"
                )
            y = _flax_batch_norm(self, x, use_running_average, mask=mask)
            return layers.finish(y, self.activation, residual)
        training = not self.frozen and not nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )

        shape = [x.shape[axis] for axis in layers.feature_axes(self, x)]
        stored = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, stored)
        var = self.variable("batch_stats", "var", jnp.ones, shape, stored)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)

        y, running = layers.batch_norm(
            self,
            x,
            RunningStats(mean.value, var.value),
            scale,
            bias,
            dtype=canonicalize_dtype(x, scale, bias, dtype=self.dtype),
            training=training,
            axis_name=None if self.is_initializing() else self.axis_name,
            mask=mask,
            residual=residual,
        )
        if training and not self.is_initializing():
            with layers.promoting():
                dtype = jnp.result_type(mean.value, stored, self.dtype or x)
            mean.value, var.value = (value.astype(dtype) for value in running)
        return y


class Conv(nn.Conv):
    """Flax's `Conv` on jbn's convolution, computing `activation(conv(inputs) + residual)`.

    Attributes:
        activation: An instance or a name from `jbn.activations`, or an elementwise function.
    """

    activation: ActivationLike = None

    def __post_init__(self) -> None:
        if self.conv_general_dilated is None:
            self.conv_general_dilated = conv_general_dilated
        super().__post_init__()

    @nn.compact
    @_with_xla_in_init
    def __call__(
        self, inputs: Array | Pending, *, residual: Array | Pending | None = None
    ) -> Array:
        return layers.finish(_flax_conv(self, finished(inputs)), self.activation, residual)


class ConvBatchNorm(nn.Module):
    """Computes `activation(batch_norm(conv(x)) + residual)` as one fused layer.

    Its `params` are `kernel`, `scale`, `bias` and perhaps `conv_bias`; its `batch_stats` are
    `mean` and `var`.

    Attributes:
        use_conv_bias: Give the convolution a bias of its own. `use_bias` is the norm's.
        defer: Return a `jbn.Pending`, which the next layer finishes as it reads it.

    The other attributes are those of `Conv` and `BatchNorm`.
    """

    features: int
    kernel_size: int | Sequence[int]
    strides: Sizes | None = 1
    padding: Padding = "SAME"
    kernel_dilation: Sizes | None = 1
    feature_group_count: int = 1
    use_conv_bias: bool = False
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = nn.linear.default_kernel_init
    conv_bias_init: Initializer = nn.initializers.zeros
    use_running_average: bool | None = None
    momentum: float = 0.99
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros
    scale_init: Initializer = nn.initializers.ones
    axis_name: Hashable = None
    axis_index_groups: Any = None
    activation: ActivationLike = None
    running_variance: Variance = "biased"
    frozen: bool = False
    defer: bool = False

    @nn.compact
    @_with_xla_in_init
    def __call__(
        self,
        x: Array | Pending,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        residual: Array | Pending | None = None,
        return_input: bool = False,
    ) -> Any:
        """Returns `y`, or with `return_input` the pair of `y` and `x` as an array, for a skip path.

        `mask` broadcasts to `y`, and selects what enters the statistics.
        """
        x = x if isinstance(x, Pending) else checks.array("x", x)
        training = not self.frozen and not nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )

        def vector(name: str, init: Initializer, used: bool) -> Array | None:
            return self.param(name, init, (self.features,), self.param_dtype) if used else None

        groups = self.feature_group_count
        shape = layers.kernel_shape(self.kernel_size, x.shape[-1], self.features, groups)
        parameters = layers.FusedParameters(
            self.param("kernel", self.kernel_init, shape, self.param_dtype),
            vector("conv_bias", self.conv_bias_init, self.use_conv_bias),
            vector("scale", self.scale_init, self.use_scale),
            vector("bias", self.bias_init, self.use_bias),
        )
        mean = self.variable("batch_stats", "mean", jnp.zeros, (self.features,), jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, (self.features,), jnp.float32)
        result, running = layers.conv_batch_norm(
            self,
            x,
            RunningStats(mean.value, var.value),
            parameters,
            training=training,
            axis_name=None if self.is_initializing() else self.axis_name,
            mask=mask,
            residual=residual,
            return_input=return_input,
        )
        if training and not self.is_initializing():
            mean.value, var.value = running
        return result
