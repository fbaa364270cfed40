"""A batch normalization whose elementwise step is left to whatever reads its output."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jbn._src import checks
from jbn._src.dispatch import Implementation
from jbn._src.ops.batch_norm import rules
from jbn._src.ops.batch_norm.arguments import Options
from jbn._src.steps.sweep import Values
from jbn._src.steps.view import View
from jbn.activations import Activation, Identity


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("tensors", "terms", "origin"),
    meta_fields=("activation", "axis", "implementation"),
)
@dataclasses.dataclass(frozen=True, repr=False)
class Pending:
    """A layer's output before its normalization, residual and activation, with what applies them.

    A fused layer that takes one applies them as it loads it. `value()` gives the array. It is a
    pytree, whose fields are jbn's own affair.
    """

    tensors: Values  # `x`, and perhaps `residual`.
    terms: Values  # What `formulas.batch_norm.preactivation` takes; none if finished.
    activation: Activation = Identity()  # noqa: RUF009  # It is frozen.
    axis: int = -1
    implementation: Implementation = None
    origin: Any = None  # The inference that gave `x`, if another layer may run that instead.

    @classmethod
    def of(cls, x: "ArrayLike | Pending") -> "Pending":
        """`x` if it is a `Pending`, and otherwise one whose value is the array `x`."""
        return x if isinstance(x, Pending) else cls({"x": checks.array("x", x)}, {})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors["x"].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.tensors["x"].dtype

    def value(self) -> Array:
        """Returns the finished array."""
        if not self.terms:
            return self.tensors["x"]
        if self.terms["gain"].ndim > 1:  # It came out of a vmap or a scan.
            return jax.vmap(Pending.value)(self)
        return _value(self)

    def __repr__(self) -> str:
        x = self.tensors["x"]
        return f"Pending({x.dtype}{list(x.shape)})" if isinstance(x, Array) else f"Pending({x})"


@jax.jit
def _value(pending: Pending) -> Array:
    view = View(pending.shape, (pending.axis % pending.ndim,))
    options = Options("Pending.value", view, pending.implementation)
    tensors, terms = dict(pending.tensors), pending.terms
    if "residual_gain" in terms:
        own = {name: terms[f"residual_{name}"] for name in ("center", "gain")}
        own["offset"] = jax.numpy.zeros_like(terms["offset"])
        tensors["residual"] = rules.apply_terms(options, {"x": tensors["residual"]}, own)
    options = dataclasses.replace(options, activation=pending.activation)
    return rules.apply_terms(options, tensors, terms)


def finished(x: Any) -> Any:
    """The value of a `Pending`; anything else as it is."""
    return x.value() if isinstance(x, Pending) else x
