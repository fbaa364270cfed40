"""Batch normalization in float64: two passes for the statistics, autodiff for the gradients."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jbn._src.results import Gradients, Moments, RunningStats
from jbn.reference.activations import ActivationLike, activate
from jbn.reference.precision import as_float64

Axis = int | Sequence[int]
Groups = Sequence[Sequence[int]] | None


def moments(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Groups = None,
    implementation: str | None = None,
) -> Moments:
    """The mean, biased variance and count of each feature; `mean_low` is zero."""
    x = as_float64(x)
    features = _feature_axes(x, axis)
    others = tuple(i for i in range(x.ndim) if i not in features)
    counted = jnp.broadcast_to(True if mask is None else mask, x.shape)

    def total(values: ArrayLike) -> jax.Array:
        local = jnp.where(counted, values, 0.0).sum(others)
        return _sum_across(local, axis_name, axis_index_groups)

    x = jnp.where(counted, x, 0.0)
    count = total(jnp.ones_like(x))
    mean = _average(total(x), count)
    var = _average(total((x - _per_feature(mean, x, axis)) ** 2), count)
    return Moments(mean, var, count, jnp.zeros_like(mean))


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of two batches taken together, by the law of total variance."""
    count_a, count_b = as_float64(a.count), as_float64(b.count)
    count = count_a + count_b
    mean = _average(count_a * _whole_mean(a) + count_b * _whole_mean(b), count)
    spread_a, spread_b = (as_float64(m.var) + (_whole_mean(m) - mean) ** 2 for m in (a, b))
    var = _average(count_a * spread_a + count_b * spread_b, count)
    return Moments(mean, var, count, jnp.zeros_like(mean))


def batch_norm_infer(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """activation(scale * (x - mean) / sqrt(var + epsilon) + bias + residual)."""
    x = as_float64(x)
    y = (x - _per_feature(mean, x, axis)) / jnp.sqrt(_per_feature(var, x, axis) + epsilon)
    if scale is not None:
        y = y * _per_feature(scale, x, axis)
    if bias is not None:
        y = y + _per_feature(bias, x, axis)
    if residual is not None:
        y = y + as_float64(residual)
    return activate(activation, y)


def batch_norm_train(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Groups = None,
    implementation: str | None = None,
) -> tuple[jax.Array, Moments]:
    """`batch_norm_infer` with the batch's own moments, which are returned too."""
    x = as_float64(x)
    if mask is not None:
        x = jnp.where(jnp.broadcast_to(mask, x.shape) | jnp.isfinite(x), x, 0.0)
    batch = moments(
        x, axis=axis, mask=mask, axis_name=axis_name, axis_index_groups=axis_index_groups
    )
    y = batch_norm_infer(
        x,
        batch.mean,
        batch.var,
        scale,
        bias,
        axis=axis,
        epsilon=epsilon,
        activation=activation,
        residual=residual,
    )
    return y, batch


def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    moments: Moments | None = None,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Groups = None,
    implementation: str | None = None,
) -> Gradients:
    """`jax.vjp` of `batch_norm_train`'s output. Saved `moments` only spare work, so go unused."""

    def output(x: jax.Array, scale: jax.Array, bias: jax.Array, residual: jax.Array) -> jax.Array:
        return batch_norm_train(
            x,
            scale,
            bias,
            axis=axis,
            epsilon=epsilon,
            activation=activation,
            residual=residual,
            mask=mask,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
        )[0]

    _, pull_back = jax.vjp(output, *jax.tree.map(as_float64, (x, scale, bias, residual)))
    return Gradients(*pull_back(as_float64(dy)))


def update_running(
    running: RunningStats,
    moments: Moments,
    *,
    decay: ArrayLike,
    variance: str = "biased",
    epsilon: float = 1e-5,
) -> RunningStats:
    """decay * old + (1 - decay) * new, in the channels that counted something finite."""
    old_mean, old_var = as_float64(running.mean), as_float64(running.var)
    mean, var, count = _whole_mean(moments), as_float64(moments.var), as_float64(moments.count)
    kept = as_float64(decay)

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        return kept * old + (1 - kept) * new

    match variance:
        case "biased":
            new_var = blend(old_var, var)
        case "unbiased":
            new_var = blend(old_var, var * count / jnp.where(count > 1, count - 1, 1))
        case "inv_std":
            new_var = blend((old_var + epsilon) ** -0.5, (var + epsilon) ** -0.5) ** -2 - epsilon
        case _:
            raise ValueError(f"variance is {variance!r}; expected biased, unbiased or inv_std")
    usable = (count > 0) & jnp.isfinite(mean) & jnp.isfinite(var)
    return RunningStats(
        jnp.where(usable, blend(old_mean, mean), old_mean), jnp.where(usable, new_var, old_var)
    )


def _feature_axes(x: jax.Array, axis: Axis) -> list[int]:
    return [int(i) % x.ndim for i in np.atleast_1d(axis)]


def _per_feature(values: ArrayLike, x: jax.Array, axis: Axis) -> jax.Array:
    """One value per feature, shaped to broadcast against `x`."""
    features = _feature_axes(x, axis)
    return as_float64(values).reshape([n if i in features else 1 for i, n in enumerate(x.shape)])


def _average(total: jax.Array, count: jax.Array) -> jax.Array:
    return total / jnp.where(count > 0, count, 1)


def _whole_mean(batch: Moments) -> jax.Array:
    return as_float64(batch.mean) + as_float64(batch.mean_low)


def _sum_across(local: jax.Array, axis_name: Hashable | None, groups: Groups) -> jax.Array:
    if axis_name is None:
        return local
    if groups is None:
        return lax.psum(local, axis_name)
    # psum's own groups are not implemented for every kind of named axis.
    members = np.asarray(groups)
    group_of = np.argsort(members.ravel()) // members.shape[1]
    peers = jnp.asarray(members[group_of])[lax.axis_index(axis_name)]
    return lax.all_gather(local, axis_name)[peers].sum(0)
