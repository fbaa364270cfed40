"""A fused layer's gradient rule: finish the last batch norm, convolve, take the next one's moments.

The backward pass is the mirror image. Whatever the planned convolutions leave out gets a step of
its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jbn._src import planning
from jbn._src.autodiff import batched_with, with_custom_vjp
from jbn._src.ops.pending import carrier_of
from jbn._src.planning import Layer
from jbn._src.results import Moments
from jbn._src.steps import fused, reduce_map
from jbn._src.steps.batch_norm import Backward, GradientSums, InputGradient, Line, Terms, TermSums
from jbn._src.steps.convolution import Convolution, Operands
from jbn._src.steps.moments import Input, MomentSums
from jbn._src.steps.reduce_map import ReduceMap
from jbn._src.steps.view import View
from jbn.activations import Identity


class Inputs(NamedTuple):
    """What has a gradient. With `terms`, `carrier` is an `Unfinished`'s, and otherwise `x`."""

    carrier: Array
    terms: Terms | None
    kernel: Array


class Outputs(NamedTuple):
    """The product or its carrier, its moments, and the finished input where that is stored."""

    y: Array
    mean: Array
    var: Array
    input: Array | None


class Saved(NamedTuple):
    tensors: Input
    terms: Terms | None
    kernel: Array
    input: Array | None
    y: Array
    moments: Moments
    gain: Array


def _per_channel(layer: Layer, name: str, tensors: Any, vectors: Any = None, **parts: Any) -> Any:
    """The results of a step that only reduces or only maps."""
    view = View(jax.tree.leaves(tensors)[0].shape, (layer.geometry.channel_axis,))
    found = layer.caller.run(name, ReduceMap(view, **parts), reduce_map.Operands(tensors, vectors))
    return found.vectors if found.tensors is None else found.tensors


def _stored(tensor: Array) -> Array:
    """XLA would hand a later skip sum this tensor's inputs, or a float32 copy, as well."""
    return lax.optimization_barrier(tensor)


def _finished(layer: Layer, tensors: Input, terms: Terms | None) -> Array:
    if not layer.activation:
        return tensors.x
    mapping = fused.Stored(fused.Activate(layer.activation), layer.dtype)
    return _stored(_per_channel(layer, "normalization", tensors, terms, map=mapping))


def _forward(
    layer: Layer, step: Convolution, tensors: Input, terms: Terms | None, kernel: Array
) -> tuple[Array, Moments, Array | None]:
    """The product, its moments and, unless the step finishes it and drops it, the input."""
    x: Any = None if step.prologue else _finished(layer, tensors, terms)
    name = "normalization + " * bool(step.prologue) + "convolution"
    name += " + statistics" * bool(step.epilogue.reduction)
    operands = Operands(tensors, kernel, terms) if step.prologue else Operands(x, kernel)
    found = layer.caller.run(name, step, operands)
    # A checkpoint policy must save all of these, or the convolution runs again for the rest.
    (y,), moments, source, _ = jax.tree.map(lambda a: checkpoint_name(a, "conv"), found)
    moments = moments or _per_channel(layer, "statistics", Input(y), reduction=MomentSums())
    return y, moments, source if step.prologue else x


def _pull_back(
    layer: Layer, tensors: Backward, terms: Terms | None
) -> tuple[Array, TermSums | None]:
    """What a fused data gradient's epilogue gives, from the bare one."""
    if not (layer.activation and terms):
        return tensors.dy if tensors.dskip is None else tensors.dy + tensors.dskip, None
    mapping = InputGradient(layer.activation, None, layer.dtype)
    pulled = _per_channel(layer, "input gradient", tensors, (terms, None), map=mapping).pulled
    sums = GradientSums.of(layer.activation, terms)
    # Alone, `dy` gives the sums as cheaply, and XLA need not store the map.
    if tensors.dskip is not None or tensors.input.residual is not None:
        pulled, sums = _stored(pulled), GradientSums.of(Identity(), terms)
        is_raw = terms.residual_gain is not None
        tensors = Backward(tensors.input if is_raw else Input(tensors.input.x), pulled)
    return pulled, _per_channel(layer, "gradient sums", tensors, terms, reduction=sums)


