"""Finds the values that are per-channel moments of a tensor, however the program spells them."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from jbn._src import checks
from jbn._src.fuse.graph import LOOK_BACK, Node, is_reshape
from jbn._src.fuse.values import (
    CAST,
    FLOAT32,
    Term,
    is_float,
    is_tensor,
    long_axes,
    per_channel,
    scalar,
    unwidened,
)
from jbn._src.ops.batch_norm.arguments import Devices, devices_of

_ROUNDING = 2e-7  # A count above 2**24 is rounded to float32 before the program divides by it.


class Shifted(NamedTuple):
    """`base` plus terms that vary along `axis`, or along none."""

    base: Node
    shifts: tuple[Term, ...] = ()
    axis: int | None = None


class Statistic(NamedTuple):
    """`factor` times a moment of `of`, over `devices` and over all but the `kept` axes.

    `kept` has an axis of the base for each axis of the value that is longer than 1.
    """

    of: Shifted
    moment: Literal["mean", "mean square", "variance"]
    kept: tuple[int, ...]
    factor: float = 1.0
    devices: Devices | None = None

    @property
    def axis(self) -> int | None:
        """The channel axis, once all the others are reduced."""
        is_channel = len(self.kept) == 1 and self.kept[0] in (1, len(self.of.base.shape) - 1)
        return self.kept[0] if is_channel and self.of.axis in (None, self.kept[0]) else None


# One statistic, or several stacked along a first axis so that they share an all-reduce.
Rows = tuple[Statistic, ...]


def _shifted(node: Node) -> Shifted:
    found = Shifted(unwidened(node))
    for _ in range(LOOK_BACK // 2):
        step = per_channel(found.base) if found.base.op in ("add", "sub") else None
        if step is None or len({found.axis, step.axis} - {None}) > 1:
            break
        axis = found.axis if step.axis is None else step.axis
        found = Shifted(unwidened(step.tensor), (step.term, *found.shifts), axis)
    return found


def _root(node: Node) -> Node | None:
    """What `node` is the square of."""
    if node.op == "square" or (node.op == "integer_pow" and node.params["y"] == 2):
        return node.inputs[0]
    if node.op == "pow" and scalar(node.inputs[1]) == 2 and node.inputs[0].aval == node.aval:
        return node.inputs[0]
    if node.op == "mul" and all(x.aval == node.aval for x in node.inputs):
        first, second = node.inputs
        if first is second or (is_tensor(first) and _shifted(first) == _shifted(second)):
            return first
    return None


def _scaled(rows: Rows, factor: float) -> Rows:
    rows = tuple(row._replace(factor=row.factor * factor) for row in rows)
    return rows if all(1e-30 < abs(row.factor) < 1e30 for row in rows) else ()


def _summed(node: Node, rows: Rows) -> Rows:
    (x,), axes, groups = node.inputs, node.params["axes"], node.params.get("axis_index_groups")
    positions = [axis for axis in axes if checks.is_integer(axis)]
    if not positions and axes and rows and not rows[0].devices:
        devices = devices_of(tuple(axes), groups)
        if devices is None or len(set(map(devices.group_of.count, devices.group_of))) > 1:
            return ()
        merged = tuple(row._replace(devices=devices) for row in rows)
        is_linear = all(row.moment != "variance" and not row.devices for row in rows)
        return _scaled(merged, devices.group_of.count(0)) if is_linear else ()
    if len(positions) != len(axes) or groups:  # vmap leaves a psum over positions.
        return ()
    if not rows and is_tensor(x):
        rows = (Statistic(_shifted(x), "mean", long_axes(x)),)
    if len(rows) != 1 or rows[0].moment == "variance":
        return ()
    pairs = zip(long_axes(x), rows[0].kept, strict=True)
    kept = tuple(axis for own, axis in pairs if own not in positions)
    return _scaled((rows[0]._replace(kept=kept),), math.prod(x.shape[i] for i in positions))


def _variance(node: Node, found: dict[Node, Rows]) -> Rows:
    """`mean(x * x) - mean(x) ** 2`, which jbn's moments give with nothing to cancel."""
    first, second = node.inputs
    root = _root(second)
    if root is None or first.shape != second.shape:
        return ()
    rows = found.get(first, ()), found.get(root, ())
    if [[row.moment for row in side] for side in rows] != [["mean square"], ["mean"]]:
        return ()
    (square,), (mean,) = rows
    is_alike = (square.of, square.kept, square.devices) == (mean.of, mean.kept, mean.devices)
    if is_alike and all(math.isclose(s.factor, 1, rel_tol=_ROUNDING) for s in (square, mean)):
        return (square._replace(moment="variance", factor=1.0),)
    return ()


