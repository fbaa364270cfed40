"""A batch normalization whose elementwise step is left to whatever reads its output."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jbn._src import checks
from jbn._src.dispatch import Caller, Implementation
from jbn._src.ops.batch_norm import rules
from jbn._src.ops.batch_norm.arguments import Options
from jbn._src.steps.batch_norm import Terms
from jbn._src.steps.moments import Input
from jbn._src.steps.view import View
from jbn.activations import Activation, Identity


@jax.custom_jvp
def carrier_of(x: Array, gain: Array) -> Array:
    """A stand-in for `x` that moves as `x * gain` does when `x` moves. `gain` broadcasts."""
    return x


@functools.partial(carrier_of.defjvp, symbolic_zeros=True)
def _(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    (x, gain), (dx, _) = primals, tangents
    if not isinstance(dx, SymbolicZero):
        dx = (dx.astype(gain.dtype) * gain).astype(x.dtype)
    return carrier_of(x, gain), dx


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("tensors", "terms", "carrier"),
    meta_fields=("activation", "axis", "implementation"),
)
@dataclasses.dataclass(frozen=True)
class Unfinished:
    """`activation(preactivation(tensors, terms))`, not yet computed.

    Attributes:
        carrier: Its value is never read, but it moves as the pre-activation does when `tensors`
            move. Whatever finishes this gives the pre-activation's gradient to it, and none to
            `tensors`. That gradient so reaches the layer before without being scaled or rounded.
        axis: The feature axis.
    """

    tensors: Input
    terms: Terms
    carrier: Array
    activation: Activation
    axis: int
    implementation: Implementation

    @property
    def is_affine(self) -> bool:
        return self.activation == Identity() and self.tensors.residual is None

    def plus(self, residual: "Array | Unfinished") -> "Unfinished":
        """With a residual added before the activation."""
        x, terms = self.tensors.x, self.terms
        if isinstance(residual, Unfinished):
            other = residual.tensors.x
            if residual.is_affine and (residual.axis, other.dtype) == (self.axis, x.dtype):
                terms, carrier = (
                    terms.with_residual(residual.terms),
                    self.carrier + residual.carrier,
                )
                return dataclasses.replace(
                    self, tensors=Input(x, other), terms=terms, carrier=carrier
                )
            residual = residual.value()
        carrier = self.carrier + residual.astype(x.dtype)
        return dataclasses.replace(self, tensors=Input(x, residual), carrier=carrier)

    def value(self) -> Array:
        view, caller = (
            View(self.carrier.shape, (self.axis,)),
            Caller("Pending.value", self.implementation),
        )
        options = Options(caller, view, activation=self.activation)
        return rules.normalize(
            options, self.tensors, rules.Receivers(None, self.carrier), self.terms
        )


_NOT_AN_ARRAY = "a Pending is not an array: call its .value() to get one"


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Pending:
    """A layer's output before its normalization, residual and activation, with what applies them.

    A fused layer that takes one applies them as it loads it. `value()` gives the array. As a pytree
    it has that array for its one leaf, so it is finished where it crosses a JAX transform. Its
    fields are jbn's own affair.
    """

    content: Array | Unfinished
    origin: Any = None  # The inference that gave it, if another layer may run that instead.

    @classmethod
    def of(cls, x: "ArrayLike | Pending") -> "Pending":
        """`x` if it is a `Pending`, and otherwise one whose value is the array `x`."""
        return x if isinstance(x, Pending) else cls(checks.array("x", x))

    @property
    def _like(self) -> Array:
        return self.content.carrier if isinstance(self.content, Unfinished) else self.content

    @property
    def shape(self) -> tuple[int, ...]:
        return self._like.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._like.dtype

    def value(self) -> Array:
        """Returns the finished array."""
        return array_of(self.content)

    # One structure for all, so that any two can be a loop's carry or the branches of a `cond`.
    def tree_flatten(self) -> tuple[tuple[Array], None]:
        return (self.value(),), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Array]) -> "Pending":
        return cls(*leaves)

    def __repr__(self) -> str:
        x = self._like
        return f"Pending({x.dtype}{list(x.shape)})" if isinstance(x, Array) else f"Pending({x})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_AN_ARRAY} that has {name!r}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_NOT_AN_ARRAY)

    __jax_array__ = __array__ = __getitem__ = __neg__ = __abs__ = __pow__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def array_of(x: Array | Unfinished) -> Array:
    return x.value() if isinstance(x, Unfinished) else x


def finished(x: Any) -> Any:
    """The value of a `Pending`; anything else as it is."""
    return x.value() if isinstance(x, Pending) else x
