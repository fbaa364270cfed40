"""`jbn.models`' architectures on a separate `Conv` and `BatchNorm`, with the same variables."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

import jbn.linen
from jbn.bench.layers.plain import ACTIVATIONS
from jbn.models import Network


class ConvThenBatchNorm(jbn.linen.ConvBatchNorm):
    """Takes the models' arguments of `ConvBatchNorm`, and never defers.

    "flax" and "jbn-fuse" are built from Flax's layers, and "jbn-import" from jbn's. "jbn-layers"
    also passes the activation and the residual to `BatchNorm`.
    """

    contender: str = "flax"

    @nn.compact
    def __call__(
        self, x: Array, *, residual: Array | None = None, return_input: bool = False
    ) -> Any:
        library: Any = nn if self.contender in ("flax", "jbn-fuse") else jbn.linen
        norm_finishes = self.contender == "jbn-layers"
        conv = library.Conv(
            self.features,
            self.kernel_size,
            self.strides,
            self.padding,
            feature_group_count=self.feature_group_count,
            use_bias=False,
            dtype=self.dtype,
        )
        norm = library.BatchNorm(
            self.use_running_average,
            momentum=self.momentum,
            dtype=self.dtype,
            axis_name=self.axis_name,
            **{"activation": self.activation} if norm_finishes else {},
        )
        nn.share_scope(self, conv)
        nn.share_scope(self, norm)
        if norm_finishes:
            y = norm(conv(x), residual=residual)
        else:
            y = norm(conv(x))
            activation = ACTIVATIONS[str(self.activation or "identity")]
            y = activation(y if residual is None else y + residual)
        return (y, x) if return_input else y


def flax_max_pool(x: Array, window: int, *, stride: int, padding: int) -> Array:
    return nn.max_pool(x, (window,) * 2, (stride,) * 2, [(padding, padding)] * 2)


def variant(model: Network, name: str) -> Network:
    """`model` as it is for "jbn", or else built from separate layers."""
    if name == "jbn":
        return model
    return model.clone(layer=partial(ConvThenBatchNorm, contender=name), pool=flax_max_pool)
