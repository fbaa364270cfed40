"""Drop-ins for `flax.nnx`'s `BatchNorm` and `Conv`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn import layers
from jbn.activations import ActivationLike
from jbn.convolution.general import conv_general_dilated
from jbn.normalization.statistics import Variance
from jbn.results import RunningStats

with layers.importing_flax():
    from flax import nnx
    from flax.linen.dtypes import canonicalize_dtype

__all__ = ["BatchNorm", "Conv"]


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
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        x = jnp.asarray(x)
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
        # The statistics take part in promotion but stay as they are: rounded, they shift `y`.
        x, _, _, scale, bias = self.promote_dtype((x, *running, scale, bias), dtype=self.dtype)
        y, running = layers.batch_norm(
            self,
            x,
            running,
            scale,
            bias,
            dtype=canonicalize_dtype(x, scale, bias, dtype=self.dtype),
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
        self, inputs: Array, out_sharding: Any = None, *, residual: Array | None = None
    ) -> Array:
        return layers.finish(super().__call__(inputs, out_sharding), self.activation, residual)
