"""Drop-ins for `flax.linen`'s `BatchNorm` and `Conv`, whose names set checkpoint paths."""

import inspect

import jax.numpy as jnp
from jax import Array

from jbn import layers
from jbn.activations import ActivationLike
from jbn.convolution.general import conv_general_dilated
from jbn.normalization.statistics import Variance
from jbn.results import RunningStats

with layers.importing_flax():
    from flax import linen as nn
    from flax.linen.dtypes import canonicalize_dtype

__all__ = ["BatchNorm", "Conv"]

# Without linen's wrapper, so that `capture_intermediates` and interceptors see one call.
_flax_batch_norm = inspect.unwrap(nn.BatchNorm.__call__)
_flax_conv = inspect.unwrap(nn.Conv.__call__)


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
    def __call__(
        self,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        x = jnp.asarray(x)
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
    def __call__(self, inputs: Array, *, residual: Array | None = None) -> Array:
        return layers.finish(_flax_conv(self, inputs), self.activation, residual)
