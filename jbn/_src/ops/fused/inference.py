"""A fused layer in inference: a convolution whose epilogue is the batch norm."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jbn._src import sharding
from jbn._src.autodiff import with_derivative_of
from jbn._src.ops.batch_norm import rules as norms
from jbn._src.ops.batch_norm.arguments import Options
from jbn._src.ops.convolution import rules as convolutions
from jbn._src.steps import fused
from jbn._src.steps.batch_norm import Parameters, Statistics, Terms
from jbn._src.steps.convolution import Convolution, Operands
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.moments import Input


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("tensors", "kernel", "vectors"),
    meta_fields=("options", "geometry"),
)
@dataclasses.dataclass(frozen=True)
class Inference:
    """A call's checked arguments. The residual in `tensors` is the output's."""

    options: Options
    geometry: Geometry
    tensors: Input
    kernel: Array
    vectors: tuple[Statistics, Parameters]

    @property
    def working_vectors(self) -> tuple[Statistics, Parameters]:
        return norms.working_vectors(self.options, self.vectors, self.tensors.x.dtype)

    @property
    def terms(self) -> Terms:
        statistics, parameters = self.working_vectors
        return statistics.terms(parameters, self.options.epsilon)

    @property
    def sides(self) -> tuple[Array, Array]:
        return self.tensors.x, self.kernel.astype(self.tensors.x.dtype)


def _apart(layer: Inference, shortcut: Inference | None = None) -> Array:
    x, residual, _ = layer.tensors
    caller, wide = layer.options.caller, fused.with_range(x.dtype)
    if wide != x.dtype and caller.implementation == "mosaic":  # No dense kernel stores float32.
        caller = dataclasses.replace(caller, implementation=None)
    plain = convolutions.Options(caller, "forward", layer.geometry, dtype=wide)
    product = convolutions.convolve(plain, convolutions.Inputs(x=x, kernel=layer.kernel))
    tensors = Input(product, _apart(shortcut) if shortcut else residual)
    return norms.infer(layer.options, tensors, layer.vectors).astype(x.dtype)


def _step(layer: Inference, geometry: Geometry, shortcut: Geometry | None) -> Convolution:
    options, dtype = layer.options, layer.tensors.x.dtype
    epilogue = fused.Infer(dtype, options.activation, options.epsilon)
    return Convolution("forward", geometry, dtype, epilogue, shortcut=shortcut)


def _can_join(layer: Inference, shortcut: Inference) -> bool:
    is_alike = shortcut.geometry.channels_last == layer.geometry.channels_last
    step = _step(layer, layer.geometry, shortcut.geometry)
    operands = Operands(*layer.sides, shortcut=shortcut.sides)
    is_whole = not sharding.splits_examples(shortcut.tensors.x)
    return is_alike and is_whole and layer.options.caller.has_kernel_for(step, operands)


def _fused(layer: Inference, shortcut: Inference | None) -> Array:
    options, geometry = layer.options, layer.geometry
    vectors: Any
    if shortcut:
        vectors = layer.terms.with_residual(shortcut.terms)
    else:  # An epilogue can make the terms itself, which saves a launch but slows a wide output.
        is_wide = geometry.out_channels > geometry.in_channels
        vectors = layer.terms if is_wide else layer.working_vectors
    name = "convolution + " + "shortcut + " * bool(shortcut) + "normalization"
    name += " (activation unfused)" * options.unfused

    def local(_: Hashable, large: Any, small: Any) -> tuple[Array, None]:
        (x, residual, other_x), (kernel, other_kernel, vectors) = large, small
        beside = shortcut.geometry.with_batch(x.shape[0]) if shortcut else None
        step = _step(layer, geometry.with_batch(x.shape[0]), beside)
        sides = (other_x, other_kernel) if shortcut else None
        operands = Operands(x, kernel, tensors=residual, vectors=vectors, shortcut=sides)
        return checkpoint_name(options.caller.run(name, step, operands).stored[0], "conv"), None

    (x, kernel), (other_x, other_kernel) = layer.sides, shortcut.sides if shortcut else (None, None)
    large, small = (x, layer.tensors.residual, other_x), (kernel, other_kernel, vectors)
    return sharding.over_batch(local, large, small)[0]


@jax.jit
def infer(layer: Inference, shortcut: Inference | None) -> Array:
    """`shortcut` gave the residual. If it runs again in this kernel, jit drops its own."""
    if sharding.splits_examples(layer.tensors.x):
        return _apart(layer)
    joined = shortcut if shortcut and _can_join(layer, shortcut) else None
    if joined:
        layer = dataclasses.replace(layer, tensors=Input(layer.tensors.x))
    # The gradient needs the product, which the fused step does not store.
    return with_derivative_of(_apart, _fused, layer, joined)
