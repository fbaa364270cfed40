"""Per-channel arithmetic: a form's terms, a statistic's value and a batch norm's gain."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbn._src.fuse.forms import Form
from jbn._src.fuse.graph import Node, bind
from jbn._src.fuse.statistics import Statistic
from jbn._src.fuse.values import FLOAT32, Term, is_tensor, scalar
from jbn._src.ops.batch_norm.collectives import merge_across
from jbn._src.ops.fused.training import shifted
from jbn._src.results import Moments
from jbn._src.steps.batch_norm import Terms

# What may stand between the moments and the gain. None of it has an effect or names a mesh, so it
# can run again on each device's part of a batch.
_ARITHMETIC = frozenset(
    """abs add broadcast_in_dim clamp convert_element_type copy div eq exp ge gt integer_pow le log
    lt max min mul ne neg pmax pmin pow psum psum_invariant pvary reduce_max reduce_min reduce_sum
    reshape rsqrt select_n sqrt square squeeze stop_gradient sub transpose""".split()  # noqa: SIM905
)
_LONGEST_GAIN = 64


def channels(value: Any, size: int) -> Array:
    """One float32 for each channel, from an array of `size` values or of one."""
    return jnp.broadcast_to(jnp.asarray(value).astype(FLOAT32).reshape(-1), (size,))


def total(terms: Sequence[Term], values: Sequence[Any], size: int, sign: int = 1) -> Array:
    """The sum of `terms` times `sign`, where they have these values."""
    parts = [channels(value, size) for value in values]
    parts = [-v if t.is_inverse == (sign > 0) else v for t, v in zip(terms, parts, strict=True)]
    return functools.reduce(operator.add, parts) if parts else jnp.zeros(size, FLOAT32)


def product(terms: Sequence[Term], values: Sequence[Any], size: int) -> Array:
    parts = [channels(value, size) for value in values]
    parts = [1 / v if term.is_inverse else v for term, v in zip(terms, parts, strict=True)]
    return functools.reduce(operator.mul, parts) if parts else jnp.ones(size, FLOAT32)


def terms_of(form: Form, shifts: list[Any], scales: list[Any], offsets: list[Any]) -> Terms:
    size = form.base.shape[form.axis]
    center, gain = total(form.shifts, shifts, size, -1), product(form.scales, scales, size)
    return Terms(center, gain, total(form.offsets, offsets, size))


def moments_of(statistic: Statistic, batch: Moments, shifts: Sequence[Any]) -> Moments:
    """What `statistic` is read from, given its base's moments. Each device has its own shifts."""
    if shifts:
        batch = shifted(batch, total(statistic.of.shifts, shifts, len(batch.mean)))
    return merge_across(batch, statistic.devices) if statistic.devices else batch


def value_of(node: Node, statistic: Statistic, batch: Moments) -> Array:
    value = batch.mean if statistic.moment == "mean" else batch.var
    if statistic.moment == "mean square":
        value += batch.mean * batch.mean
    if not math.isclose(statistic.factor, 1, rel_tol=1e-12):
        value *= statistic.factor
    return value.astype(node.dtype).reshape(node.shape)


class Textbook(NamedTuple):
    """A gain that is `scale * rsqrt(var + epsilon)`."""

    var: Node
    scale: Node
    epsilon: float


def textbook(form: Form) -> Textbook | None:
    if len(form.scales) != 1 or form.scales[0].is_inverse:
        return None
    gain = form.scales[0].node
    if gain.op != "mul" or any(node.dtype != FLOAT32 for node in (gain, *gain.inputs)):
        return None
    for root, scale in (gain.inputs, gain.inputs[::-1]):
        if root.op == "rsqrt" and root.inputs[0].op == "add":
            var, epsilon = root.inputs[0].inputs[0], scalar(root.inputs[0].inputs[1])
            if epsilon is not None and 0 <= epsilon < math.inf:
                return Textbook(var, scale, epsilon)
    return None


@dataclasses.dataclass(frozen=True)
class Gain:
    """The program's own way from a convolution's moments to the product of `scales`.

    Attributes:
        steps: The nodes that depend on the moments, in program order.
        leaves: What else they read. It can all be computed before the convolution.
    """

    scales: tuple[Term, ...]
    steps: Sequence[Node]
    leaves: Sequence[Node]
    statistics: Mapping[Node, Statistic]

    def __call__(self, batch: Moments, leaves: Sequence[Any]) -> Array:
        found = dict(zip(self.leaves, leaves, strict=True))
        for node in self.steps:
            if statistic := self.statistics.get(node):
                shifts = [found[term.node] for term in statistic.of.shifts]
                found[node] = value_of(node, statistic, moments_of(statistic, batch, shifts))
                continue
            whole = {name: None for name in ("sharding", "out_sharding") if name in node.params}
            equation = node.equation.replace(params=node.params | whole)
            result = bind(equation, *(found[x] for x in node.inputs))
            found[node] = result[0] if equation.primitive.multiple_results else result
        return product(self.scales, [found[term.node] for term in self.scales], len(batch.mean))


def gain_of(
    form: Form, statistics: Mapping[Node, Statistic], ready: Mapping[Node, int]
) -> Gain | None:
    """The gain of `form`, if nothing but its base's moments keeps it from being known before.

    `ready` gives the last place in the program that a node has to wait for.
    """
    seen: dict[Node, bool] = {}  # Whether each is a leaf.
    own, waiting = {}, [term.node for term in form.scales]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen[node] = ready.get(node, -1) < form.base.index
        statistic = statistics.get(node)
        if seen[node]:
            continue
        if statistic and statistic.of.base is form.base:
            own[node] = statistic
            waiting += [term.node for term in statistic.of.shifts]
        elif node.op in _ARITHMETIC and not is_tensor(node) and len(seen) < _LONGEST_GAIN:
            waiting += node.inputs
        else:
            return None
    steps = sorted((node for node in seen if not seen[node]), key=lambda node: node.index)
    return Gain(form.scales, steps, [node for node in seen if seen[node]], own)
