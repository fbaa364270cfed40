"""Finds JAX's activations in a graph, by what they compute and never by their names alone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jbn import activations
from jbn._src.fuse.graph import Graph, KnownActivation, Node, bind, graph_of
from jbn._src.fuse.values import CAST, is_tensor, scalar

# At a kink jbn's activations take the left derivative, and JAX's do not all. A scale that starts at
# zero puts a whole layer on one.


@dataclasses.dataclass(frozen=True)
class Relu6(activations.ClippedRelu):
    def gate(self, x: Array) -> Array:
        return (x > 0) & (x < self.ceiling)


@dataclasses.dataclass(frozen=True)
class LeakyRelu(activations.LeakyRelu):
    def gate(self, x: Array) -> Array:
        return x >= 0


@dataclasses.dataclass(frozen=True)
class HardSwish(activations.HardSwish):
    def pull(self, dy: Array, x: Array) -> Array:
        return jnp.where(x >= 3, dy, super().pull(dy, x))


@dataclasses.dataclass(frozen=True)
class MaximumWithZero(activations.Activation):
    def value(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def pull(self, dy: Array, x: Array) -> Array:
        return jnp.where(x > 0, dy, jnp.where(x == 0, 0.5 * dy, 0.0))


_WITH_RULES = {
    "relu": KnownActivation(jax.nn.relu, activations.Relu()),
    "relu6": KnownActivation(jax.nn.relu6, Relu6()),
}
_COMPOSITES = (
    KnownActivation(jax.nn.silu, activations.Silu()),
    KnownActivation(jax.nn.hard_swish, HardSwish()),
    KnownActivation(jax.nn.gelu, activations.Gelu()),
    KnownActivation(functools.partial(jax.nn.gelu, approximate=False), activations.Gelu(False)),
    KnownActivation(jax.nn.elu, activations.Elu()),
    KnownActivation(lambda x: jnp.maximum(x, 0), MaximumWithZero()),
)


def _formulas(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    """Each result as nested tuples. How a constant is broadcast is left out: vmap changes that."""
    found = dict(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return float(atom.val) if isinstance(atom, core.Literal) else found.get(atom, object())

    for equation in jaxpr.eqns:
        op, results = equation.primitive.name, [read(atom) for atom in equation.invars]
        if op in ("jit", "custom_jvp_call"):
            results = _formulas(next(iter(core.jaxprs_in_params(equation.params))), results)
        elif op not in ("broadcast_in_dim", "pvary", CAST) or type(results[0]) is not float:
            results = [(op, *results)] * len(equation.outvars)
        found.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _value_and_tangent(function: Callable[[Array], Array], aval: Any) -> list[Any]:
    return _formulas(jax.make_jaxpr(lambda x, t: jax.jvp(function, (x,), (t,)))(aval, aval), "xt")


@functools.cache
def _expected(name: str, dtype: np.dtype) -> list[Any]:
    return _value_and_tangent(_WITH_RULES[name].function, jax.ShapeDtypeStruct((2,), dtype))


def _with_rule(node: Node) -> KnownActivation | None:
    """A `relu` may be straight-through, so its rule is compared as well as its value."""
    name = node.params["call_jaxpr"].jaxpr.debug_info.func_name
    if name not in _WITH_RULES or [x.aval for x in node.inputs] != [node.aval] or node.has_effect:
        return None
    try:
        found = _value_and_tangent(lambda x: bind(node.equation, x)[0], node.aval)
    except Exception:  # The user's rule, which their program may never call.
        return None
    return _WITH_RULES[name] if found == _expected(name, node.dtype) else None


@functools.cache
def _templates(dtype: np.dtype) -> list[tuple[Node, Node, KnownActivation]]:
    """The result and the argument of each composite activation."""
    x, templates = Node(jax.core.ShapedArray((2,), dtype), "given"), []
    for known in _COMPOSITES:
        graph = graph_of(jax.make_jaxpr(known.function)(x.aval), [x])
        for node in graph.nodes:
            if node.op == "custom_jvp_call":
                _collapse(node, node.inputs[0], _with_rule(node))
        templates.append((graph.outputs[0], x, known))
    return templates


def _match(template: Node, node: Node, x: Node, argument: Node | None) -> Node | bool:
    """What stands for `x` if `node` is `template`: `argument` if given, else perhaps True."""
    if template is x:
        return node if argument in (None, node) else False
    if (number := scalar(template)) is not None:
        return number == scalar(node) and (argument or True)
    own, other = ((n.op, n.dtype, n.activation, len(n.inputs)) for n in (template, node))
    if own != other or (not node.activation and template.params != node.params):
        return False
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("add", "mul", "max"))]:
        found: Node | bool = argument or True
        for part, candidate in zip(template.inputs, inputs, strict=True):
            found = found and _match(part, candidate, x, found if isinstance(found, Node) else None)
        if found:
            return found
    return False


def _leaky_relu(node: Node) -> KnownActivation | None:
    """`where(x >= 0, x, slope * x)`."""
    test, low, x = node.inputs
    if (test.op, low.op) != ("ge", "mul") or test.inputs[0] is not x or x not in low.inputs:
        return None
    slope = scalar(low.inputs[low.inputs[0] is x])
    if scalar(test.inputs[1]) != 0 or slope is None or not np.isfinite(slope):
        return None
    function = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
    return KnownActivation(function, LeakyRelu(slope))


def _collapse(node: Node, x: Node, known: KnownActivation | None) -> None:
    if known and x.aval == node.aval:
        node.op, node.inputs, node.activation = "activation", [x], known


def collapse_activations(graph: Graph) -> None:
    """Turns the last equation of each known activation into a node that reads its argument."""
    for node in filter(is_tensor, graph.nodes):
        if node.op == "custom_jvp_call" and node.inputs:
            _collapse(node, node.inputs[0], _with_rule(node))
        if node.op == "select_n" and len(node.inputs) == 3:
            _collapse(node, node.inputs[2], _leaky_relu(node))
        if node.op in ("mul", "max", "select_n", "copy"):
            for template, x, known in _templates(node.dtype):
                if isinstance(argument := _match(template, node, x, None), Node):
                    _collapse(node, argument, known)
                    break
