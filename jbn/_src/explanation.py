"""`jbn.explain`: which path each step of a function takes, and why."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jbn._src import dispatch
from jbn._src.fuse import notes


class ExplainedStep(NamedTuple):
    """One step of a jbn operation.

    `shapes` are those of its full-size operands, or a convolution's input and kernel.
    """

    operation: str
    step: str
    shapes: str
    path: str
    reason: str


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Explanation(tuple[ExplainedStep, ...]):
    """The steps in program order. Prints as a table.

    Attributes:
        unfused: What `jbn.fuse` left to run apart, and why.
    """

    unfused: tuple[notes.Unfused, ...] = ()

    def __repr__(self) -> str:
        steps = _table([ExplainedStep._fields, *self]) if self else "no jbn steps"
        if not self.unfused:
            return steps
        return f"{steps}\n\nLeft unfused:\n{_table([notes.Unfused._fields, *self.unfused])}"


def step_equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is dispatch.step_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from step_equations(inner)


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Reports the path that each jbn step in `fn(*args)` takes under jit, without running it.

    Args:
        fn: Any function that `jax.jit` accepts. Pass a gradient to see the backward steps too.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        platform: `"cuda"` or `"cpu"`; by default, where `fn(*args)` would run. Without a GPU,
            `"cuda"` stands for a Hopper.

    Returns:
        A tuple of records with the fields `operation`, `step`, `shapes`, `path` and `reason`.
        Its attribute `unfused` has a record for each part that `jbn.fuse` left to run apart, with
        the fields `layer`, `part`, `shape` and `reason`.
    """
    with dispatch.recording_choices() as choices, notes.recording() as unfused:
        traced = jax.jit(fn).trace(*args)
        traced.lower(lowering_platforms=(platform,) if platform else None)
    jaxpr = traced.jaxpr.jaxpr
    rows = []
    for equation in step_equations(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]):
        call = equation.params["call"]
        if choice := choices.get((call, tuple(operand.aval for operand in equation.invars))):
            rows.append(
                ExplainedStep(call.caller.operation, call.name, call.program.shapes, *choice)
            )
    explanation = Explanation(rows)
    explanation.unfused = tuple(unfused.values())
    return explanation
