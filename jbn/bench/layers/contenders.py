"""A layer as each JAX contender computes it, and as the reference does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import jbn
from jbn.activations import NAMES
from jbn.bench.layers import plain
from jbn.bench.layers.layer import Arrays, Layer
from jbn.bench.report import is_peer

IMPLEMENTATIONS = {"jbn": None, "jbn-xla": "xla", "jbn-mosaic": "mosaic"}
TENSORS = ("x", "dy", "residual", "mask")
"""The inputs that have a batch axis."""


def contender(layer: Layer, name: str) -> Callable[..., Arrays]:
    forward: Callable[..., jax.Array]
    if is_peer(name):
        forward = partial(plain.forward, layer, not name.endswith("-stable"))
    elif layer.route in ("linen", "nnx"):
        forward = partial(module_forward, layer)
    else:
        forward = partial(function_forward, layer, jbn, implementation=IMPLEMENTATIONS[name])
    return partial(mapped, layer, forward)


def reference(layer: Layer, **inputs: jax.Array) -> Arrays:
    """The right outputs, computed in float64 and kept in float32 where that is enough."""
    wide = {name: x if x.dtype == bool else x.astype("float64") for name, x in inputs.items()}
    exact = mapped(layer, partial(function_forward, layer, jbn.reference), **wide)
    return exact if layer.dtype == "float64" else {k: y.astype("float32") for k, y in exact.items()}


def mapped(layer: Layer, forward: Callable[..., jax.Array], **inputs: jax.Array) -> Arrays:
    """Under `vmap`: an ensemble with parameters for each copy, or one layer on several batches."""
    if layer.route != "vmap":
        return outputs(layer, forward, **inputs)
    shared = {k: v for k, v in inputs.items() if layer.shares_parameters and k not in TENSORS}
    own = {k: v for k, v in inputs.items() if k not in shared}
    return jax.vmap(partial(outputs, layer, forward, **shared))(**own)


def outputs(layer: Layer, forward: Callable[..., jax.Array], **inputs: jax.Array) -> Arrays:
    """`y` and the gradients that the layer asks for, such as `dx`."""
    free = {name: inputs.pop(name) for name in layer.differentiated}
    if not free:
        return {"y": forward(**inputs)}
    dy = inputs.pop("dy")
    y, pull_back = jax.vjp(lambda free: forward(**inputs, **free), free)
    found = {}
    if layer.with_output:
        # A network has other layers between the two passes, so XLA must not fuse them.
        found["y"], dy = jax.lax.optimization_barrier((y, dy))
    return found | {f"d{name}": gradient for name, gradient in pull_back(dy)[0].items()}


def function_forward(layer: Layer, library: Any, x: jax.Array, **inputs: Any) -> jax.Array:
    """`library` is jbn or its reference."""
    if conv := layer.conv:
        inputs |= {k: getattr(conv, k) for k in ("stride", "padding", "dilation", "groups")}
        inputs |= {"layout": layer.layout, "precision": layer.precision}
        if conv.transposed:
            return library.conv_transpose(x, **inputs)
        train, infer = library.conv_batch_norm_train, library.conv_batch_norm_infer
    elif layer.norm:
        inputs["axis"] = layer.feature_axes
        train, infer = library.batch_norm_train, library.batch_norm_infer
    else:
        name = str(layer.activation)
        return NAMES[name](x) if library is jbn else library.activate(name, x)
    if layer.norm == "training":
        return train(x, **inputs, activation=layer.activation)[0]
    return (infer if layer.norm else library.conv)(x, **inputs, activation=layer.activation)


def module_forward(layer: Layer, x: jax.Array, **variables: jax.Array) -> jax.Array:
    """jbn's `Conv`, `BatchNorm` or `ConvBatchNorm`."""
    kind = "Conv" * bool(layer.conv) + "BatchNorm" * bool(layer.norm)
    tensors = {name: variables.pop(name) for name in TENSORS if name in variables}
    return plain.module(layer, "jbn", kind, variables, activation=layer.activation)(x, **tensors)
