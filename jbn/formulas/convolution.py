"""A convolution step: one of three products, between an elementwise prologue and epilogue.

`x`, `kernel` and `dy` are the three sides of one trilinear form, and each direction computes one
side from the other two. `run_with_xla` here and the kernels are the two ways to run a step.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jbn import checks
from jbn.activations import Activation, Identity, Relu
from jbn.autodiff import transposed
from jbn.formulas import stem
from jbn.formulas.geometry import OPERANDS, PRODUCTS, Direction, Geometry
from jbn.formulas.sweep import Values

Epilogue = Callable[[Array, Values, Values], Values]


class Prologue(NamedTuple):
    """An elementwise `formula(source, channel)`, and the `names` of its per-channel values.

    It works in float32 or wider, and its result is rounded to the source's type and then padded.
    """

    formula: Callable[[Array, Values], Array]
    names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """What to compute. Its two `OPERANDS` have one float type.

    Attributes:
        epilogue: An elementwise formula from the product, the other tensors and the per-channel
            values, all float32 or wider, to the outputs. `None` outputs the product itself, under
            its name in `PRODUCTS`.
        out_types: The outputs that are stored, and the type of each.
        prologue: Is applied to the source operand first.
    """

    direction: Direction
    geometry: Geometry
    epilogue: Epilogue | None
    out_types: Mapping[str, Any]
    prologue: Prologue | None = None

    def split(self, channel: Values) -> tuple[Values, Values]:
        """The per-channel values of the prologue, and those of the epilogue."""
        names = self.prologue.names if self.prologue else ()
        return {k: channel[k] for k in names}, {k: v for k, v in channel.items() if k not in names}


@dataclasses.dataclass(frozen=True)
class BiasActivation:
    """The epilogue `z = product + bias + residual`, `y = activation(z)`."""

    activation: Activation

    def __call__(self, product: Array, tensors: Values, channel: Values) -> Values:
        z = self._sum(product, tensors, channel)
        return {"y": self.activation.value(z), "z": z}

    def in_own_type(self, product: Array, tensors: Values, channel: Values) -> Values:
        """The same in the form that XLA folds into the cuDNN call, which adds in float32."""
        z = self._sum(product, tensors, channel)
        if self.activation == Identity():
            return {"y": z, "z": z}
        return {"y": Relu().value(z) if self.activation == Relu() else self.activation(z), "z": z}

    @staticmethod
    def _sum(product: Array, tensors: Values, channel: Values) -> Array:
        for term in (channel.get("bias"), tensors.get("residual")):
            product = product if term is None else product + term.astype(product.dtype)
        return product


def product_by_lax(direction: Direction, geometry: Geometry, operands: Values) -> Array:
    """The convolution, or its transpose in `x` or in `kernel`, in the operands' type."""
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=geometry.stride,
        padding=geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=geometry.dimension_numbers,
        feature_group_count=geometry.groups,
        precision=geometry.precision,
    )
    if direction == "forward":
        return convolve(operands["x"], operands["kernel"])
    if direction == "data":
        linear = functools.partial(convolve, rhs=operands["kernel"])
        return transposed(linear, geometry.input_shape, operands["dy"])
    linear = functools.partial(convolve, operands["x"])
    return transposed(linear, geometry.kernel_shape, operands["dy"], replicated=True)


def _product_with_xla(direction: Direction, geometry: Geometry, operands: Values) -> Array:
    directly = functools.partial(product_by_lax, direction, geometry)
    if not stem.applies(geometry, operands[OPERANDS[direction][0]].dtype):
        return directly(operands)
    as_stem = functools.partial(stem.Stem(geometry, outputs=1).product, product_by_lax, direction)
    return lax.platform_dependent(operands, cuda=as_stem, default=directly)


def run_with_xla(
    convolution: Convolution,
    tensors: Values,
    channel: Values,
    product_of: stem.Product = _product_with_xla,
) -> Values:
    """Returns the output tensors. XLA runs the prologue and the epilogue around `product_of`."""
    direction, geometry = convolution.direction, convolution.geometry
    operands = {name: tensors[name] for name in OPERANDS[direction]}
    source = OPERANDS[direction][0]
    wide = checks.working_type(operands[source].dtype)
    before, after = convolution.split({name: geometry.spread(v) for name, v in channel.items()})
    if convolution.prologue:
        prepared = convolution.prologue.formula(operands[source].astype(wide), before)
        operands[source] = prepared.astype(operands[source].dtype)
    product = product_of(direction, geometry, operands)

    arguments = (product, {k: tensor for k, tensor in tensors.items() if k not in operands}, after)
    if convolution.epilogue is None:
        values = {PRODUCTS[direction]: product}
    elif isinstance(convolution.epilogue, BiasActivation):
        values = convolution.epilogue.in_own_type(*arguments)
    else:
        values = convolution.epilogue(*jax.tree.map(lambda a: a.astype(wide), arguments))
    return {name: values[name].astype(dtype) for name, dtype in convolution.out_types.items()}
