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

from jbn._src import checks
from jbn._src.steps import products, stem
from jbn._src.steps.geometry import OPERANDS, PRODUCTS, Direction, Geometry, Shape
from jbn._src.steps.sweep import Reduction, Sweep, Values
from jbn._src.steps.view import View
from jbn.activations import Activation

Epilogue = Callable[[Array, Values, Values], Values]


PREPARED = "prepared"
SHORTCUT = {"x": "shortcut_x", "kernel": "shortcut_kernel"}


class Prologue(NamedTuple):
    """An elementwise `formula(tensors, channel)` that gives the source, and the names it reads.

    It works in float32 or wider, and its result is padded. It may be rounded to the source's type.
    """

    formula: Callable[[Values, Values], Array]
    tensors: tuple[str, ...]
    vectors: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """What to compute. Its two `OPERANDS` have one float type.

    Attributes:
        epilogue: An elementwise formula from the product, the other tensors and the per-channel
            values, all float32 or wider, to the outputs. `None` outputs the product itself, under
            its name in `PRODUCTS`.
        out_types: The outputs that are stored, and the type of each. `PREPARED` is the prologue's
            result. A data gradient may add `dkernel`, the weight gradient for its epilogue's
            result `input`.
        prologue: Gives the source operand.
        totals: Reduces the other tensors and the epilogue's results, or else the product as `x`.
            Its per-channel results join the outputs.
        shortcut: A second convolution, of the tensors named in `SHORTCUT`. Its product is the
            epilogue's `residual`.
    """

    direction: Direction
    geometry: Geometry
    epilogue: Epilogue | None
    out_types: Mapping[str, Any]
    prologue: Prologue | None = None
    totals: Sweep | None = None
    shortcut: Geometry | None = None

    @property
    def source(self) -> str:
        return OPERANDS[self.direction][0]

    @property
    def product_shape(self) -> Shape:
        """Of the forward direction or the data gradient."""
        return self.geometry.input_shape if self.direction == "data" else self.geometry.output_shape

    @property
    def reduction(self) -> Reduction | None:
        return self.totals.reduction if self.totals else None

    @property
    def with_weights(self) -> bool:
        """Whether it computes both gradients."""
        return self.direction == "data" and "dkernel" in self.out_types

    @property
    def stored(self) -> dict[str, Any]:
        """The types of the outputs that have the product's shape."""
        apart = (PREPARED, "dkernel") if self.with_weights else (PREPARED,)
        return {name: dtype for name, dtype in self.out_types.items() if name not in apart}

    @property
    def is_link(self) -> bool:
        """Whether it does more than an epilogue. Its product may then be rounded before that."""
        return bool(self.prologue or self.totals or self.with_weights)

    def split_tensors(self, tensors: Values) -> tuple[Values, Values]:
        """The tensors that make the source, and those of the epilogue."""
        names = self.prologue.tensors if self.prologue else (self.source,)
        apart = (*names, *OPERANDS[self.direction], *SHORTCUT.values())
        return {k: tensors[k] for k in names}, {k: v for k, v in tensors.items() if k not in apart}

    def split_channel(self, channel: Values) -> tuple[Values, Values]:
        """The per-channel values of the prologue, and those of the epilogue."""
        names = self.prologue.vectors if self.prologue else ()
        return {k: channel[k] for k in names}, {k: v for k, v in channel.items() if k not in names}

    def results(self, product: Array, tensors: Values, channel: Values) -> Values:
        """The epilogue's results, beside all else that `totals` may read."""
        if self.epilogue is None:
            return {PRODUCTS[self.direction]: product, "x": product}
        return tensors | self.epilogue(product, tensors, channel)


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
        return {"y": self.activation(z), "z": z}

    @staticmethod
    def _sum(product: Array, tensors: Values, channel: Values) -> Array:
        for term in (channel.get("bias"), tensors.get("residual")):
            product = product if term is None else product + term.astype(product.dtype)
        return product


def gradient_type(primal: Any, dtype: Any) -> Any:
    """A float32 kernel's gradient need not pass through the half precision `dtype`."""
    return primal if primal == checks.working_type(dtype) else dtype


def product_by_lax(direction: Direction, geometry: Geometry, operands: Values) -> Array:
    first, second = (operands[name] for name in OPERANDS[direction])
    return products.by_lax(direction, geometry, first, second, first.dtype)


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
    """Returns the outputs. XLA runs the prologue and the epilogue around `product_of`."""
    direction, geometry, source = convolution.direction, convolution.geometry, convolution.source
    operands = {name: tensors[name] for name in OPERANDS[direction]}
    dtype = operands[source].dtype
    widen = functools.partial(jax.tree.map, lambda a: a.astype(checks.working_type(dtype)))
    sources, others = convolution.split_tensors(tensors)
    before, after = convolution.split_channel({k: geometry.spread(v) for k, v in channel.items()})
    if convolution.prologue:
        operands[source] = convolution.prologue.formula(widen(sources), before).astype(dtype)
    product = product_of(direction, geometry, operands)
    if convolution.shortcut:
        pair = {name: tensors[own] for name, own in SHORTCUT.items()}
        others["residual"] = product_of("forward", convolution.shortcut, pair)

    if isinstance(convolution.epilogue, BiasActivation):
        values = convolution.epilogue.in_own_type(product, others, after)
    else:
        values = convolution.results(*widen((product, others, after)))
    totals = {}
    if (sweep := convolution.totals) and sweep.reduction and sweep.finish:
        view = View(product.shape, (geometry.channel_axis,))
        totals = sweep.finish(sweep.reduction.whole(view, values, after), {})
    values[PREPARED] = operands[source]
    if convolution.with_weights:
        pair = {"x": values["input"].astype(dtype), "dy": operands["dy"]}
        values["dkernel"] = product_of("weights", geometry, pair)
    return totals | {name: values[name].astype(t) for name, t in convolution.out_types.items()}
