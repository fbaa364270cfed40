"""A layer as one would write it without jbn: one step after another, in Flax or plain JAX."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jbn.activations import NAMES
from jbn.bench.layers.layer import Arrays, Conv, Layer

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


def module(layer: Layer, package: str, kind: str, variables: Arrays, **options: Any) -> Any:
    """Flax's or jbn's class named `kind`, with the layer's sizes and bound to `variables`."""
    axes, features = layer.feature_axes, layer.feature_shape
    if kind != "BatchNorm" and (conv := layer.conv):
        sizes = [layer.in_channels, conv.out_channels, (conv.window,) * layer.rank, conv.stride]
        options |= {"padding": conv.padding, "kernel_dilation": conv.dilation}
        options |= {"feature_group_count": conv.groups, "precision": layer.precision}
    else:
        sizes, options["axis"] = [features[0]], axes if len(axes) > 1 else axes[0]
    params, running = dict(variables), {}
    if kind == "Conv":
        options["use_bias"] = "bias" in params
    else:
        options["use_running_average"] = layer.norm == "inference"
        # In training their update is dropped: no contender keeps them.
        initial = {"mean": jnp.zeros, "var": jnp.ones}
        running = {k: params.pop(k) if k in params else f(features) for k, f in initial.items()}
    if layer.route != "nnx":  # linen infers the first size.
        build = getattr(importlib.import_module(f"{package}.linen"), kind)
        unbound = build(*sizes[1:], dtype=layer.dtype, **options)
        return unbound.bind({"params": params, "batch_stats": running}, mutable="batch_stats")

    from flax import nnx  # Late, since it does not load on every JAX.

    build = getattr(importlib.import_module(f"{package}.nnx"), kind)
    bound = nnx.merge(*abstract_nnx_module(build, *sizes, dtype=layer.dtype, **options), copy=True)
    nnx.update(bound, params | running)
    return bound


@cache  # Or an eager call would mostly time the initializers.
def abstract_nnx_module(build: Callable[..., Any], *sizes: Any, **options: Any) -> Any:
    from flax import nnx

    return nnx.split(nnx.eval_shape(lambda: build(*sizes, **options, rngs=nnx.Rngs(0))))
