"""Runs recipes that need each other's results, near program order and without recursion."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from jbn._src.fuse.graph import Node


class Recipe(NamedTuple):
    """`function(*args)`, once each `Need` in the pytree `args` is replaced by its result.

    It is traced under the layer name of `place`, or else under that of its own node.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    place: Node | None = None


@dataclasses.dataclass(frozen=True)
class Need:
    """The result of the recipe `plan(node, *details)`, which runs once however many need it."""

    plan: Callable[..., Recipe]
    node: Node
    details: tuple[Hashable, ...] = ()


def _in_order(needs: dict[Need, list[Need]]) -> list[Need]:
    order: dict[Need, None] = {}
    entered = set()
    stack = sorted(needs, key=lambda need: need.node.index)[::-1]
    while stack:
        need = stack[-1]
        missing = [other for other in needs[need] if other not in order]
        if missing:
            assert need not in entered, "a recipe needs its own result"
            entered.add(need)
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
    return list(order)


def results_of(roots: Sequence[Need]) -> list[Any]:
    recipes: dict[Need, Recipe] = {}
    needs: dict[Need, list[Need]] = {}
    waiting = list(roots)
    while waiting:
        if (need := waiting.pop()) not in recipes:
            recipes[need] = need.plan(need.node, *need.details)
            needs[need] = jax.tree.leaves(recipes[need].args)
            waiting += needs[need]

    readers = collections.Counter([*roots, *(need for each in needs.values() for need in each)])
    results: dict[Need, Any] = {}
    for need in _in_order(needs):
        function, args, place = recipes[need]
        with (place or need.node).context():
            results[need] = function(*jax.tree.map(results.__getitem__, args))
        for other in needs[need]:  # Outside jit, these hold memory.
            readers[other] -= 1
            if not readers[other]:
                del results[other]
    return [results[root] for root in roots]
