"""What `fuse` left unfused, and why, for `jbn.explain`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import source_info_util

from jbn._src.fuse import nesting
from jbn._src.fuse.analysis import Analysis
from jbn._src.fuse.graph import CONVOLUTION, CUSTOM_RULES, Graph, Node, convolves
from jbn._src.fuse.values import is_tensor, per_channel, unwidened

BELONGS_INSIDE = (
    "jbn.fuse belongs inside jax.grad, as in jax.grad(jbn.fuse(loss)). Around it, the results are "
    "the same, but the backward pass is not fused"
)


class Unfused(NamedTuple):
    """A part of a fused function that runs apart. `layer` is its name, or else its source line."""

    layer: str
    part: str
    shape: str
    reason: str


_notes: contextvars.ContextVar[dict[object, Unfused]] = contextvars.ContextVar("notes")


@contextlib.contextmanager
def recording() -> Iterator[dict[object, Unfused]]:
    """Yields what the fused functions that are traced inside leave unfused."""
    token = _notes.set({})
    try:
        yield _notes.get()
    finally:
        _notes.reset(token)


def record_function(name: str, reason: str) -> None:
    _notes.get({})[name, reason] = Unfused(name, "the whole function", "", reason)


def is_backward(node: Node) -> bool:
    """Whether `node` is, or holds, a convolution of a backward pass."""
    is_transposed = node.scope is not None and "transpose(" in str(node.scope)
    return is_transposed and convolves(node.equation)


def _name(node: Node) -> str:
    if node.op == "custom_jvp_call" or node.op == "custom_vjp_call":
        return node.params["call_jaxpr"].jaxpr.debug_info.func_name
    return node.op


def _about_convolution(node: Node, marks: Analysis) -> tuple[str, str] | None:
    if is_backward(node):
        return "backward pass", BELONGS_INSIDE
    if node in marks.unsupported:
        return "convolution", marks.unsupported[node]
    if node.op in CUSTOM_RULES and convolves(node.equation, in_rules=True):
        return "convolution", f"it is inside {_name(node)}, which has its own gradient rule"
    if node.op != CONVOLUTION and convolves(node.equation) and not nesting.can_enter(node.equation):
        return "convolution", f"it is inside a {node.op} that fuse cannot enter"
    return None


def _about_batch_norm(base: Node, marks: Analysis, normalized: set[Node]) -> str | None:
    if base in marks.gains:
        return None
    if base not in normalized:
        return f"no result in {base.dtype}, the type of its input, is normalized by its statistics"
    if base in marks.convs:
        return "its scale depends on more than its parameters and its own statistics"
    return "its input is not straight from a convolution, so its statistics take a pass"


def _about_reader(node: Node, marks: Analysis) -> tuple[str, str] | None:
    """Why `node`, which reads a layer's output, is not a part of that layer."""
    for x in node.inputs:
        form = marks.forms.get(x)
        base = form.base if form else unwidened(x)
        if not (form or base in marks.convs) or x.shape != node.shape:
            continue
        if node in marks.forms:
            is_first_apart = x.is_shared and (form is None or form.is_private)
            if is_first_apart and base is marks.forms[node].base and base not in marks.counted:
                return _part(node), "something else reads the convolution's output too"
        elif node.activation and form:
            return "activation", "the layer already has an activation"
        elif step := per_channel(node):
            if form and step.axis in (None, form.axis):
                return _part(node), "it comes after the layer's offset, residual or activation"
            return _part(node), "it varies along another axis than the channels"
        elif node.op in ("sub", "div") and node.inputs[1].shape != node.shape:
            return "normalization", "its statistics are not per channel, over the whole batch"
        elif node.op in _ACTIVATIONS and not (form and not form.is_affine and not form.residual):
            return "activation", f"{_name(node)} is not one that fuse knows"
    return None


_ACTIVATIONS = (*CUSTOM_RULES, "logistic", "tanh", "max", "min", "clamp", "select_n")


def _part(node: Node) -> str:
    return "activation" if node.activation else "scale or offset"


def record(graph: Graph, marks: Analysis) -> None:
    if (notes := _notes.get(None)) is None:
        return
    normalized = {form.base for node in marks.forms if (form := marks.normalization(node))}
    first = {s.of.base: node for node, s in reversed(marks.statistics.items())}
    places = {node: base for base, node in first.items()}
    for node in graph.nodes:
        if node.equation is None:
            continue
        found, subject = _about_convolution(node, marks), node
        if base := places.get(node):
            reason = _about_batch_norm(base, marks, normalized)
            found, subject = ("batch norm", reason) if reason else None, base
        elif not found and is_tensor(node) and node.op != "convert_element_type":
            found = _about_reader(node, marks)
        if found:
            scope = str(source_info_util.current_name_stack() + node.scope)
            layer = scope or source_info_util.summarize(node.equation.source_info)
            shape = f"{subject.dtype}{list(subject.shape)}" if subject.aval else ""
            note = Unfused(layer, found[0], shape, found[1])
            # A loop's body may be traced twice, and one note does for a whole backward pass.
            notes.setdefault(BELONGS_INSIDE if found[1] == BELONGS_INSIDE else note, note)
