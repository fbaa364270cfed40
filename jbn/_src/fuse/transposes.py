"""Reads transposed convolutions, and those of a backward pass, as jbn's two other directions."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jbn._src.fuse import windows
from jbn._src.fuse.graph import Node
from jbn._src.ops.convolution.api import conv_backward_data, conv_backward_weights
from jbn._src.ops.convolution.arguments import GeometryArguments
from jbn._src.steps.geometry import Geometry, Shape, reach


def _last(spec: Sequence[int]) -> tuple[int, ...]:
    """From lax's (batch, channels, *space) to the axes of a channels-last tensor."""
    return spec[0], *spec[2:], spec[1]


def _sizes(node: Node, order: Sequence[int]) -> Shape:
    return tuple(node.shape[axis] for axis in order)


def _undone(x: Array, order: Sequence[int]) -> Array:
    return jnp.transpose(x, [order.index(axis) for axis in range(x.ndim)])


def _geometry(given: GeometryArguments, x: Shape, kernel: Shape, dy: Shape) -> Geometry | None:
    try:
        geometry = given.of_input(x, kernel)
    except (TypeError, ValueError):
        return None
    return geometry if geometry.output_shape == dy else None


@dataclasses.dataclass(frozen=True)
class DataGradient:
    """A convolution whose input is dilated. The orders transpose lax's arrays into jbn's."""

    geometry: Geometry
    order: tuple[int, ...]
    kernel_order: tuple[int, ...]

    def __call__(self, dy: Array, kernel: Array) -> Array:
        geometry, window = self.geometry, self.geometry.window
        kernel = jnp.flip(jnp.transpose(kernel, self.kernel_order), range(len(window)))
        # Within each group, input and output channels change places.
        kernel = kernel.reshape(*window, kernel.shape[-2], geometry.groups, -1).swapaxes(-1, -3)
        dy, kernel = jnp.transpose(dy, self.order), kernel.reshape(geometry.kernel_shape)
        dx = conv_backward_data(dy, kernel, geometry.input_shape, **windows.options_of(geometry))
        return _undone(dx, self.order)


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """A convolution that sums over the batch."""

    geometry: Geometry
    order: tuple[int, ...]
    kernel_order: tuple[int, ...]

    def __call__(self, x: Array, dy: Array) -> Array:
        x, dy = (jnp.transpose(side, self.order) for side in (x, dy))
        options = windows.options_of(self.geometry)
        dkernel = conv_backward_weights(dy, x, self.geometry.kernel_shape, **options)
        return _undone(dkernel, self.kernel_order)


def _data_gradient(node: Node) -> DataGradient | None:
    (dy, kernel), params = node.inputs, node.params
    spec, (out, into, *window), out_spec = params["dimension_numbers"]
    if {*params["window_strides"], params["batch_group_count"]} != {1}:
        return None
    if spec != out_spec or not windows.is_layout(spec):
        return None
    sizes, groups = _sizes(kernel, window), params["feature_group_count"]
    pairs = zip(reach(sizes, params["rhs_dilation"]), params["padding"], strict=True)
    padding = [(span - 1 - low, max(span - 1 - high, 0)) for span, (low, high) in pairs]
    given = GeometryArguments(
        params["lhs_dilation"], padding, params["rhs_dilation"], groups, None, params["precision"]
    )
    order, shape = _last(spec), (*sizes, kernel.shape[out] // groups, kernel.shape[into] * groups)
    geometry = _geometry(given, _sizes(node, order), shape, _sizes(dy, order))
    return DataGradient(geometry, order, (*window, into, out)) if geometry else None


def _weight_gradient(node: Node) -> WeightGradient | None:
    (x, dy), params = node.inputs, node.params
    (channels, batch, *space), dy_spec, (into, out, *window) = params["dimension_numbers"]
    spec = (batch, channels, *space)
    if {*params["lhs_dilation"], params["feature_group_count"]} != {1}:
        return None
    if dy_spec != (channels, batch, *space) or not windows.is_layout(spec):
        return None
    given = GeometryArguments(
        params["rhs_dilation"],
        [(low, max(high, 0)) for low, high in params["padding"]],
        params["window_strides"],
        params["batch_group_count"],
        None,
        params["precision"],
    )
    order, kernel_order = _last(spec), (*window, into, out)
    geometry = _geometry(given, _sizes(x, order), _sizes(node, kernel_order), _sizes(dy, order))
    return WeightGradient(geometry, order, kernel_order) if geometry else None


def transpose_of(node: Node) -> DataGradient | WeightGradient | None:
    """For a convolution that `windows.conv_of` refuses, the function of its two inputs, if any."""
    is_sharded = any(any(side.aval.sharding.spec) for side in (node, *node.inputs))
    if windows.unsupported_types(node) or is_sharded:
        return None
    return _data_gradient(node) or _weight_gradient(node)
