"""Convolution on checked arguments: its three steps, which are each other's gradient rules.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

from jbn._src import checks, dispatch, sharding
from jbn._src.autodiff import with_custom_vjp
from jbn._src.steps.convolution import BiasActivation, Convolution, Epilogue, gradient_type
from jbn._src.steps.geometry import OPERANDS, PRODUCTS, Direction, Geometry, Shape
from jbn._src.steps.sweep import Values
from jbn.activations import Activation, Identity, Relu

_SIDES: dict[Direction, str] = {"forward": "dy", "data": "x", "weights": "kernel"}
"""The operand that each direction lacks, and whose shape its product has."""

_STEP_NAMES = {"forward": "convolution", "data": "data gradient", "weights": "weight gradient"}


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything static about a call. `unfused` tells that a callable is applied afterwards."""

    operation: str
    direction: Direction
    geometry: Geometry
    implementation: dispatch.Implementation
    activation: Activation = Identity()  # noqa: RUF009  # It is frozen.
    unfused: bool = False

    def __post_init__(self) -> None:
        checks.one_of("implementation", self.implementation, dispatch.IMPLEMENTATIONS)


def _step(
    options: Options,
    direction: Direction,
    values: Values,
    out_types: dict[str, Any],
    epilogue: Epilogue | None = None,
) -> Values:
    names = (*OPERANDS[direction], "residual")
    tensors = {name: values[name] for name in names if name in values}
    channel = {"bias": values["bias"]} if "bias" in values else {}
    unfused = options.unfused and direction == "forward"
    return dispatch.run_convolution(
        Convolution(direction, options.geometry, epilogue, out_types),
        tensors,
        channel,
        operation=options.operation,
        name=_STEP_NAMES[direction] + " (activation unfused)" * unfused,
        implementation=options.implementation,
    )


def _convolve(options: Options, inputs: Values) -> Array:
    direction, activation = options.direction, options.activation
    operands, result = OPERANDS[direction], PRODUCTS[direction]
    dtype = inputs["x" if "x" in operands else "dy"].dtype
    wide = checks.working_type(dtype)
    types = {name: value.dtype for name, value in inputs.items()}
    is_plain = len(inputs) == len(operands) and activation == Identity()
    epilogue = None if is_plain else BiasActivation(activation)

    def forward(inputs: Values, saving: bool) -> tuple[Array, None, Any]:
        values = {name: v.astype(wide if name == "bias" else dtype) for name, v in inputs.items()}
        # ReLU's output is positive just where its input is, so nothing more need be stored.
        stores_z = saving and activation not in (Identity(), Relu())
        out_types = dict.fromkeys((result, "z") if stores_z else (result,), dtype)
        outputs = _step(options, direction, values, out_types, epilogue)
        z = None if activation == Identity() else outputs.get("z", outputs[result])
        return outputs[result], None, ({name: values[name] for name in operands}, z)

    def backward(saved: tuple[Values, Array | None], cotangent: Array) -> Values:
        values, z = saved
        dz = cotangent if z is None else activation.backward(cotangent, z)
        values, found = values | {_SIDES[direction]: dz}, {"residual": dz}
        for other, side in _SIDES.items():
            if other != direction:
                out_types = {PRODUCTS[other]: gradient_type(types[side], dtype)}
                found[side] = _step(options, other, values, out_types)[PRODUCTS[other]]
        if "bias" in types:
            axes = [axis for axis in range(dz.ndim) if axis != options.geometry.channel_axis]
            found["bias"] = dz.sum(axes, dtype=wide)
        return found

    return with_custom_vjp(forward, backward, inputs)[0]


def _convolve_in_parts(options: Options, inputs: Values, source: Array) -> Array:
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
        inputs = inputs | {"kernel": jax.reshard(inputs["kernel"], result)}
        shape = geometry.output_shape if options.direction == "forward" else geometry.input_shape
        result = split(shape, {axis: axis for axis in range(len(shape))})
    activations = [inputs[name] for name in ("x", "dy") if name in inputs]
    if sharding.is_fully_split(activations, (geometry.input_shape, geometry.output_shape)):
        geometry = dataclasses.replace(geometry, fully_split=True)
    convolve = functools.partial(_convolve, dataclasses.replace(options, geometry=geometry))
    return jax.sharding.auto_axes(convolve, axes=given.mesh.explicit_axes, out_sharding=result)(
        inputs
    )


@functools.partial(jax.jit, static_argnums=0)
def convolve(options: Options, inputs: Values) -> Array:
    """One direction's product. Forward, `inputs` may also hold `bias` and `residual`."""
    parameters = {name: inputs[name] for name in ("kernel", "bias") if name in inputs}
    tensors = {name: value for name, value in inputs.items() if name not in parameters}
    split = [tensor for tensor in tensors.values() if sharding.splits_examples(tensor)]
    if split:
        return _convolve_in_parts(options, inputs, split[0])

    def local(axis_name: Hashable, tensors: Values, parameters: Values) -> tuple[Any, Any]:
        geometry = options.geometry.with_batch(next(iter(tensors.values())).shape[0])
        product = _convolve(dataclasses.replace(options, geometry=geometry), tensors | parameters)
        if options.direction != "weights":
            return product, None
        return None, product if axis_name is None else lax.psum(product, axis_name)

    batched, summed = sharding.over_batch(local, tensors, parameters)
    return summed if batched is None else batched


@functools.partial(jax.jit, static_argnums=0)
def add_bias(geometry: Geometry, y: Array, bias: Array) -> Array:
    wide = checks.working_type(y.dtype)
    return (y.astype(wide) + geometry.spread(bias.astype(wide))).astype(y.dtype)
