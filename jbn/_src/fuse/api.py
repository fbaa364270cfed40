"""`jbn.fuse`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jbn._src.autodiff import flatten
from jbn._src.fuse import interpreter, modules, notes
from jbn._src.fuse.values import FLOAT32, HALVES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _UntraceableError(Exception):
    """The function works on its own, perhaps, but not when it is traced."""


def _half_type(dtype: DTypeLike | None) -> np.dtype | None:
    expected = f"dtype must be None, bfloat16, float16 or float32, got {dtype!r}"
    try:
        found = FLOAT32 if dtype is None else jnp.dtype(dtype)
    except TypeError as error:
        raise TypeError(expected) from error
    if found not in (FLOAT32, *HALVES):
        raise ValueError(expected)
    return None if found == FLOAT32 else found


def _run(dtype: np.dtype | None, thunk: modules.Thunk) -> Any:
    """The arguments are closed over, so those that are not arrays stay as they are."""
    traced = []

    def arrays() -> list[jax.Array]:
        traced.append(flatten(thunk()))
        return [leaf for leaf in traced[0][0] if isinstance(leaf, jax.core.Tracer)]

    try:
        jaxpr = jax.make_jaxpr(arrays)()
    except _NEEDS_VALUES as error:
        raise _UntraceableError("it needs the values of its arrays in Python") from error
    except modules.mutation_errors() as error:
        raise _UntraceableError("it mutates an NNX module that is not an argument") from error
    leaves, structure = traced[0]
    results = map(jnp.asarray, interpreter.evaluate(jaxpr, (), dtype))
    return structure.unflatten(
        next(results) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves
    )


def fuse(
    fn: Callable[Arguments, Result], *, dtype: DTypeLike | None = None
) -> Callable[Arguments, Result]:
    """Returns `fn`, with its convolutions, batch norms and activations run by jbn.

    The result takes and returns what `fn` does, equal up to rounding and with the same derivatives.
    What jbn does not understand runs unchanged, and `jbn.explain` lists it. Use it inside
    `jax.grad` and `jax.jit`:

        step = jax.jit(jax.grad(jbn.fuse(loss)))

    Args:
        fn: A function of any arguments, with no side effects but JAX's own. It may also mutate the
            NNX modules that it is given.
        dtype: `jnp.bfloat16` or `jnp.float16` runs float32 convolutions, and the tensors between
            them, in that type. Parameters, statistics, their gradients and the results keep theirs.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    run = functools.partial(_run, _half_type(dtype))

    @functools.wraps(fn, updated=())  # The attributes of a module would go stale in a copy.
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return modules.call(run, fn, args, kwargs)
        except _UntraceableError as error:
            reason = str(error)
        result = fn(*args, **kwargs)
        name = getattr(fn, "__name__", type(fn).__name__)
        notes.record_function(name, reason)
        warnings.warn(f"jbn.fuse runs {name} unchanged, because {reason}.", stacklevel=2)
        return result

    return fused
