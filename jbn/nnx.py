"""Drop-ins for `flax.nnx`'s `BatchNorm` and `Conv`, and the two fused in one layer."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jbn._src import checks, layers
from jbn._src.ops.batch_norm.statistics import Variance
from jbn._src.ops.convolution.arguments import Padding, Sizes
from jbn._src.ops.convolution.general import conv_general_dilated
from jbn._src.ops.pending import Pending, finished
from jbn._src.results import RunningStats
from jbn.activations import ActivationLike

with layers.importing_flax():
    from flax import nnx
    from flax.linen.dtypes import canonicalize_dtype

__all__ = ["BatchNorm", "Conv", "ConvBatchNorm"]


class BatchNorm(nnx.BatchNorm):
    """Flax's `BatchNorm`, computing `activation(batch_norm(x) + residual)`.

    Args:
        activation: An instance or a name from `jbn.activations`, or an elementwise function.
        running_variance: What is averaged: `variance` of `jbn.update_running`.
        frozen: Always normalize with the running statistics, even after `train()`.

    The other arguments are Flax's.
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: ActivationLike = None,
        running_variance: Variance = "biased",
        frozen: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, **kwargs)
        self.activation = activation
        self.running_variance = running_variance
        self.frozen = frozen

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
            use_running_average = True
        elif use_running_average is None:
            use_running_average = self.use_running_average
        # With no mode at all, Flax raises its own error.
        if use_running_average is None or layers.is_left_to_flax(self, x):
            y = super().__call__(x, use_running_average, mask=mask)
            return layers.finish(y, self.activation, residual)

        running = RunningStats(self.mean[...], self.var[...])
        scale, bias = (None if param is None else param[...] for param in (self.scale, self.bias))
        # Per-channel values take part in promotion but are not rounded, which would shift `y`.
        with layers.promoting():
            x, _, _, *promoted = self.promote_dtype((x, *running, scale, bias), dtype=self.dtype)
            if self.promote_dtype is not nnx.nn.dtypes.promote_dtype:
                scale, bias = promoted
            dtype = canonicalize_dtype(x, scale, bias, dtype=self.dtype)
        y, running = layers.batch_norm(
            self,
            x,
            running,
            scale,
            bias,
            dtype=dtype,
            training=not use_running_average,
            axis_name=self.axis_name,
            mask=mask,
            residual=residual,
        )
        if not use_running_average:
            self.mean[...], self.var[...] = lax.stop_gradient(running)
        return y


class Conv(nnx.Conv):
    """Flax's `Conv` on jbn's convolution, computing `activation(conv(inputs) + residual)`.

    Args:
        activation: An instance or a name from `jbn.activations`, or an elementwise function.

    The other arguments are Flax's.
    """

    def __init__(self, *args: Any, activation: ActivationLike = None, **kwargs: Any) -> None:
        kwargs.setdefault("conv_general_dilated", conv_general_dilated)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def __call__(
        self,
        inputs: Array | Pending,
        out_sharding: Any = None,
        *,
        residual: Array | Pending | None = None,
    ) -> Array:
        y = super().__call__(finished(inputs), out_sharding)
        return layers.finish(y, self.activation, residual)


class ConvBatchNorm(nnx.Module):
    """Computes `activation(batch_norm(conv(x)) + residual)` as one fused layer.

    It draws the random keys that a `Conv` followed by a `BatchNorm` would.

    Args:
        use_conv_bias: Give the convolution a bias of its own. `use_bias` is the norm's.
        defer: Return a `jbn.Pending`, which the next layer finishes as it reads it.

    The other arguments are those of `Conv` and `BatchNorm`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: Sizes | None = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Sizes | None = 1,
        feature_group_count: int = 1,
        use_conv_bias: bool = False,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = nnx.nn.linear.default_kernel_init,
        conv_bias_init: Initializer = nnx.initializers.zeros,
        use_running_average: bool | None = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: Hashable = None,
        axis_index_groups: Any = None,
        activation: ActivationLike = None,
        running_variance: Variance = "biased",
        frozen: bool = False,
        defer: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        def vector(init: Initializer, used: bool) -> Any:
            if not used:
                return nnx.data(None)
            return nnx.Param(init(rngs.params(), (out_features,), param_dtype))

        shape = layers.kernel_shape(kernel_size, in_features, out_features, feature_group_count)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.conv_bias = vector(conv_bias_init, use_conv_bias)
        self.scale = vector(scale_init, use_scale)
        self.bias = vector(bias_init, use_bias)
        self.mean = nnx.BatchStat(jnp.zeros(out_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(out_features, jnp.float32))
        self.in_features = in_features
        self.out_features = out_features
        self.kernel_size = shape[:-2]
        self.strides = strides
        self.padding = padding
        self.kernel_dilation = kernel_dilation
        self.feature_group_count = feature_group_count
        self.precision = precision
        self.use_running_average = use_running_average
        self.momentum = momentum
        self.epsilon = epsilon
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.axis_name = axis_name
        self.axis_index_groups = axis_index_groups
        self.activation = activation
        self.running_variance = running_variance
        self.frozen = frozen
        self.defer = defer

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
        training = not self.frozen and not nnx.module.first_from(
            use_running_average,
            self.use_running_average,
            error_msg="ConvBatchNorm needs use_running_average, in its constructor or its call",
        )
        variables = (self.kernel, self.conv_bias, self.scale, self.bias)
        result, running = layers.conv_batch_norm(
            self,
            x if isinstance(x, Pending) else checks.array("x", x),
            RunningStats(self.mean[...], self.var[...]),
            layers.FusedParameters._make(None if v is None else v[...] for v in variables),
            training=training,
            axis_name=self.axis_name,
            mask=mask,
            residual=residual,
            return_input=return_input,
        )
        if training:
            self.mean[...], self.var[...] = lax.stop_gradient(running)
        return result

    set_view = nnx.BatchNorm.set_view