def _stacked(node: Node, found: dict[Node, Rows]) -> Rows:
    parts = [found.get(x, ()) for x in node.inputs]
    is_first = node.params["axis" if node.op == "stack" else "dimension"] == 0
    if is_first and node.shape[0] == len(parts) and all(len(part) == 1 for part in parts):
        return tuple(part[0] for part in parts)
    return ()


def _row(node: Node, rows: Rows) -> Rows:
    is_one = node.shape == (1, *node.inputs[0].shape[1:]) and len(rows) > 1
    return (rows[node.params["start_indices"][0]],) if is_one else ()


def _moved(node: Node, row: Statistic) -> Rows:
    """Through a transposition, or a reshape that only adds or drops axes of size 1."""
    x = node.inputs[0]
    if node.op == "transpose":
        kept = dict(zip(long_axes(x), row.kept, strict=True))
        return (row._replace(kept=tuple(kept[i] for i in node.params["permutation"] if i in kept)),)
    before, after = ([n.shape[axis] for axis in long_axes(n)] for n in (x, node))
    return (row,) if is_reshape(node) and before == after else ()


def _rows(node: Node, found: dict[Node, Rows]) -> Rows:
    x = node.inputs[0]
    if node.op == "item" and x.op == "unstack" and x.params["axis"] == 0:
        rows = found.get(x.inputs[0], ())
        return (rows[node.value],) if len(rows) > 1 else ()
    rows = found.get(x, ())
    if root := _root(node):
        is_data = is_tensor(root) and root not in found
        return (Statistic(_shifted(root), "mean square", long_axes(root)),) if is_data else ()
    if node.op in ("reduce_sum", "psum", "psum_invariant") and len(node.inputs) == 1:
        return _summed(node, rows)
    if node.op == "mul" and not rows and scalar(x) is not None:
        return _times(node, found.get(node.inputs[1], ()), node.inputs[1], x)
    if not rows:
        return ()
    if node.op in ("mul", "div"):
        return _times(node, rows, x, node.inputs[1])
    if node.op == CAST:  # Any other cast rounds on purpose.
        return rows if all(node.dtype in (FLOAT32, row.of.base.dtype) for row in rows) else ()
    if node.op == "sub":
        return _variance(node, found)
    if node.op in ("stack", "concatenate"):
        return _stacked(node, found)
    if node.op == "slice":
        return _row(node, rows)
    return _moved(node, rows[0]) if len(rows) == 1 else ()


def _times(node: Node, rows: Rows, x: Node, other: Node) -> Rows:
    number = scalar(other)
    if not number or x.shape != node.shape:
        return ()
    return _scaled(rows, number if node.op == "mul" else 1 / number)


def find_statistics(nodes: Iterable[Node]) -> dict[Node, Statistic]:
    """Those of `nodes` that hold one moment for each channel."""
    found: dict[Node, Rows] = {}
    for node in nodes:
        if node.inputs and is_float(node) and (rows := _rows(node, found)):
            found[node] = rows
    return {node: row for node, (row, *rest) in found.items() if not rest and row.axis is not None}
