"""Finds the values that are `activation(affine(base) + residual)`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jbn._src.fuse.graph import CONVOLUTION, LOOK_BACK, Node
from jbn._src.fuse.values import CAST, FLOAT32, Term, is_sum_of_tensors, per_channel, unwidened
from jbn.activations import Activation, Identity


class Form(NamedTuple):
    """`activation((base + shifts) * scales + offsets + residual)`, with terms along `axis`.

    The program has the terms in this very order. Moving a scale past an offset would turn a
    division by zero, which gives an infinity, into NaN.

    Attributes:
        is_private: Whether nothing else reads the base, or any value on the way from it.
    """

    base: Node
    axis: int
    shifts: tuple[Term, ...] = ()
    scales: tuple[Term, ...] = ()
    offsets: tuple[Term, ...] = ()
    residual: Node | None = None
    activation: Activation = Identity()
    is_private: bool = True

    @property
    def is_affine(self) -> bool:
        return self.residual is None and self.activation == Identity()

    @property
    def terms(self) -> tuple[Term, ...]:
        return *self.shifts, *self.scales, *self.offsets


def _with_term(form: Form, op: str, term: Term) -> Form | None:
    if not form.is_affine or len(form.terms) == LOOK_BACK:
        return None
    if op in ("mul", "div"):
        return None if form.offsets else form._replace(scales=(*form.scales, term))
    if form.scales:
        return form._replace(offsets=(*form.offsets, term))
    return form._replace(shifts=(*form.shifts, term))


def find_forms(
    nodes: Iterable[Node], products: Mapping[Node, int], counted: Mapping[Node, int]
) -> dict[Node, Form]:
    """The forms whose base is a convolution's product or has its moments taken.

    Both mappings give a base's channel axis. A base's own form, if any, is on an earlier base.
    """
    bases = {**products, **counted}
    forms: dict[Node, Form] = {}
    depths: dict[Node, int] = {}

    def start(x: Node) -> Form | None:
        form = Form(x, bases[x]) if x in bases else forms.get(x)
        return form and form._replace(is_private=form.is_private and not x.is_shared)

    def with_residual(node: Node) -> Form | None:
        # The main path is the deeper one. A shortcut can then join its kernel.
        for x, other in sorted(
            (node.inputs, node.inputs[::-1]), key=lambda p: -depths.get(p[0], 0)
        ):
            form, residual = start(x), unwidened(other)
            if form and form.is_affine and residual.aval == form.base.aval:
                can_take_it = bool(form.scales) if form.base in counted else form.is_private
                if can_take_it:
                    return form._replace(residual=residual)
        return None

    def extended(node: Node) -> Form | None:
        if step := per_channel(node):
            form = start(step.tensor)
            is_along = form and step.axis in (None, form.axis)
            return _with_term(form, node.op, step.term) if form and is_along else None
        if is_sum_of_tensors(node):
            return with_residual(node)
        form = start(node.inputs[0]) if node.op in (CAST, "activation") else None
        if form is None or node.aval.sharding != form.base.aval.sharding:
            return None
        if node.activation:
            is_first = form.activation == Identity()
            return form._replace(activation=node.activation.fused) if is_first else None
        # Any other cast rounds on purpose.
        return form if node.dtype in (FLOAT32, form.base.dtype) else None

    for node in nodes:
        depth = max((depths.get(x, 0) for x in node.inputs), default=0)
        depths[node] = depth + (node.op == CONVOLUTION)
        if form := extended(node):
            forms[node] = form
    return forms
