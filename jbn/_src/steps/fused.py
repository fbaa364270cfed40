"""The elementwise work that a convolution takes on: its prologues and epilogues."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbn._src.steps.batch_norm import (
    Backward,
    GradientSums,
    Line,
    Parameters,
    Statistics,
    Terms,
    preactivation,
    pulled,
)
from jbn._src.steps.convolution import Epilogue, Finished, Prologue
from jbn._src.steps.moments import Input, MomentSums
from jbn.activations import Activation, Identity, Relu

_SIGN_AND_EXPONENT = np.int32(-(2**23))
_GOLDEN_RATIO = np.int32(0x29E37)  # Spreads the 16 or 19 bits that a half type sets, evenly.


@dataclasses.dataclass(frozen=True)
class Activate(Prologue):
    """The prologue that finishes the batch norm before."""

    activation: Activation

    def __call__(self, tensors: Input, terms: Terms) -> Array:
        return self.activation.value(preactivation(tensors, terms))


class Output(NamedTuple):
    """A convolution's output `y`, and the gradient of the pre-activation that is made from it."""

    pulled: Array
    y: Array


class OutputTerms(NamedTuple):
    gain: Array
    mean: Array
    line: Line


@dataclasses.dataclass(frozen=True)
class OutputGradient(Prologue):
    """Gives the whole gradient of `y`, so that it is rounded once, and without bias.

    The line is about 1/√n of the other term, and so under a unit in the last place. Rounded to
    nearest, that term's few distinct values would lose the line in every row alike, and the weight
    gradient's error would grow with √n.
    """

    def __call__(self, tensors: Output, terms: OutputTerms) -> Array:
        return tensors.pulled * terms.gain + terms.line.at(tensors.y - terms.mean)

    def before_rounding(self, tensors: Output, vectors: OutputTerms, dtype: np.dtype) -> Array:
        gradient = self(tensors, vectors)
        return gradient if dtype.itemsize > 2 else gradient + _dither(gradient, tensors.y, dtype)


def _dither(x: Array, seed: Array, dtype: np.dtype) -> Array:
    """Noise of up to half a unit in `dtype`'s last place of `x`, from a hash of `seed`."""
    x, seed = (lax.bitcast_convert_type(lax.stop_gradient(a), np.int32) for a in (x, seed))
    power_of_two = lax.bitcast_convert_type(x & _SIGN_AND_EXPONENT, np.float32)
    noise = (seed * _GOLDEN_RATIO).astype(np.float32) * (float(jnp.finfo(dtype).eps) / 2**32)
    return noise * power_of_two


@dataclasses.dataclass(frozen=True)
class Stored:
    """A prologue as a map of its own."""

    prologue: Prologue
    dtype: np.dtype

    def __call__(self, tensors: Any, vectors: Any) -> Array:
        return self.prologue.before_rounding(tensors, vectors, self.dtype).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class TakeMoments(Epilogue):
    """Stores the product, and takes the moments of what it stored."""

    is_free_in_cudnn = False

    @property
    def reduction(self) -> MomentSums:
        return MomentSums()

    def __call__(self, product: Array, tensors: None, vectors: None) -> Finished:
        y = product.astype(self.dtype)
        return Finished((y,), Input(y.astype(product.dtype)))


@dataclasses.dataclass(frozen=True)
class BiasActivation(Epilogue):
    """Stores `activation(z)`, and perhaps `z = product + bias + residual` too."""

    activation: Activation
    stores_z: bool

    stores_product = False

    @property
    def outputs(self) -> int:
        return 1 + self.stores_z

    @property
    def product_type(self) -> np.dtype:
        return with_range(self.dtype)

    @property
    def cudnn_type(self) -> np.dtype:
        return self.dtype if self.activation in (Identity(), Relu()) else self.product_type

    def __call__(self, product: Array, residual: Array | None, bias: Array | None) -> Finished:
        z = product
        for term in (bias, residual):
            z = z if term is None else z + term.astype(z.dtype)
        y = self.activation(z) if z.dtype.itemsize == 2 else self.activation.value(z)
        return Finished(tuple(t.astype(self.dtype) for t in (y, z)[: self.outputs]))

    def with_xla(self, product: Array, tensors: Any, vectors: Any) -> Finished:
        """In the product's own type, XLA folds this into the cuDNN call."""
        return self(product, tensors, vectors)


@dataclasses.dataclass(frozen=True)
class Infer(Epilogue):
    """Batch norm with given terms, or with the statistics and parameters that make them."""

    activation: Activation
    epsilon: float

    stores_product = is_free_in_cudnn = False

    @property
    def product_type(self) -> np.dtype:
        return with_range(self.dtype)

    def __call__(
        self,
        product: Array,
        residual: Array | None,
        vectors: Terms | tuple[Statistics, Parameters],
    ) -> Finished:
        terms = (
            vectors if isinstance(vectors, Terms) else vectors[0].terms(vectors[1], self.epsilon)
        )
        y = self.activation.value(preactivation(Input(product, residual), terms))
        return Finished((y.astype(self.dtype),))


def with_range(dtype: np.dtype) -> np.dtype:
    """`dtype`, or float32 for float16, which could overflow on the way to a result that fits."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


class Pulling(NamedTuple):
    """What a data gradient's epilogue reads. `dskip` reaches the input by another path."""

    input: Input | None
    dskip: Array | None


@dataclasses.dataclass(frozen=True)
class AddSkip(Epilogue):
    """The data gradient of a layer whose input is an ordinary array."""

    stores_product = is_free_in_cudnn = False

    def __call__(self, product: Array, tensors: Pulling, vectors: None) -> Finished:
        dx = product if tensors.dskip is None else product + tensors.dskip
        return Finished((dx.astype(self.dtype),), input=tensors.input.x if tensors.input else None)


@dataclasses.dataclass(frozen=True)
class PullBack(Epilogue):
    """Carries a data gradient through the activation before, and sums its terms' gradients."""

    activation: Activation
    sums: int

    stores_product = is_free_in_cudnn = False

    @property
    def reduction(self) -> GradientSums:
        return GradientSums(Identity(), self.sums)

    def __call__(self, product: Array, tensors: Pulling, terms: Terms) -> Finished:
        assert tensors.input
        gradient = pulled(
            self.activation, Backward(tensors.input, product, None, tensors.dskip), terms
        )
        source = Activate(self.activation)(tensors.input, terms)
        return Finished((gradient.astype(self.dtype),), Backward(tensors.input, gradient), source)
