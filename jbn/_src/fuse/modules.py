"""Lets a traced function mutate the NNX modules that it is given, as `nnx.jit` does."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from jbn._src.autodiff import flatten

Thunk = Callable[[], Any]


def _nnx() -> Any:
    """Whoever has a module has imported NNX, so jbn never needs to."""
    return sys.modules.get("flax.nnx") if hasattr(sys.modules.get("flax.nnx"), "Module") else None


def mutation_errors() -> tuple[type[Exception], ...]:
    """What NNX raises when a traced function mutates a module that it closes over."""
    return (sys.modules["flax.errors"].TraceContextError,) if _nnx() else ()


def _is_mutable(value: Any) -> bool:
    return isinstance(value, _nnx().Pytree | _nnx().Variable)


def _split(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The modules in `tree`, and what gives it with others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_mutable)

    def rebuild(modules: list[Any]) -> Any:
        others = iter(modules)
        return jax.tree.unflatten(
            structure, (next(others) if _is_mutable(x) else x for x in leaves)
        )

    return list(filter(_is_mutable, leaves)), rebuild


def _unbound(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same call, with whatever `fn` binds among its arguments."""
    if type(fn) is functools.partial:
        return _unbound(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if isinstance(fn, types.MethodType):
        return fn.__func__, (fn.__self__, *args), kwargs
    return fn, args, kwargs


def _snapshot(module: Any) -> tuple[Any, list[Any]]:
    graph, state = _nnx().split(module)
    return graph, flatten(state)[0]


def _has_changed(module: Any, before: tuple[Any, list[Any]]) -> bool:
    graph, leaves = _snapshot(module)
    return graph != before[0] or list(map(id, leaves)) != list(map(id, before[1]))


def call(
    run: Callable[[Thunk], Any], fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`run(lambda: fn(*args, **kwargs))`, where `run` traces its argument."""
    nnx = _nnx()
    modules, with_modules = _split(_unbound(fn, args, kwargs)) if nnx else ([], None)
    if not modules or with_modules is None:
        return run(lambda: fn(*args, **kwargs))
    tag = object()
    graphs: list[Any] = []

    def on_copies() -> Any:
        with nnx.merge_context(tag, True) as context:
            copies = context.merge(graph, state)
        before = list(map(_snapshot, copies))
        fn, args, kwargs = with_modules(copies)
        returned, with_returned = _split(fn(*args, **kwargs))
        # An untouched module may belong to an outer trace, where it cannot be written to.
        changed = [m for m, old in zip(copies, before, strict=True) if _has_changed(m, old)]
        with nnx.split_context(tag) as context:
            new_graph, new_state = context.split((changed, returned))
        graphs.append(new_graph)
        return with_returned([_Returned(i) for i in range(len(returned))]), new_state

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graph, state = context.split(modules)
        result, new_state = run(on_copies)
        with nnx.merge_context(tag, False) as context:
            _, returned = context.merge(graphs[0], new_state)
    return jax.tree.map(lambda x: returned[x] if isinstance(x, _Returned) else x, result)


class _Returned(int):
    """Stands for a module among a function's results."""
