"""Checks of values and gradients against `jbn.reference`, for jbn's tests and for yours.

    from jbn import reference

    def block(ops, x, scale):
        return ops.batch_norm_train(x, scale, activation="silu")

    assert_matches_reference(partial(block, jbn), partial(block, reference), x, scale)

Inside `with interpret_kernels():`, `implementation="mosaic"` runs the GPU kernels on a CPU.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jbn._src.dispatch import interpret_kernels
from jbn._src.results import Moments

__all__ = [
    "TOLERANCES",
    "assert_close",
    "assert_matches_reference",
    "chain_tolerance",
    "interpret_kernels",
    "relative_error",
    "tolerance_for",
]

TOLERANCES: Mapping[str, float] = MappingProxyType(
    {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 6e-3}
)
"""The relative L2 error that jbn allows itself, away from kinks and from results that cancel."""


def tolerance_for(*dtypes: DTypeLike) -> float:
    """The tolerance of the coarsest of `dtypes`. Integers and booleans must be exact."""
    floats = [jnp.dtype(dtype).name for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max((TOLERANCES[name] for name in floats), default=0.0)


def chain_tolerance(dtype: DTypeLike, layers: int, *, gradients: bool = False) -> float:
    """The tolerance of a chain of fused layers, whose roundings to `dtype` add in squares."""
    roundings = (3 * layers + 1) * (2 if gradients else 1)
    bound = float(jnp.finfo(dtype).eps) / 2 * roundings**0.5
    return bound if jnp.dtype(dtype).itemsize == 2 else max(bound, tolerance_for(dtype))


def relative_error(actual: ArrayLike, expected: ArrayLike, *, equal_nan: bool = False) -> float:
    """|actual - expected| / |expected| in the L2 norm. Never NaN, so safe to compare either way.

    The error is infinite if anything differs from an all-zero `expected`, if an infinity is not
    matched, or if either side holds a NaN; with `equal_nan`, only if a NaN is not matched.
    """
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != wanted.shape:
        raise ValueError(f"actual has shape {got.shape}, expected has shape {wanted.shape}")
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=equal_nan):
        return np.inf
    got, wanted = got[finite], wanted[finite]
    unit = np.abs(wanted).max(initial=0.0)  # Keeps the squares within float64's range.
    if unit == 0:
        return np.inf if got.any() else 0.0
    return float(np.linalg.norm((got - wanted) / unit) / np.linalg.norm(wanted / unit))


def assert_close(
    actual: Any,
    expected: Any,
    *,
    tolerance: float | None = None,
    equal_nan: bool = False,
    name: str = "value",
) -> None:
    """Asserts that each array in `actual` is within a `relative_error` of its counterpart.

    Args:
        actual: An array or a pytree of them. `Moments` are compared by `mean + mean_low`.
        expected: The same structure and shapes, in any types. Lists may stand for arrays.
        tolerance: The largest error allowed; by default that of each actual array's type.
        equal_nan: Whether NaN may stand in the same places on both sides.
        name: What a failure calls `actual`.
    """

    def check(path: Any, got: Any, wanted: Any) -> None:
        label = name + jax.tree_util.keystr(path)
        if got is None or wanted is None:
            if got is not wanted:
                raise AssertionError(f"{label} is {got}, expected {wanted}")
            return
        if np.shape(got) != np.shape(wanted):
            raise AssertionError(f"{label} has shape {np.shape(got)}, expected {np.shape(wanted)}")
        bound = tolerance_for(np.asarray(got).dtype) if tolerance is None else tolerance
        error = relative_error(got, wanted, equal_nan=equal_nan)
        if error > bound:
            raise AssertionError(
                f"{label} has a relative error of {error:.3g}, above {bound:.3g}; "
                + _largest_difference(got, wanted)
            )

    both = [_map_moments(_round_mean_once, tree) for tree in (actual, expected)]
    jax.tree.map_with_path(check, *both, is_leaf=lambda node: node is None)


def assert_matches_reference(
    fn: Callable[..., Any],
    reference_fn: Callable[..., Any],
    *args: Any,
    gradients: bool = True,
    jit: bool = True,
    tolerance: float | None = None,
    seed: int = 0,
) -> Any:
    """Asserts that `fn(*args)` and its gradients are close to those of `reference_fn`.

    `fn` runs in 64-bit mode only if an argument is a float64 array. `reference_fn` runs in 64-bit
    mode on the CPU, on the same values widened to float64. Both pull back the same random
    cotangents: a sum of outputs, or of their squares, has almost no gradient through a batch norm.

    Args:
        fn: The function under test; it returns a pytree of float arrays.
        reference_fn: The same computation in terms of `jbn.reference`.
        *args: Pytrees of arrays. Every float array is differentiated.
        gradients: False compares values only.
        jit: False runs `fn` eagerly.
        tolerance: The largest relative error allowed. By default a value is held to that of its
            type, and a gradient to the coarsest of its own type and the outputs'.
        seed: Seeds the cotangents.

    Returns:
        What `fn` returned, for further checks.
    """
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(args))
    with jax.enable_x64(wide):
        args = jax.tree.map(jnp.asarray, args)
        cotangents = _random_cotangents(jax.eval_shape(fn, *args), seed) if gradients else None
        run = functools.partial(_value_and_gradients, fn)
        value, grads = (jax.jit(run) if jit else run)(args, cotangents)
        jax.block_until_ready((value, grads))

    with jax.enable_x64(True), _on_cpu():
        run = functools.partial(_value_and_gradients, reference_fn)
        expected, expected_grads = jax.jit(run)(*jax.tree.map(_widen, (args, cotangents)))

    assert_close(value, expected, tolerance=tolerance)
    output_types = [leaf.dtype for leaf in jax.tree.leaves(value)]
    for label, grad in grads.items():
        bound = tolerance_for(grad.dtype, *output_types) if tolerance is None else tolerance
        assert_close(grad, expected_grads[label], tolerance=bound, name=f"gradient of {label}")
    return value


def _largest_difference(actual: ArrayLike, expected: ArrayLike) -> str:
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.where(got == wanted, 0, np.abs(got - wanted))
    at = np.unravel_index(gaps.argmax(), gaps.shape)
    return f"the worst element, {[int(i) for i in at]}, is {got[at]}, expected {wanted[at]}"


def _value_and_gradients(
    fn: Callable[..., Any], args: tuple[Any, ...], cotangents: Any
) -> tuple[Any, dict[str, jax.Array]]:
    if cotangents is None:
        return fn(*args), {}
    value, pull_back = jax.vjp(fn, *args)
    grads = jax.tree.leaves_with_path(pull_back(cotangents))
    return value, {f"args{jax.tree_util.keystr(path)}": g for path, g in grads if _is_float(g)}


def _random_cotangents(outputs: Any, seed: int) -> Any:
    rng = np.random.default_rng([seed, 1])  # Not the stream that made the caller's inputs.
    drawn = jax.tree.map(lambda out: rng.standard_normal(out.shape).astype(out.dtype), outputs)
    # Only the sum of the mean's two parts is defined.
    return _map_moments(lambda moments: moments._replace(mean_low=moments.mean), drawn)


def _round_mean_once(moments: Moments) -> Moments:
    mean = np.asarray(moments.mean)
    whole = mean.astype(np.float64) + np.asarray(moments.mean_low, np.float64)
    return Moments(whole.astype(mean.dtype), moments.var, moments.count)  # type: ignore[arg-type]


def _map_moments(change: Callable[[Moments], Moments], tree: Any) -> Any:
    def is_moments(node: Any) -> bool:
        return isinstance(node, Moments)

    return jax.tree.map(lambda n: change(n) if is_moments(n) else n, tree, is_leaf=is_moments)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _widen(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64 if _is_float(array) else None)


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    try:
        return jax.default_device(jax.devices("cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS left the CPU out.
        return contextlib.nullcontext()