def _backward(layer: Layer, step: Convolution, saved: Saved, cotangents: Outputs) -> Inputs:
    tensors, terms, kernel, batch = saved.tensors, saved.terms, saved.kernel, saved.moments
    line = Line.of(cotangents.mean, cotangents.var, jnp.asarray(batch.mean_low), batch.count)
    source: Any = fused.Output(cotangents.y, saved.y)
    operands = Operands(source, kernel, fused.OutputTerms(saved.gain, batch.mean, line))
    if not step.prologue:
        mapping = fused.Stored(fused.OutputGradient(), layer.dtype)
        source = _per_channel(
            layer, "statistics gradient", source, operands.source_vectors, map=mapping
        )
        operands = Operands(source, kernel)
    if step.is_training:
        operands = operands._replace(
            tensors=planning.pulling(step, tensors, cotangents.input), vectors=terms
        )
    name = "statistics gradient + " * bool(step.prologue)
    name += "both gradients" if step.has_both_gradients else "data gradient"
    name += " + gradient sums" * bool(step.epilogue.reduction)
    (pulled,), sums, dy, dkernel = layer.caller.run(name, step, operands)
    if not step.is_training:
        pulled, sums = _pull_back(layer, Backward(tensors, pulled, None, cotangents.input), terms)
    if dkernel is None:
        x = _finished(layer, tensors, terms) if saved.input is None else saved.input
        operands = Operands(x, dy if step.prologue else source)
        (dkernel,) = layer.caller.run("weight gradient", layer.weight_gradient, operands).stored
    return Inputs(pulled, terms and sums.gradient_of(terms), dkernel)


def _saved(
    layer: Layer, inputs: Inputs, tensors: Input, out: Outputs, batch: Moments, gain: Array
) -> Saved:
    kernel = inputs.kernel.astype(layer.dtype)
    x = out.input if layer.activation else tensors.x
    return Saved(tensors, inputs.terms, kernel, x, out.y, batch, gain)


@functools.partial(jax.jit, static_argnums=(0, 1))  # Layers that differ elsewhere trace it once.
def _convolve(layer: Layer, keeps_input: bool, inputs: Inputs, tensors: Input) -> Any:
    """The product and its moments, with their true derivatives. Only higher ones need those."""
    step = layer.forward(tensors, keeps_input)

    def forward(inputs: Inputs, tensors: Input, saving: bool) -> tuple[Outputs, Moments, Saved]:
        kernel = inputs.kernel.astype(layer.dtype)
        y, batch, x = _forward(layer, step, tensors, inputs.terms, kernel)
        out = Outputs(
            y, batch.mean, batch.var, batched_with(x, batch.mean) if keeps_input else None
        )
        return out, batch, _saved(layer, inputs, tensors, out, batch, jnp.ones_like(batch.mean))

    backward = functools.partial(_backward, layer, layer.data_gradient)
    return with_custom_vjp(forward, backward, inputs, tensors)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reroute(layer: Layer, step: Convolution, inputs: Inputs, constants: Any) -> Outputs:
    """The same outputs with a carrier for `y`, under the rule that takes the carrier's gradient."""

    def forward(inputs: Inputs, constants: Any, saving: bool) -> tuple[Outputs, None, Saved]:
        tensors, out, batch, gain = constants
        saved = _saved(layer, inputs, tensors, out, batch, gain)
        carrier = carrier_of(out.y, layer.geometry.spread(gain))
        out = out._replace(y=carrier, input=out.input if layer.returns_input else None)
        return batched_with(out, gain), None, saved

    return with_custom_vjp(forward, functools.partial(_backward, layer, step), inputs, constants)[0]


def convolve(
    layer: Layer, inputs: Inputs, tensors: Input, gain_of: Callable[[Moments], Array]
) -> tuple[Array, Array, Moments, Array | None]:
    """The product, its carrier, its moments on this device, and perhaps the finished input.

    The backward pass needs the gain of the batch norm that follows. That may come from other
    devices' moments, and a gradient rule can hold no collective, so the rule comes afterwards.
    """
    step = layer.backward(tensors, inputs.terms)
    is_needed = layer.activation is not None and not step.has_both_gradients
    out, batch = _convolve(layer, layer.returns_input or is_needed, inputs, tensors)
    batch = batch._replace(mean=out.mean, var=out.var)
    carrier, mean, var, x = _reroute(layer, step, inputs, (tensors, out, batch, gain_of(batch)))
    return out.y, carrier, batch._replace(mean=mean, var=var), x
