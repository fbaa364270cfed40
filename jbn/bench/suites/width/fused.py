"""A convolution and its batch norm as one layer, beside the two in turn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

import jbn
import jbn.reference
from jbn.bench.case import Arrays, Case, Contender, Jitted, is_peer
from jbn.bench.conv_layers import ConvLayer
from jbn.bench.layers import Layer
from jbn.bench.modules import Api, bind_module
from jbn.bench.suites import convolution, inference, training
from jbn.testing import chain_tolerance


@dataclass(frozen=True)
class FusedLayer:
    """`norm` has the shape of `conv`'s output. Training has gradients, and inference has none."""

    conv: ConvLayer
    norm: Layer
    training: bool

    @property
    def name(self) -> str:
        return f"{self.conv.geometry_name} {self.norm.options_name}"


def jbn_forward(layer: FusedLayer, library: Any, **inputs: jax.Array) -> jax.Array:
    """`library` is jbn or its reference."""
    options = layer.conv.options | {"activation": layer.norm.activation}
    if layer.training:
        return library.conv_batch_norm_train(**inputs, **options)[0]
    return library.conv_batch_norm_infer(**inputs, **options)


def module_forward(
    layer: FusedLayer,
    api: Api,
    x: jax.Array,
    residual: jax.Array | None = None,
    mask: jax.Array | None = None,
    **variables: jax.Array,
) -> jax.Array:
    module = bind_module(
        api,
        "jbn",
        "ConvBatchNorm",
        layer.norm.initial_statistics() | variables,
        **layer.conv.module_options,
        use_running_average=not layer.training,
        activation=layer.norm.activation,
    )
    return module(x, mask=mask, residual=residual)


def peer_forward(
    layer: FusedLayer,
    api: Api | None,
    name: str,
    x: jax.Array,
    kernel: jax.Array,
    **rest: jax.Array,
) -> jax.Array:
    if api:
        z = convolution.module_forward(layer.conv, api, name, x, kernel=kernel)
    else:
        z = convolution.lax_forward(layer.conv, x, kernel)
    return training.module_forward(layer.norm, api or "linen", name, z, **rest)


def outputs(layer: FusedLayer, forward: Callable[..., jax.Array], **inputs: jax.Array) -> Arrays:
    if layer.training:
        return training.forward_and_backward(forward, **inputs)
    return {"y": forward(**inputs)}


def contender(layer: FusedLayer, api: Api | None, name: str) -> Contender:
    if is_peer(name):
        forward = partial(peer_forward, layer, api, name)
    else:
        forward = partial(module_forward, layer, api) if api else partial(jbn_forward, layer, jbn)
    return Jitted(partial(outputs, layer, forward))


def draw(layer: FusedLayer, key: jax.Array) -> Arrays:
    conv_key, norm_key, dy_key = jax.random.split(key, 3)
    operands = replace(layer.conv, gradients=()).draw(conv_key)
    if not layer.training:
        return inference.draw(layer.norm, norm_key) | operands
    inputs = layer.norm.draw(norm_key)
    z = convolution.lax_forward(layer.conv, **operands)
    return inputs | operands | {"dy": training.draw_dy(layer.norm, dy_key, **inputs | {"x": z})}


def case(layer: FusedLayer, api: Api | None = None) -> Case:
    conv = layer.conv if layer.training else replace(layer.conv, gradients=())
    return Case(
        name=layer.name,
        draw=partial(draw, layer),
        reference=partial(outputs, layer, partial(jbn_forward, layer, jbn.reference)),
        tolerance=chain_tolerance(conv.dtype, 1, gradients=layer.training),
        bytes_moved=conv.bytes_moved,
        contender=partial(contender, layer, api),
    )
