"""A layer's programs: its inputs, its float64 reference, its check and its contenders."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jbn.bench.layers import plain
from jbn.bench.layers.contenders import TENSORS, contender, reference
from jbn.bench.layers.layer import Arrays, Layer
from jbn.bench.measure import Bind
from jbn.bench.report import Row, is_peer
from jbn.bench.timers import CALLS, Runner
from jbn.testing import chain_tolerance, tolerance_for

PEER_TOLERANCE = 5e-2
"""Loose enough for any rounding: it only shows that a peer computes the same thing."""
CANCELLED = 1 / 8
"""An output below this share of its terms has cancelled. A sigmoid's slope alone leaves a fifth."""
GPU_ROTATION_BYTES = 200e6
"""Inputs rotate through this much memory, so that no call finds its own in the L2 cache."""

# CUDA graphs change no kernel, but can hide kernels from a profiler.
TIMED: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}
# Autotuning float64 products takes longer than the whole benchmark.
UNTIMED = TIMED | {"xla_gpu_autotune_level": 0}


class LayerTrial:
    def __init__(self, layer: Layer, eager: bool, pool: Executor) -> None:
        self.layer, self.eager, self.pool = layer, eager, pool
        self.row, self.x64 = Row(layer.name, layer.bytes_moved, {}), layer.dtype == "float64"
        with jax.enable_x64(self.x64):
            inputs = jax.jit(lambda seed: draw(layer, jax.random.key(seed))).lower(0)
        self.inputs = specs(inputs)
        with jax.enable_x64(True):
            exact = jax.jit(partial(reference, layer)).lower(**self.inputs)
            compare = jax.jit(partial(relative_errors, layer))
            errors = compare.lower(self.inputs["x"], specs(exact), specs(exact))
        self.programs = [pool.submit(it.compile, UNTIMED) for it in (inputs, exact, errors)]

    def prepare(self, name: str) -> Bind:
        if name.startswith("torch"):
            from jbn.bench.layers import pytorch

            # Inductor picks its kernels by timing them, so it compiles later, on a quiet device.
            return partial(pytorch.bind, self.layer, name == "torch-compile")
        function = contender(self.layer, name)
        if self.eager:
            return partial(runner_of, function)
        compiled = self.pool.submit(jax.jit(function).lower(**self.inputs).compile, TIMED)
        return lambda input_sets: runner_of(compiled.result(), input_sets)

    def start(self) -> tuple[list[Arrays], Callable[[Any], Arrays]]:
        inputs, exact, compare = (program.result() for program in self.programs)
        rotated = 0 if jax.default_backend() == "cpu" else GPU_ROTATION_BYTES
        input_bytes = sum(spec.size * spec.dtype.itemsize for spec in self.inputs.values())
        set_count = min(CALLS, max(2, math.ceil(rotated / input_bytes)))
        input_sets = [inputs(seed) for seed in range(set_count)]
        expected = exact(**input_sets[0])
        jax.block_until_ready((input_sets, expected))

        def errors(outputs: Arrays) -> Arrays:
            actual = {name: y.astype(expected[name].dtype) for name, y in outputs.items()}
            return jax.device_get(compare(input_sets[0]["x"], actual, expected))

        return input_sets, errors

    def tolerance(self, name: str, output: str) -> float:
        if is_peer(name):
            return PEER_TOLERANCE
        if self.layer.conv and self.layer.norm:
            return chain_tolerance(self.layer.dtype, 1, gradients=self.layer.norm == "training")
        return tolerance_for(self.layer.dtype)


def runner_of(function: Callable[..., Arrays], input_sets: Sequence[Arrays]) -> Runner:
    return Runner([partial(function, **arrays) for arrays in input_sets])


def specs(lowered: jax.stages.Lowered) -> dict[str, jax.ShapeDtypeStruct]:
    return {k: jax.ShapeDtypeStruct(out.shape, out.dtype) for k, out in lowered.out_info.items()}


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


def relative_errors(layer: Layer, x: jax.Array, actual: Arrays, expected: Arrays) -> Arrays:
    """L2 errors, relative to each output or, if that has cancelled, to a share of its terms.

    Rounding follows the size of a sum's terms, however small the sum: with one value in a channel,
    `dx` is zero but its terms are `dy / sqrt(epsilon)`. Inputs are drawn so that other outputs'
    terms have the norm of `dy`, which `dkernel` meets once for each weight of a filter.
    """
    gains: dict[str, Any] = {"dkernel": layer.fan_in}
    if layer.norm == "training" and not layer.conv:
        var = x.astype(jnp.float32).var([axis - len(layer.shape) for axis in layer.batch_axes])
        gains["dx"] = jnp.mean(1 / (var + plain.EPSILON))

    def error(name: str) -> jax.Array:
        terms = (gains.get(name, 1) * float(layer.copies * math.prod(layer.output_shape))) ** 0.5
        size = jnp.maximum(jnp.linalg.vector_norm(expected[name]), CANCELLED * terms)
        return jnp.linalg.vector_norm(actual[name] - expected[name]) / size

    return {name: error(name) for name in expected}
