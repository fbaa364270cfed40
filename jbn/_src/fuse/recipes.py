"""How each node is computed: by jbn's operations where a mark pays, and otherwise as it was."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jbn._src.fuse import layers, vectors
from jbn._src.fuse.analysis import Analysis
from jbn._src.fuse.graph import Node
from jbn._src.fuse.schedule import Need, Recipe
from jbn._src.fuse.statistics import Statistic
from jbn._src.fuse.values import Term, unwidened
from jbn._src.ops.pending import Pending


def _to_last(axis: int, x: Array) -> Array:
    """The kernels need channels last. XLA cancels the transpositions between two layers."""
    return jnp.moveaxis(x, axis, -1)


def _from_last(axis: int, x: Array) -> Array:
    return jnp.moveaxis(x, -1, axis)


class Recipes:
    """Each method but the private ones is a `Need`'s plan.

    `original(node, *inputs)` runs a node's own equation.
    """

    def __init__(self, marks: Analysis, original: Callable[..., Any]) -> None:
        self._marks, self._original = marks, original

    def array(self, node: Node) -> Recipe:
        """The value, as the program has it."""
        layer = self._marks.finishers.get(node)
        if layer is None:
            return self.own_array(node)
        axis = self._marks.convs[layer].axis
        return Recipe(lambda found: _from_last(axis, found.input), (Need(self.counted, layer),))

    def own_array(self, node: Node) -> Recipe:
        """The value, without the help of a layer that reads it."""
        marks = self._marks
        if (axis := self._pending_axis(node)) is not None:
            return Recipe(lambda x: _from_last(axis, x.value()), (Need(self.pending, node),))
        if statistic := marks.statistics.get(node):
            source = statistic._replace(moment="mean", factor=1.0)  # The same for all its moments.
            batch = Need(self.moments, statistic.of.base, (source,))
            return Recipe(partial(vectors.value_of, node, statistic), (batch,))
        if (base := unwidened(node)) is not node and base in marks.counted:
            channels, counted = marks.counted[base], Need(self.counted, base)
            return Recipe(lambda found: _from_last(channels, found.widened()), (counted,))
        inputs = tuple(Need(self.array, x) for x in node.inputs)
        if transpose := marks.transposes.get(node):
            return Recipe(transpose, inputs)
        return Recipe(partial(self._original, node), inputs)

    def _pending_axis(self, node: Node) -> int | None:
        """The channel axis of a value that jbn's operations give."""
        marks = self._marks
        mark = marks.convs.get(node) or marks.pools.get(node)
        found = mark or marks.normalization(node) or marks.epilogue(node)
        return found.axis if found else None

    def pending(self, node: Node) -> Recipe:
        """Such a value, as a `Pending` with its channels last."""
        marks = self._marks
        if node in marks.gains:
            return Recipe(lambda found: Pending(found.x), (Need(self.counted, node),))
        if conv := marks.convs.get(node):
            return Recipe(partial(layers.product, conv), self._sides(node))
        if pool := marks.pools.get(node):
            x = self._operand(node.inputs[0], pool.axis)
            return Recipe(partial(layers.max_pool, pool), (x,))
        form = marks.forms[node]
        residual = form.residual and self._operand(form.residual, form.axis)
        terms = Need(self.terms, node)
        if form.base in marks.counted:
            gain = marks.gains.get(form.base)
            finish = partial(layers.normalize, form, bool(gain and gain.scales == form.scales))
            return Recipe(finish, (Need(self.counted, form.base), terms, residual))
        parts, epsilon = None, 0.0
        if found := vectors.textbook(form):
            parts, epsilon = self._arrays((found.var, found.scale)), found.epsilon
        infer = partial(layers.infer, marks.convs[form.base], form, epsilon)
        return Recipe(infer, (*self._sides(form.base), terms, parts, residual), form.base)

    def channels_last(self, node: Node, axis: int) -> Recipe:
        return Recipe(partial(_to_last, axis), (Need(self.array, node),))

    def wrapped(self, node: Node, axis: int, is_own: bool) -> Recipe:
        """An array as a `Pending`, with its channels last."""
        array = Need(self.own_array if is_own else self.array, node)
        return Recipe(lambda x: Pending.of(_to_last(axis, x)), (array,))

    def _operand(self, node: Node, axis: int, finishes: bool = False) -> Need:
        """`node` for an operation that takes a `Pending`, which only its one finisher may."""
        if self._pending_axis(node) == axis and (finishes or not node.is_shared):
            return Need(self.pending, node)
        return Need(self.wrapped, node, (axis, finishes))

    def _sides(self, node: Node) -> tuple[Need, Need]:
        conv = self._marks.convs[node]
        return Need(self.channels_last, conv.x, (conv.axis,)), Need(self.array, conv.kernel)

    def _arrays(self, nodes: Iterable[Node]) -> list[Need]:
        return [Need(self.array, node) for node in nodes]

    def _values(self, terms: Iterable[Term]) -> list[Need]:
        return self._arrays(term.node for term in terms)

    def terms(self, node: Node) -> Recipe:
        form = self._marks.forms[node]
        values = tuple(map(self._values, (form.shifts, form.scales, form.offsets)))
        return Recipe(partial(vectors.terms_of, form), values)

    def counted(self, node: Node) -> Recipe:
        """A tensor with its moments, from its own convolution if that is a fused layer."""
        marks = self._marks
        if node not in marks.gains:
            return Recipe(layers.count, (Need(self.channels_last, node, (marks.counted[node],)),))
        conv, gain = marks.convs[node], marks.gains[node]
        finishes = marks.finishers.get(conv.x) is node
        x, kernel = self._operand(conv.x, conv.axis, finishes), Need(self.array, conv.kernel)
        train = partial(layers.train, conv, gain, finishes)
        return Recipe(train, (x, kernel, self._arrays(gain.leaves)))

    def moments(self, node: Node, statistic: Statistic) -> Recipe:
        def read(found: layers.Counted, shifts: list[Any]) -> Any:
            return vectors.moments_of(statistic, found.moments, shifts)

        return Recipe(read, (Need(self.counted, node), self._values(statistic.of.shifts)))
