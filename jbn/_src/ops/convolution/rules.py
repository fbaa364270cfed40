"""Convolution on checked arguments: its three steps, which are each other's gradient rules.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from jbn._src import checks, sharding
from jbn._src.autodiff import with_custom_vjp
from jbn._src.dispatch import Caller
from jbn._src.steps.convolution import Convolution, Epilogue, Operands, gradient_type
from jbn._src.steps.fused import BiasActivation
from jbn._src.steps.geometry import Direction, Geometry, Shape
from jbn.activations import Activation, Identity, Relu

_STEP_NAMES = {"forward": "convolution", "data": "data gradient", "weights": "weight gradient"}


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything static about a call.

    Attributes:
        unfused: Whether a callable is applied afterwards.
        dtype: Of a bare product, if not that of `x` or `dy`.
    """

    caller: Caller
    direction: Direction
    geometry: Geometry
    activation: Activation = Identity()  # noqa: RUF009  # It is frozen.
    unfused: bool = False
    dtype: np.dtype | None = None


class Inputs(NamedTuple):
    """Two of the three sides: the direction computes the third. Only forward has the last two."""

    x: Array | None = None
    dy: Array | None = None
    kernel: Array | None = None
    bias: Array | None = None
    residual: Array | None = None

    def sides(self, direction: Direction) -> tuple[Any, Any]:
        """The source, and the other operand."""
        source = self.dy if direction == "data" else self.x
        return source, self.dy if direction == "weights" else self.kernel


def _step(options: Options, direction: Direction, values: Inputs, epilogue: Epilogue) -> Any:
    source, other = values.sides(direction)
    step = Convolution(direction, options.geometry, source.dtype, epilogue)
    name = _STEP_NAMES[direction]
    name += " (activation unfused)" if options.unfused and direction == "forward" else ""
    operands = Operands(source, other, tensors=values.residual, vectors=values.bias)
    return options.caller.run(name, step, operands).stored


def _convolve(options: Options, inputs: Inputs) -> Array:
    direction, activation = options.direction, options.activation
    dtype, types = inputs.sides(direction)[0].dtype, jax.tree.map(jax.typeof, inputs)
    wide = checks.working_type(dtype)
    is_plain = inputs.bias is None and inputs.residual is None and activation == Identity()

    def forward(inputs: Inputs, _: None, saving: bool) -> tuple[Array, None, Any]:
        values = jax.tree.map(lambda array: array.astype(dtype), inputs)
        values = values._replace(bias=None if inputs.bias is None else inputs.bias.astype(wide))
        # ReLU's output is positive just where its input is, so nothing more need be stored.
        stores_z = saving and activation not in (Identity(), Relu())
        epilogue = BiasActivation(dtype, activation, stores_z)
        plain = Epilogue(dtype if options.dtype is None else options.dtype)
        stored = _step(options, direction, values, plain if is_plain else epilogue)
        stored = [checkpoint_name(output, "conv") for output in stored]
        z = None if activation == Identity() else stored[-1]
        return stored[0], None, (values._replace(bias=None, residual=None), z)

    def backward(saved: tuple[Inputs, Array | None], cotangent: Array) -> Inputs:
        sides, z = saved
        dz = cotangent.astype(dtype) if z is None else activation.backward(cotangent, z)
        sides = Inputs(*(dz if side is None else side for side in sides[:3]))

        def gradient(other: Direction, primal: Any) -> Array | None:
            if primal is None:
                return None
            return _step(options, other, sides, Epilogue(gradient_type(primal.dtype, dtype)))[0]

        axes = [axis for axis in range(dz.ndim) if axis != options.geometry.channel_axis]
        return Inputs(
            dy=gradient("forward", types.dy),
            x=gradient("data", types.x),
            kernel=gradient("weights", types.kernel),
            bias=None if types.bias is None else dz.sum(axes, dtype=wide),
            residual=None if types.residual is None else dz,
        )

    return with_custom_vjp(forward, backward, inputs)[0]


def _convolve_in_parts(options: Options, inputs: Inputs, source: Array) -> Array:
    """Leaves rows or channels that Explicit axes split to XLA, which need not gather them."""
    geometry, given = options.geometry, jax.typeof(source).sharding

    def split(shape: Shape, axes: Mapping[int, int]) -> NamedSharding:
        """Splits each of `axes` as the one of `source` that it maps to, if it divides evenly."""
        even = {own: i for own, i in axes.items() if shape[own] % sharding.parts(source, i) == 0}
        return given.update(
            spec=[given.spec[even[a]] if a in even else None for a in range(len(shape))]
        )

    # For a whole kernel's gradient, XLA would gather the activations.
    outputs = {geometry.dimension_numbers.rhs_spec[0]: geometry.channel_axis}
    result = split(geometry.kernel_shape, outputs)
    if options.direction != "weights":
        inputs = inputs._replace(kernel=jax.reshard(inputs.kernel, result))
        shape = geometry.output_shape if options.direction == "forward" else geometry.input_shape
        result = split(shape, {axis: axis for axis in range(len(shape))})
    activations = jax.tree.leaves((inputs.x, inputs.dy))
    if sharding.is_fully_split(activations, (geometry.input_shape, geometry.output_shape)):
        geometry = dataclasses.replace(geometry, fully_split=True)
    convolve = functools.partial(_convolve, dataclasses.replace(options, geometry=geometry))
    return jax.sharding.auto_axes(convolve, axes=given.mesh.explicit_axes, out_sharding=result)(
        inputs
    )


@functools.partial(jax.jit, static_argnums=0)
def convolve(options: Options, inputs: Inputs) -> Array:
    """One direction's product."""
    tensors, parameters = inputs._replace(kernel=None, bias=None), (inputs.kernel, inputs.bias)
    split = list(filter(sharding.splits_examples, jax.tree.leaves(tensors)))
    if split:
        return _convolve_in_parts(options, inputs, split[0])

    def local(axis_name: Hashable, tensors: Inputs, parameters: Any) -> tuple[Any, Any]:
        geometry = options.geometry.with_batch(jax.tree.leaves(tensors)[0].shape[0])
        inputs = tensors._replace(kernel=parameters[0], bias=parameters[1])
        product = _convolve(dataclasses.replace(options, geometry=geometry), inputs)
        if options.direction != "weights":
            return product, None
        return None, product if axis_name is None else lax.psum(product, axis_name)

    batched, summed = sharding.over_batch(local, tensors, parameters)
    return summed if batched is None else batched


@functools.partial(jax.jit, static_argnums=0)
def add_bias(geometry: Geometry, y: Array, bias: Array) -> Array:
    wide = checks.working_type(y.dtype)
    return (y.astype(wide) + geometry.spread(bias.astype(wide))).astype(y.dtype)
