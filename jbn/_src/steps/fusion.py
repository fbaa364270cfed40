"""The elementwise work on either side of a convolution that stands between two batch norms.

The input is `activation(preactivation(x, residual))`, as in `batch_norm`. The output `y` has a
`mean`, and the gradients of its moments make a line in it, with a `level` and a `tilt`. `dskip` is
the gradient that reaches the input by another path.
"""

from collections.abc import Iterable

from jax import Array

from jbn._src.steps.batch_norm import centered, centered_residual, coefficients, preactivation
from jbn._src.steps.convolution import Epilogue, Prologue
from jbn._src.steps.sweep import State, Sums, Sweep, Values
from jbn.activations import Activation


def finishing(activation: Activation, tensors: Iterable[str], vectors: Iterable[str]) -> Prologue:
    """Gives the input."""

    def formula(tensors: Values, channel: Values) -> Array:
        return activation.value(preactivation(tensors, channel))

    return Prologue(formula, tuple(tensors), tuple(vectors))


def _with_moments(tensors: Values, channel: Values) -> Array:
    return tensors["dy"] + (channel["level"] + (tensors["y"] - channel["mean"]) * channel["tilt"])


WHOLE_GRADIENT = Prologue(_with_moments, ("dy", "y"), ("mean", "level", "tilt"))
"""Gives the gradient of the output, with what reaches it by way of its moments."""


def pulling(activation: Activation) -> Epilogue:
    """From the data gradient to `pulled`, that of the pre-activation, and `dx`; also `input`."""

    def formula(product: Array, tensors: Values, channel: Values) -> Values:
        gradient = product + tensors["dskip"] if "dskip" in tensors else product
        if "gain" not in channel:
            return {"dx": gradient} | ({"input": tensors["x"]} if "x" in tensors else {})
        z = preactivation(tensors, channel)
        pulled = activation.pull(gradient, z)
        return {"pulled": pulled, "dx": pulled * channel["gain"], "input": activation.value(z)}

    return formula


def term_gradients(channel: Values) -> Sweep:
    """From `pulled` to the results `doffset`, `dgain` and, if there is one, `dresidual_gain`."""
    factors = {"dgain": centered}
    if "residual_gain" in channel:
        factors["dresidual_gain"] = centered_residual

    def terms(tensors: Values, channel: Values) -> State:
        pulled = tensors["pulled"]
        return [pulled, *(pulled * factor(tensors, channel) for factor in factors.values())]

    names = ("doffset", *factors)
    return Sweep(Sums(terms, len(names)), lambda totals, _: dict(zip(names, totals, strict=True)))


def with_residual_terms(terms: Values, residual: Values) -> Values:
    """The terms of a sum of two normalizations, from those of each."""
    own = {f"residual_{name}": residual[name] for name in ("center", "gain")}
    return terms | own | {"offset": terms["offset"] + residual["offset"]}


def normalizing(activation: Activation, epsilon: float) -> Epilogue:
    """Inference on the product, from the terms or else from `mean`, `var` and the parameters."""

    def formula(product: Array, tensors: Values, terms: Values) -> Values:
        if "var" in terms:
            terms = coefficients(terms["mean"], terms.get("mean_low"), terms["var"], terms, epsilon)
        return {"y": activation.value(preactivation(tensors | {"x": product}, terms))}

    return formula
