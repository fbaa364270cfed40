"""Random inputs for a layer."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jbn.bench.layers import plain
from jbn.bench.layers.contenders import TENSORS
from jbn.bench.layers.layer import Arrays, Layer


def draw(layer: Layer, key: jax.Array) -> Arrays:
    if layer.route != "vmap":
        return draw_one(layer, key)
    if not layer.shares_parameters:
        return jax.vmap(partial(draw_one, layer))(jax.random.split(key, layer.copies))
    # The same examples in other orders, since `dy` is drawn to suit the parameters.
    return {
        k: jnp.stack([jnp.roll(v, n, 0) for n in range(layer.copies)]) if k in TENSORS else v
        for k, v in draw_one(layer, key).items()
    }


def draw_one(layer: Layer, key: jax.Array) -> Arrays:
    keys = iter(jax.random.split(key, 6))

    def normal(shape: tuple[int, ...], std: float = 1) -> jax.Array:
        # Rounded from float32, since a half-precision sampler has few distinct values.
        return (std * jax.random.normal(next(keys), shape)).astype(layer.dtype)

    inputs = {"x": normal(layer.shape)}
    if layer.conv:
        inputs["kernel"] = normal(layer.kernel_shape, layer.fan_in**-0.5)
    if layer.norm:
        scale, bias, mean, var = jax.random.uniform(next(keys), (4, *layer.feature_shape))
        inputs |= {"scale": scale + 0.5, "bias": bias - 0.5}
        if layer.norm == "inference":
            inputs |= {"mean": mean - 0.5, "var": var + 0.5}
    elif layer.residual:
        inputs["bias"] = normal(layer.feature_shape)
    if layer.residual:
        inputs["residual"] = normal(layer.output_shape)
    if layer.masked:
        sizes = [layer.output_shape[axis] for axis in layer.batch_axes]
        kept = jax.random.bernoulli(next(keys), 0.75, sizes)
        inputs["mask"] = jnp.expand_dims(kept, layer.feature_axes)
    if layer.differentiated:
        dy = normal(layer.output_shape)
        if layer.activation:
            linear = replace(layer, activation=None, dtype="float32", route="function")
            dy = silence_kinks(dy, plain.forward(linear, False, **inputs), layer.activation)
        inputs["dy"] = dy
    return inputs


def silence_kinks(dy: jax.Array, z: jax.Array, activation: str) -> jax.Array:
    """Zeroes `dy` where rounding could move `z` across a jump in the activation's derivative.

    Either side's gradient is right there, so no reference could check it. Times do not change.
    """
    slope = jax.grad(lambda z: plain.ACTIVATIONS[activation](z).sum())
    margin = 2**-5  # Four times bfloat16's spacing at 1.
    jump = jnp.abs(slope(z + margin) - slope(z - margin))
    return jnp.where(jump > 4 * margin, 0, dy)
