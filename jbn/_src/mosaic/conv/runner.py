"""Sends a convolution to its kernel."""

import functools

import jax.numpy as jnp
from jax import Array

from jbn._src.mosaic.conv import dense, dense_weights, depthwise, support
from jbn._src.mosaic.conv.persistent import launch as persistent
from jbn._src.mosaic.hardware import Hardware
from jbn._src.steps import stem
from jbn._src.steps.convolution import Convolution, run_with_xla
from jbn._src.steps.geometry import OPERANDS, PRODUCTS, Direction, Geometry
from jbn._src.steps.sweep import Values


def _product(
    hardware: Hardware, direction: Direction, geometry: Geometry, operands: Values
) -> Array:
    dtype = jnp.float32 if direction == "weights" else operands[OPERANDS[direction][0]].dtype
    plain = Convolution(direction, geometry, None, {PRODUCTS[direction]: dtype})
    return run(plain, operands, {}, hardware)[PRODUCTS[direction]]


def _stem_product(
    hardware: Hardware, direction: Direction, geometry: Geometry, operands: Values
) -> Array:
    blocks = stem.Stem(geometry, support.STEM_OUTPUTS)
    return blocks.product(functools.partial(_product, hardware), direction, operands)


def _whole_stem(
    convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware
) -> Values:
    """The forward direction, with its epilogue or its totals."""
    operands = stem.Stem(convolution.geometry, support.STEM_OUTPUTS).rearranged(tensors)
    inner = support.as_blocks(convolution)
    found = persistent.run(inner, operands, channel, hardware, pixels=support.STEM_OUTPUTS)
    return found | {name: found[name].reshape(convolution.product_shape) for name in inner.stored}


def run(convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware) -> Values:
    """Returns the output tensors."""
    is_persistent = support.is_persistent(convolution, tensors)
    if support.is_stem(convolution, tensors):
        if is_persistent:
            return _whole_stem(convolution, tensors, channel, hardware)
        product = functools.partial(_stem_product, hardware)
        return run_with_xla(convolution, tensors, channel, product)
    if support.is_depthwise(convolution.geometry):
        return depthwise.run(convolution, tensors, channel, hardware)
    if is_persistent:
        return persistent.run(convolution, tensors, channel, hardware)
    kernel = dense_weights if convolution.direction == "weights" else dense
    return kernel.run(convolution, tensors, channel, hardware)
