"""A jaxpr as a graph of values, with its jitted calls inlined."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend import core, source_info_util

from jbn.activations import Activation

CONVOLUTION = "conv_general_dilated"
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
LOOK_BACK = 8  # Bounds every walk from a node, which keeps the whole analysis linear.


class KnownActivation(NamedTuple):
    """One of JAX's activations, and jbn's with the same values and derivatives."""

    function: Callable[[Array], Array]
    fused: Activation


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value.

    Attributes:
        aval: Its type, or `None` for the results of an equation that has several.
        op: A primitive's name, or "given", "item" or "activation".
        scope: Its name stack, from the graph's own.
        value: What a "given" node holds, or the position of an "item".
        index: Its place in the program.
        users: Each node that reads it, once for each time that it does.
    """

    aval: Any
    op: str
    inputs: Sequence["Node"] = ()
    equation: Any = None
    scope: Any = None
    value: Any = None
    activation: KnownActivation | None = None
    index: int = -1
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_output: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def is_shared(self) -> bool:
        return len(self.users) + self.is_output > 1

    @property
    def has_effect(self) -> bool:
        """JAX counts a collective's use of an axis name as an effect, but that orders nothing."""
        effects = self.equation.effects if self.equation else ()
        return any(type(effect).__name__ != "NamedAxisEffect" for effect in effects)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Gives what is traced inside the equation's layer name, traceback and mesh."""
        if self.equation is None:
            yield
            return
        scope = source_info_util.current_name_stack() + self.scope
        source = source_info_util.user_context(
            self.equation.source_info.traceback, name_stack=scope
        )
        with source, self.equation.ctx.manager:
            yield


class Graph(NamedTuple):
    """The nodes in program order, without the given ones."""

    nodes: list[Node]
    outputs: list[Node]


def bind(equation: Any, *args: Any) -> Any:
    return equation.primitive.bind(*args, **equation.primitive.get_bind_params(equation.params))


def convolves(equation: Any, *, in_rules: bool = False) -> bool:
    """Whether `equation` is or holds one of lax's convolutions, perhaps in a gradient rule."""
    if equation.primitive.name in CUSTOM_RULES and not in_rules:
        return False
    inner = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return equation.primitive.name == CONVOLUTION or any(
        convolves(e, in_rules=in_rules) for e in inner
    )


def is_reshape(node: Node) -> bool:
    if node.op not in ("reshape", "squeeze", "broadcast_in_dim") or len(node.inputs) != 1:
        return False
    if node.op == "reshape":
        return node.params["dimensions"] is None
    order = list(node.params.get("broadcast_dimensions", ()))
    return order == sorted(order) and node.aval.size == node.inputs[0].aval.size


def _is_inlined(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return False
    params, context = equation.params, equation.ctx
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    if any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings):
        return False
    if any(layouts) or getattr(context, "compute_type", None) or context.xla_metadata:
        return False
    # Such a rule, like those of jbn's own layers, is differentiated once if it stays in its jit.
    rules = (e for e in params["jaxpr"].eqns if e.primitive.name in CUSTOM_RULES)
    return all(len(rule.invars) == 1 for rule in rules) or convolves(equation)


def _without_round_trip(node: Node) -> Node:
    """vmap leaves reshapes that cancel around each convolution."""
    source = node
    for _ in range(LOOK_BACK):
        if not is_reshape(source):
            break
        source = source.inputs[0]
        if source.aval == node.aval:
            return source
    return node


def _append(
    jaxpr: Any, args: Sequence[Node], scope: Any, nodes: list[Node], inlines: bool = True
) -> list[Node]:
    constants = zip(getattr(jaxpr, "constvars", ()), getattr(jaxpr, "consts", ()), strict=True)
    found = {var: Node(var.aval, "given", value=value) for var, value in constants}
    found.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Node:
        is_literal = isinstance(atom, core.Literal)
        return Node(atom.aval, "given", value=atom.val) if is_literal else found[atom]

    for equation in jaxpr.eqns:
        inputs, name = [read(atom) for atom in equation.invars], equation.primitive.name
        inner, types = scope + equation.source_info.name_stack, [v.aval for v in equation.outvars]
        if inlines and _is_inlined(equation):
            results = _append(equation.params["jaxpr"], inputs, inner, nodes)
        elif len(types) == 1:
            nodes.append(Node(types[0], name, inputs, equation, inner))
            results = [_without_round_trip(nodes[-1])]
        else:
            call = Node(None, name, inputs, equation, inner)
            results = [Node(aval, "item", [call], value=i) for i, aval in enumerate(types)]
            nodes += [call, *results]
        found.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def graph_of(jaxpr: Any, args: Sequence[Node]) -> Graph:
    nodes: list[Node] = []
    # A whole network under one jit stays there, or an eager call would no longer be compiled.
    is_one_call = len(jaxpr.eqns) == 1 and convolves(jaxpr.eqns[0])
    scope = source_info_util.new_name_stack()
    return Graph(nodes, _append(jaxpr, args, scope, nodes, inlines=not is_one_call))


def linked(graph: Graph) -> Graph:
    """Drops the nodes that nothing needs, and gives the others their `index` and `users`."""
    live = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in live or node.has_effect:
            live.update((node, *node.inputs))
    for node in live:
        node.users, node.is_output = [], False
    for node in graph.outputs:
        node.is_output = True
    nodes = [node for node in graph.nodes if node in live]
    for index, node in enumerate(nodes):
        node.index = index
        for source in node.inputs:
            source.users.append(node)
    return Graph(nodes, graph.outputs)
