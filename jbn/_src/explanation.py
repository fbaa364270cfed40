"""`jbn.explain`: which path each step of a function takes, and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jbn._src import dispatch


class ExplainedStep(NamedTuple):
    """One step of a jbn operation.

    `shapes` are those of its full-size operands, or a convolution's input and kernel.
    """

    operation: str
    step: str
    shapes: str
    path: str
    reason: str


class Explanation(tuple[ExplainedStep, ...]):
    """The steps in program order. Prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jbn steps"
        rows = [ExplainedStep._fields, *self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _step_equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is dispatch.step_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _step_equations(inner)


def _shapes(equation: Any) -> str:
    if described := equation.params["step"].geometry:
        return described
    avals = [variable.aval for variable in equation.invars]
    size = max((aval.size, aval.ndim) for aval in avals)
    return " ".join(f"{a.dtype}{list(a.shape)}" for a in avals if (a.size, a.ndim) == size)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Reports the path that each jbn step in `fn(*args)` takes under jit, without running it.

    Args:
        fn: Any function that `jax.jit` accepts. Pass a gradient to see the backward steps too.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        platform: `"cuda"` or `"cpu"`; by default, where `fn(*args)` would run. Without a GPU,
            `"cuda"` stands for a Hopper.

    Returns:
        A tuple of records with the fields `operation`, `step`, `shapes`, `path` and `reason`.
    """
    # A new function, so that no cached lowering hides the choices.
    traced = jax.jit(lambda *values: fn(*values)).trace(*args)
    with dispatch.recording_choices() as choices:
        traced.lower(lowering_platforms=(platform,) if platform else None)
    return Explanation(
        ExplainedStep(step.operation, step.name, _shapes(equation), *choices[step])
        for equation in _step_equations(traced.jaxpr.jaxpr)
        if (step := equation.params["step"]) in choices  # The rest is dead code.
    )
