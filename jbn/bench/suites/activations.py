"""Each activation on its own, value and gradient, beside its counterpart in `jax.nn`."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

import jbn.reference
from jbn.activations import NAMES
from jbn.bench import plain
from jbn.bench.case import Arrays, Case, Jitted, Suite
from jbn.bench.layers import Layer, chosen_layers
from jbn.testing import tolerance_for


def value(activation: Callable[[jax.Array], jax.Array], x: jax.Array) -> Arrays:
    return {"y": activation(x)}


def gradient(activation: Callable[[jax.Array], jax.Array], x: jax.Array, dy: jax.Array) -> Arrays:
    return {"dx": jax.vjp(activation, x)[1](dy)[0]}


def draw(layer: Layer, backward: bool, key: jax.Array) -> Arrays:
    x_key, dy_key = jax.random.split(key)
    x = layer.draw_tensor(x_key)
    if not backward:
        return {"x": x}
    dy = plain.silence_kinks(layer.draw_tensor(dy_key), x.astype(jnp.float32), layer.activation)
    return {"x": x, "dy": dy}


def case(layer: Layer, backward: bool) -> Case:
    activations = {"jbn": NAMES[layer.activation], "jax": plain.ACTIVATIONS[layer.activation]}
    compute: Callable[..., Arrays] = gradient if backward else value
    sizes = "x".join(map(str, layer.shape))
    return Case(
        name=f"{sizes} {layer.dtype} {layer.activation} {compute.__name__}",
        draw=partial(draw, layer, backward),
        reference=partial(compute, partial(jbn.reference.activate, layer.activation)),
        tolerance=tolerance_for(layer.dtype),
        bytes_moved=(3 if backward else 2) * layer.tensor_bytes,
        contender=lambda name: Jitted(partial(compute, activations[name])),
    )


def cases(options: Namespace) -> list[Case]:
    if options.axis or options.residual:
        raise ValueError("--axis and --residual do not apply to activations on their own")
    (tensor,) = chosen_layers(options, standard=(Layer((128, 56, 56, 64)),))
    names = [options.activation] if options.activation else plain.ACTIVATIONS
    layers = [Layer(tensor.shape, dtype=tensor.dtype, activation=name) for name in names]
    return [case(layer, backward) for layer in layers for backward in (False, True)]


SUITE = Suite(
    title="Activations",
    traffic="2 passes over x for a value, 3 for a gradient",
    peers=("jax",),
    optional_peers=(),
    own=("jbn",),
    cases=cases,
)
