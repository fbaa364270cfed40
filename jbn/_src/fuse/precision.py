"""Mixed precision: rewrites a float32 graph into the one that a half-precision model would have.

Convolutions run in the half type, and the tensors that layers hand each other are rounded to it.
All other arithmetic stays in float32, that of statistics and losses included.
"""

import dataclasses

import numpy as np
from jax import lax
from jax.extend import core

from jbn._src.fuse.graph import CONVOLUTION, Graph, Node, convolves
from jbn._src.fuse.values import CAST, FLOAT32, is_sum_of_tensors, is_tensor, per_channel

_MOVES = ("reduce_window_max", "concatenate", "slice", "transpose")


def _convolves(node: Node) -> bool:
    return node.equation is not None and convolves(node.equation)


def _rounded_nodes(graph: Graph) -> set[Node]:
    """The float32 tensors that are stored in the half type."""
    before: set[Node] = set()  # What leads to a convolution's input.
    activated: set[Node] = set()  # What leads to an activation by per-channel arithmetic alone.
    for node in reversed(graph.nodes):
        if node.activation or (node in activated and per_channel(node)):
            activated.update(node.inputs)
        if node in before or _convolves(node):
            before.update(node.inputs[:1] if node.op == CONVOLUTION else node.inputs)
    after: set[Node] = set()  # What follows from a convolution.
    layers: set[Node] = set()  # The same, by way of a layer's own operations alone.
    rounded: set[Node] = set()
    for node in graph.nodes:
        if _convolves(node) or not after.isdisjoint(node.inputs):
            after.add(node)
        if node not in after or not is_tensor(node):
            continue
        is_sum, follows_layer = is_sum_of_tensors(node), not layers.isdisjoint(node.inputs)
        is_part = is_sum or node.activation or node.op in _MOVES
        if node.op == CONVOLUTION:
            rounded.update(after.intersection(node.inputs[:1]))
        if node.op == CONVOLUTION or (follows_layer and (is_part or per_channel(node))):
            layers.add(node)
        if is_sum:
            rounded.update(layers.intersection(node.inputs))
        # A sum that ends a network, such as an image plus its correction, keeps its precision.
        is_inner = node in before or (node in layers and node in activated)
        if is_part and is_inner:
            rounded.update((node,) if node.activation else (node, *after.intersection(node.inputs)))
        elif node.activation and node in layers:
            rounded.add(node)
        elif node.op == "reduce_window_max" and node in layers:
            rounded.update((node, *node.inputs))
    return {node for node in rounded if node.dtype == FLOAT32 and is_tensor(node)}


def narrowed(graph: Graph, dtype: np.dtype) -> Graph:
    """The graph in mixed precision. Its outputs keep their types."""
    rounded, nodes = _rounded_nodes(graph), []
    wide: dict[Node, Node] = {}  # What stands for each node.
    halves: dict[Node, Node] = {}

    def cast(x: Node, to: np.dtype, place: Node) -> Node:
        equation = place.equation.replace(
            primitive=lax.convert_element_type_p,
            params={"new_dtype": to, "weak_type": False, "sharding": None},
            effects=core.no_effects,
        )
        aval = x.aval.update(dtype=to, weak_type=False)
        nodes.append(Node(aval, CAST, [x], equation, place.scope))
        return nodes[-1]

    def half(x: Node, place: Node) -> Node:
        if x not in halves:
            halves[x] = cast(wide.get(x, x), dtype, place)
        return halves[x]

    def runs_in_half(node: Node) -> bool:
        if node.op == CONVOLUTION:
            return all(x.dtype == FLOAT32 for x in (node, *node.inputs))
        return node.op in _MOVES and node in rounded

    for node in graph.nodes:
        if runs_in_half(node):
            equation = node.equation
            if node.op == CONVOLUTION:
                plain = {"precision": None, "preferred_element_type": None}
                equation = equation.replace(params=node.params | plain)
            inputs, aval = [half(x, node) for x in node.inputs], node.aval.update(dtype=dtype)
            nodes.append(Node(aval, node.op, inputs, equation, node.scope))
            halves[node] = nodes[-1]
            wide[node] = cast(halves[node], FLOAT32, node)
            continue
        inputs = [wide.get(x, x) for x in node.inputs]
        if node in rounded and is_sum_of_tensors(node):  # Also a residual that no layer gave.
            inputs = [cast(half(x, node), FLOAT32, node) for x in node.inputs]
        nodes.append(dataclasses.replace(node, inputs=inputs))
        wide[node] = nodes[-1]
        if node in rounded:
            place = node if node.equation else node.inputs[0]
            wide[node] = cast(half(node, place), FLOAT32, place)
    return Graph(nodes, [wide.get(node, node) for node in graph.outputs])
