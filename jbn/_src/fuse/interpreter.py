"""Evaluates a jaxpr, with jbn's operations wherever they compute the same."""

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbn._src.fuse import nesting, notes
from jbn._src.fuse.activations import collapse_activations
from jbn._src.fuse.analysis import Analysis
from jbn._src.fuse.graph import Node, bind, graph_of, linked
from jbn._src.fuse.precision import narrowed
from jbn._src.fuse.recipes import Recipes
from jbn._src.fuse.schedule import Need, results_of

_bodies: weakref.WeakKeyDictionary[Any, dict[np.dtype | None, nesting.Body]]
_bodies = weakref.WeakKeyDictionary()


def _body_of(dtype: np.dtype | None, jaxpr: Any) -> nesting.Body:
    """The same function each time, so that JAX's caches trace and compile it once."""
    reference = weakref.ref(jaxpr)

    def fused(*args: Any) -> tuple[Any, ...]:
        return evaluate(reference(), args, dtype)

    return _bodies.setdefault(jaxpr, {}).setdefault(dtype, fused)


def run_equation(equation: Any, args: Sequence[Any], dtype: np.dtype | None) -> Sequence[Any]:
    """The results of `equation`, with any body that it has fused."""
    if nesting.can_enter(equation):
        return nesting.run_with(equation, functools.partial(_body_of, dtype), args)
    results = bind(equation, *args)
    return results if equation.primitive.multiple_results else [results]


def _original(dtype: np.dtype | None, node: Node, *args: Any) -> Any:
    if node.op == "given":
        return node.value
    if node.op == "item":
        return args[0][node.value]
    if node.activation:
        return node.activation.function(*args)
    results = run_equation(node.equation, args, dtype)
    return results if node.aval is None else results[0]


def evaluate(jaxpr: Any, args: Sequence[Any], dtype: np.dtype | None) -> tuple[Any, ...]:
    given = [Node(var.aval, "given", value=x) for var, x in zip(jaxpr.invars, args, strict=True)]
    graph = graph_of(jaxpr, given)
    collapse_activations(graph)
    graph = linked(graph)
    if dtype is not None:
        graph = linked(narrowed(graph, dtype))
    if any(map(notes.is_backward, graph.nodes)):
        warnings.warn(f"{notes.BELONGS_INSIDE}.", stacklevel=3)
    marks = Analysis(graph)
    notes.record(graph, marks)
    recipes = Recipes(marks, functools.partial(_original, dtype))
    roots = [*graph.outputs, *(node for node in graph.nodes if node.has_effect)]
    return tuple(results_of([Need(recipes.array, node) for node in roots])[: len(graph.outputs)])
