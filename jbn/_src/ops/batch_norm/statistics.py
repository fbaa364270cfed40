"""Combining statistics: across parts of a batch, and across training steps."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._src import checks
from jbn._src.ops.batch_norm import arguments
from jbn._src.results import Moments, RunningStats
from jbn._src.steps.moments import MomentSums, PivotedSums
from jbn._src.steps.reduce_map import Across

Variance = Literal["biased", "unbiased", "inv_std"]


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Returns the moments of two batches together, weighted by count. Either may be empty."""
    a = arguments.moments_of("a", a)
    return _merge(a, arguments.moments_of("b", b, a.mean.shape))


@jax.jit
def _merge(a: Moments, b: Moments) -> Moments:
    return MomentSums().merge([PivotedSums.of(a), PivotedSums.of(b)], Across()).moments()


def update_running(
    running: RunningStats,
    moments: Moments,
    *,
    decay: float | Array,
    variance: Variance = "biased",
    epsilon: float = 1e-5,
) -> RunningStats:
    """Returns `decay * running + (1 - decay) * moments`, in float32 or wider.

    A channel whose count is 0, or whose moments are not finite, keeps its old values.

    Args:
        running: The statistics so far.
        moments: Those of the latest batch.
        decay: In [0, 1], and may be traced. It is Flax's `momentum`, and 1 minus PyTorch's.
        variance: What is averaged. `"biased"` is the batch variance, as in Flax. `"unbiased"`
            scales it by `n / (n - 1)`, or by 1 when n is 1, as in PyTorch and cuDNN. `"inv_std"`
            averages `1 / sqrt(var + epsilon)` and stores the variance that gives that average.
        epsilon: Used by `"inv_std"` alone.
    """
    if not isinstance(running, RunningStats):
        raise TypeError(f"running must be a jbn.RunningStats, got {type(running).__name__}")
    batch = arguments.moments_of("moments", moments)
    old = RunningStats(
        checks.shaped_like("running.mean", running.mean, "moments.mean", batch.mean),
        checks.shaped_like("running.var", running.var, "moments.var", batch.var),
    )
    if not isinstance(decay, jax.core.Tracer):
        decay = checks.number("decay", decay, 0.0, 1.0)
    elif decay.ndim:
        raise ValueError(f"decay must be a scalar, got shape {decay.shape}")
    checks.one_of("variance", variance, ("biased", "unbiased", "inv_std"))
    epsilon = checks.number("epsilon", epsilon, low=0.0)
    # Taken here, `1 - decay` is exact for a Python number; from float32 0.9999 it is 2e-4 off.
    return _update(old, batch, (decay, 1 - decay), variance, epsilon)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _update(
    old: RunningStats, batch: Moments, weights: tuple[Any, Any], variance: Variance, epsilon: float
) -> RunningStats:
    dtype = checks.working_type(old.mean.dtype, old.var.dtype, batch.mean.dtype)
    old_mean, old_var, batch = jax.tree.map(lambda x: x.astype(dtype), (*old, batch))
    kept, taken = (jnp.asarray(weight, dtype) for weight in weights)

    def average(before: Array, now: Array) -> Array:
        return kept * before + taken * now

    if variance == "inv_std":
        inv_std = average(lax.rsqrt(old_var + epsilon), batch.inv_std(epsilon))
        var = jnp.maximum(inv_std**-2 - epsilon, 0)
    elif variance == "unbiased":
        var = average(old_var, batch.var * (batch.count / jnp.maximum(batch.count - 1, 1)))
    else:
        var = average(old_var, batch.var)
    usable = (batch.count > 0) & jnp.isfinite(batch.mean) & jnp.isfinite(batch.var)
    return RunningStats(
        jnp.where(usable, average(old_mean, batch.mean), old_mean), jnp.where(usable, var, old_var)
    )
