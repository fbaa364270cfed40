"""A fused layer in training. The per-channel arithmetic between two layers is plain JAX.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._src import checks, sharding
from jbn._src.autodiff import Tree, vary_at_once
from jbn._src.dispatch import Caller
from jbn._src.ops.batch_norm import rules as norms
from jbn._src.ops.batch_norm.arguments import Devices, Options, devices_of
from jbn._src.ops.batch_norm.collectives import merge_across
from jbn._src.ops.fused import layer as rule
from jbn._src.ops.pending import Unfinished
from jbn._src.planning import Layer
from jbn._src.results import Moments
from jbn._src.steps.batch_norm import Parameters, Statistics, Terms
from jbn._src.steps.convolution import gradient_type
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.moments import Input


def convolve(
    caller: Caller,
    geometry: Geometry,
    returns_input: bool,
    x: Array | Unfinished,
    kernel: Array,
    gain_of: Callable[[Moments, Tree], Array],
    vectors: Tree,
    devices: Devices | None = None,
) -> tuple[Array, Array, Moments, Array | None]:
    """The product, its carrier, its moments, and the finished input if `returns_input`.

    `gain_of(moments, vectors)` is the gain of the batch norm that follows, and the carrier is valid
    with that gain alone. It may run on each device, so it must close over no array.
    """
    if isinstance(x, Unfinished):
        tensors, carrier, terms, activation = x.tensors, x.carrier, x.terms, x.activation
    else:
        tensors, carrier, terms, activation = Input(x), x, None, None
    dtype = carrier.dtype

    def local(
        axis_name: Hashable, large: tuple[Input, Array], small: tuple[Terms | None, Array, Tree]
    ) -> Any:
        (tensors, carrier), (terms, kernel, vectors) = large, small

        def merged(batch: Moments) -> Moments:
            for group in filter(None, (devices_of(axis_name, None), devices)):
                batch = merge_across(batch, group)
            return batch

        own = geometry.with_batch(carrier.shape[0])
        dkernel_type = gradient_type(kernel.dtype, dtype)
        layer = Layer(caller, own, dtype, dkernel_type, activation, returns_input)
        inputs = rule.Inputs(carrier, vary_at_once(terms, like=tensors), kernel)
        y, carrier, batch, finished = rule.convolve(
            layer, inputs, tensors, lambda batch: gain_of(merged(batch), vectors)
        )
        return (y, carrier, finished), merged(batch)

    large, batch = sharding.over_batch(local, (tensors, carrier), (terms, kernel, vectors))
    y, carrier, finished = large
    return y, carrier, batch, finished


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(
    options: Options,
    geometry: Geometry,
    returns_input: bool,
    x: Array | Unfinished,
    kernel: Array,
    parameters: Parameters,
    residual: Array | Unfinished | None,
) -> tuple[Unfinished, Moments, Array | None]:
    """The output, its moments, and the finished input if `returns_input`."""
    dtype = (x.carrier if isinstance(x, Unfinished) else x).dtype
    parameters = norms.canonical(options, parameters, checks.working_type(dtype))

    def gain_of(batch: Moments, parameters: Parameters) -> Array:
        return Statistics.of(batch).terms(parameters, options.epsilon).gain

    y, carrier, batch, finished = convolve(
        options.caller, geometry, returns_input, x, kernel, gain_of, parameters, options.devices
    )
    terms = Statistics.of(batch).terms(parameters, options.epsilon)
    axis, implementation = geometry.channel_axis, options.caller.implementation
    output = Unfinished(Input(y), terms, carrier, options.activation, axis, implementation)
    return output if residual is None else output.plus(residual), batch, finished


@jax.jit
def shifted(batch: Moments, shift: Array) -> Moments:
    """The moments of the same values plus `shift`."""
    shift = jnp.where(batch.count > 0, shift.astype(batch.mean.dtype), 0)
    mean = batch.mean + shift
    added = mean - batch.mean  # Knuth's two-sum: what `mean` lacks is exact.
    lost = lax.stop_gradient((batch.mean - (mean - added)) + (shift - added))
    return batch._replace(mean=mean, mean_low=batch.mean_low + lost)
