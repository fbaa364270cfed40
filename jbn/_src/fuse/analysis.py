"""Marks a graph's nodes, and decides which of the marks pay. Nothing is computed here."""

import math

from jbn._src.fuse import windows
from jbn._src.fuse.forms import Form, find_forms
from jbn._src.fuse.graph import CONVOLUTION, Graph, Node
from jbn._src.fuse.statistics import Statistic, find_statistics
from jbn._src.fuse.transposes import transpose_of
from jbn._src.fuse.values import is_tensor
from jbn._src.fuse.vectors import Gain, gain_of


def _without_weights(graph: Graph) -> list[Node]:
    """Leaves out what only goes into kernels. Standardizing those looks like a batch norm."""
    weights: set[Node] = set()
    for node in reversed(graph.nodes):
        uses = (
            user.inputs[0] is not node if user.op == CONVOLUTION else user in weights
            for user in node.users
        )
        if node.op != CONVOLUTION and not node.is_output and node.users and all(uses):
            weights.add(node)
    return [node for node in graph.nodes if node not in weights]


class Analysis:
    """What is known about a graph.

    Attributes:
        convs: The convolutions that jbn can run.
        transposes: Those that it can run as a convolution's gradient.
        unsupported: The others, each with the reason.
        counted: The tensors whose variance is taken, each with its channel axis.
        statistics: The values that are read from the moments of those.
        gains: The convolutions that run as fused layers in training.
        finishers: For a tensor with several users, the fused layer that stores it for them all.
    """

    def __init__(self, graph: Graph) -> None:
        nodes = _without_weights(graph)
        found = {node: windows.conv_of(node) for node in nodes if node.op == CONVOLUTION}
        self.convs = {node: c for node, c in found.items() if isinstance(c, windows.Conv)}
        refused = {node: c for node, c in found.items() if isinstance(c, str)}
        self.transposes = {node: t for node in refused if (t := transpose_of(node))}
        self.unsupported = {n: why for n, why in refused.items() if n not in self.transposes}
        self.pools = {node: pool for node in nodes if (pool := windows.pool_of(node))}
        self.counted: dict[Node, int] = {}
        self.statistics = self._count(find_statistics(nodes))
        products = {node: conv.axis for node, conv in self.convs.items()}
        self.forms = find_forms(nodes, products, self.counted)
        self._ready = self._readiness(graph, set(nodes))
        self.gains = self._gains()
        self.finishers = {node: layer for node in nodes if (layer := self._finisher(node))}

    def _count(self, statistics: dict[Node, Statistic]) -> dict[Node, Statistic]:
        for statistic in statistics.values():
            base, axis = statistic.of.base, statistic.kept[0]
            is_along = base not in self.convs or self.convs[base].axis == axis
            if statistic.moment != "mean" and is_along:
                self.counted.setdefault(base, axis)
        return {n: s for n, s in statistics.items() if self.counted.get(s.of.base) == s.axis}

    @staticmethod
    def _readiness(graph: Graph, markable: set[Node]) -> dict[Node, int]:
        """For each node, the index of the last tensor or effect that it depends on.

        Only those can be computed out of turn, or must not be. So a node can be moved up to any
        later place without making a cycle or passing an effect.
        """
        ready: dict[Node, int] = {}
        for node in graph.nodes:
            waits = node.has_effect or node.op == CONVOLUTION
            waits = waits or (node in markable and is_tensor(node))
            before = max((ready.get(x, -1) for x in node.inputs), default=-1)
            ready[node] = node.index if waits else before
        return ready

    def _gains(self) -> dict[Node, Gain]:
        last = {form.base: form for node in self.forms if (form := self.normalization(node))}
        forms = (form for base, form in last.items() if base in self.convs)
        return {f.base: g for f in forms if (g := gain_of(f, self.statistics, self._ready))}

    def _finisher(self, node: Node) -> Node | None:
        def can_move_up(layer: Node) -> bool:
            needs = (layer.inputs[1], *self.gains[layer].leaves)
            return all(self._ready.get(need, -1) < node.index for need in needs)

        def cost(layer: Node) -> tuple[bool, int]:
            """A window would finish each value several times, and a stride would skip some."""
            geometry = self.convs[layer].geometry
            return max(*geometry.window, *geometry.stride) > 1, math.prod(layer.shape)

        if not node.is_shared or not is_tensor(node):
            return None
        layers = (user for user in node.users if user in self.gains and user.inputs[0] is node)
        return min(filter(can_move_up, layers), key=cost, default=None)

    def normalization(self, node: Node) -> Form | None:
        """The form of `node`, if it scales a tensor whose moments are taken."""
        form = self.forms.get(node)
        is_one = form and form.base in self.counted and form.scales
        return form if form and is_one and node.dtype == form.base.dtype else None

    def epilogue(self, node: Node) -> Form | None:
        """The form of `node`, if its convolution can store it in place of the product."""
        form = self.forms.get(node)
        is_one = form and form.base not in self.counted and form.is_private
        return form if form and is_one and node.dtype == form.base.dtype else None
