"""A linen or NNX layer, Flax's or jbn's, as a plain function with given variables."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jbn.bench.layers.layer import Arrays, Layer


def module(layer: Layer, package: str, kind: str, variables: Arrays, **options: Any) -> Any:
    """The class named `kind` from `package`, with the layer's sizes."""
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


@functools.cache  # Or an eager call would mostly time the initializers.
def abstract_nnx_module(build: Callable[..., Any], *sizes: Any, **options: Any) -> Any:
    from flax import nnx

    return nnx.split(nnx.eval_shape(lambda: build(*sizes, **options, rngs=nnx.Rngs(0))))
