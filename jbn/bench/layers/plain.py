"""A layer as one would write it without jbn: one step after another, in Flax or plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jbn.activations import NAMES
from jbn.bench.layers.layer import Conv, Layer
from jbn.bench.layers.modules import module

# "power" is what Power's default parameters come to.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    name: {"abs": jnp.abs, "power": jax.nn.relu}.get(name) or getattr(jax.nn, name)
    for name in NAMES
}
EPSILON = 1e-5


def forward(layer: Layer, fast_variance: bool, x: jax.Array, **inputs: jax.Array) -> jax.Array:
    residual, mask = inputs.pop("residual", None), inputs.pop("mask", None)
    in_modules = layer.route in ("linen", "nnx")
    spread = partial(jnp.expand_dims, axis=layer.batch_axes)
    if layer.conv:
        weights = {"kernel": inputs.pop("kernel")} | ({} if layer.norm else inputs)
        if in_modules:
            x = module(layer, "flax", "Conv", weights)(x)
        else:
            x = convolve(layer, layer.conv, x, weights["kernel"])
            x = x + spread(weights["bias"]) if "bias" in weights else x
    if layer.norm == "inference" and not (layer.conv or in_modules):
        x = x - spread(inputs["mean"])
        x = x * spread(inputs["scale"] * lax.rsqrt(inputs["var"] + EPSILON)) + spread(
            inputs["bias"]
        )
    elif layer.norm:
        norm = module(layer, "flax", "BatchNorm", inputs, use_fast_variance=fast_variance)
        x = norm(x, mask=mask)
    x = x if residual is None else x + residual
    return (ACTIVATIONS[layer.activation](x) if layer.activation else x).astype(layer.dtype)


def convolve(layer: Layer, conv: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if conv.transposed:  # lax pads the input that it has spread out.
        function: Any = partial(lax.conv_transpose, transpose_kernel=True)
        padding = conv.span - 1 - conv.padding
    else:
        function = partial(lax.conv_general_dilated, feature_group_count=conv.groups)
        padding = conv.padding
    kernel_layout = f"OI{layer.space}" if layer.channels_first else f"{layer.space}IO"
    return function(
        x,
        kernel,
        (conv.stride,) * layer.rank,
        [(padding, padding)] * layer.rank,
        rhs_dilation=(conv.dilation,) * layer.rank,
        dimension_numbers=(layer.layout, kernel_layout, layer.layout),
        precision=layer.precision,
    )
