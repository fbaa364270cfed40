"""Batch norm and its activation in training, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jbn
import jbn.reference
from jbn.bench import plain
from jbn.bench.case import Arrays, Case, Contender, Jitted, Suite
from jbn.bench.layers import IMPLEMENTATIONS, Layer, chosen_layers
from jbn.testing import tolerance_for


def forward_and_backward(
    forward: Callable[..., jax.Array], dy: jax.Array, **inputs: jax.Array
) -> Arrays:
    """`y`, and the gradient of each input: `dx`, `dscale`, `dbias` and perhaps `dresidual`."""
    y, pull_back = jax.vjp(lambda inputs: forward(**inputs), inputs)
    # A network has other layers between the two passes, so XLA must not fuse them.
    y, dy = jax.lax.optimization_barrier((y, dy))
    (gradients,) = pull_back(dy)
    return {"y": y} | {f"d{name}": gradient for name, gradient in gradients.items()}


def jbn_forward(layer: Layer, train: Callable[..., Any], **inputs: jax.Array) -> jax.Array:
    return train(**inputs, axis=layer.feature_axes, activation=layer.activation)[0]


def flax_forward(
    layer: Layer,
    fast_variance: bool,
    x: jax.Array,
    residual: jax.Array | None = None,
    **params: jax.Array,
) -> jax.Array:
    norm = nn.BatchNorm(
        use_running_average=False,
        axis=layer.feature_axes,  # type: ignore[arg-type]
        dtype=layer.dtype,
        use_fast_variance=fast_variance,
    )
    # Their update is dropped: no contender keeps running statistics.
    running = {"mean": jnp.zeros(layer.feature_shape), "var": jnp.ones(layer.feature_shape)}
    z: Any = norm.apply({"params": params, "batch_stats": running}, x, mutable=["batch_stats"])[0]
    return plain.ACTIVATIONS[layer.activation](z if residual is None else z + residual)


def contender(layer: Layer, name: str) -> Contender:
    if name in ("torch", "torch-compile"):
        from jbn.bench.pytorch import TorchTraining

        return TorchTraining(layer, compiled=name == "torch-compile")
    if name in ("flax", "flax-stable"):
        forward = partial(flax_forward, layer, name == "flax")
    else:
        train = partial(jbn.batch_norm_train, implementation=IMPLEMENTATIONS[name])
        forward = partial(jbn_forward, layer, train)
    return Jitted(partial(forward_and_backward, forward))


def draw(layer: Layer, key: jax.Array) -> Arrays:
    inputs_key, dy_key = jax.random.split(key)
    inputs = layer.draw(inputs_key)
    x, axes = inputs["x"].astype(jnp.float32), layer.batch_axes
    z = plain.normalize(mean=x.mean(axes), var=x.var(axes), **inputs, batch_axes=axes)
    return inputs | {"dy": plain.silence_kinks(layer.draw_tensor(dy_key), z, layer.activation)}


def case(layer: Layer) -> Case:
    exact_forward = partial(jbn_forward, layer, jbn.reference.batch_norm_train)
    return Case(
        name=layer.name,
        draw=partial(draw, layer),
        reference=partial(forward_and_backward, exact_forward),
        tolerance=tolerance_for(layer.dtype),
        bytes_moved=(10 if layer.residual else 8) * layer.tensor_bytes,
        contender=partial(contender, layer),
    )


SUITE = Suite(
    title="Batch norm and activation in training, forward and backward",
    traffic="8 passes over x (3 forward, 5 backward), or 10 with a residual",
    peers=("flax", "torch", "torch-compile"),
    optional_peers=("flax-stable",),
    own=tuple(IMPLEMENTATIONS),
    cases=lambda options: [case(layer) for layer in chosen_layers(options)],
)
