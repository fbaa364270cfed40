"""The public batch normalization functions."""

import functools
from collections.abc import Callable, Hashable

import jax
from jax import Array
from jax.typing import ArrayLike

from jbn import activations
from jbn._src import checks
from jbn._src.dispatch import Caller, Implementation
from jbn._src.ops.batch_norm import arguments, rules
from jbn._src.ops.batch_norm.arguments import Axis, Groups, Options
from jbn._src.results import Gradients, Moments
from jbn._src.steps.batch_norm import Statistics
from jbn.activations import ActivationLike


def _options(
    operation: str,
    x: Array,
    axis: Axis,
    implementation: Implementation,
    epsilon: float = 0.0,
    activation: ActivationLike = None,
    axis_name: Hashable = None,
    groups: Groups = None,
) -> tuple[Options, Callable[[Array], Array]]:
    """Returns the checked options, and what remains of the activation to apply afterwards."""
    fused, after = activations.resolve(activation)
    finish = functools.partial(activations.apply_unfused, after)
    view, devices = arguments.view_of(x, axis), arguments.devices_of(axis_name, groups)
    caller = Caller.of(operation, implementation)
    return Options(caller, view, epsilon, fused, bool(after), devices), finish


def moments(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    axis_name: Hashable = None,
    axis_index_groups: Groups = None,
    implementation: Implementation = None,
) -> Moments:
    """Returns the mean, biased variance and count of each channel of `x`.

    The arguments are those of `batch_norm_train`. A channel with nothing to count has mean,
    variance and count 0.
    """
    x = checks.float_array("x", x)
    options, _ = _options(
        "moments", x, axis, implementation, axis_name=axis_name, groups=axis_index_groups
    )
    return rules.moments(options, arguments.tensors_of(x, mask=mask))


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
    axis_name: Hashable = None,
    axis_index_groups: Groups = None,
    implementation: Implementation = None,
) -> tuple[Array, Moments]:
    """Normalizes `x` with the statistics of the batch itself.

    `y = activation(scale * (x - mean) / sqrt(var + epsilon) + bias + residual)`

    Args:
        x: A float array of rank 2 or more.
        scale: Per channel, in the feature axes' shape or its broadcast form. `None` means 1.
        bias: Shaped like `scale`. `None` means 0.
        axis: The feature axes: `-1` for NHWC, `1` for NCHW, `(1, 2, 3)` for statistics per
            activation. Statistics are taken over all the others.
        epsilon: A non-negative Python number, added to the variance.
        activation: An instance or a name from `jbn.activations`, or an elementwise function.
        residual: Added before the activation. It has exactly the shape of `x`.
        mask: Boolean, broadcasting to `x`: what enters the statistics. Masked positions are still
            normalized, with a value that is not finite read as zero.
        axis_name: A `vmap` or `shard_map` axis to merge statistics over, weighted by count.
        axis_index_groups: Lists of indices along that axis; each list merges on its own.
        implementation: `None` picks the fastest path, `"xla"` plain `jax.numpy`, and `"mosaic"`
            the GPU kernels or an error that says why they cannot run.

    Returns:
        `y`, in the type of `x`, and the batch's `Moments`. Gradients flow back from both.
    """
    x = checks.float_array("x", x)
    options, finish = _options(
        "batch_norm_train",
        x,
        axis,
        implementation,
        epsilon,
        activation,
        axis_name,
        axis_index_groups,
    )
    tensors = arguments.tensors_of(x, residual, mask)
    y, batch = rules.train(options, tensors, arguments.parameters_of(options.view, scale, bias))
    return finish(y), batch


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
    implementation: Implementation = None,
) -> Array:
    """Normalizes `x` with a given `mean` and `var`, shaped like `scale`.

    The formula and the other arguments are those of `batch_norm_train`. Gradients reach `mean` and
    `var` too.
    """
    x = checks.float_array("x", x)
    options, finish = _options("batch_norm_infer", x, axis, implementation, epsilon, activation)
    mean = arguments.per_channel(options.view, "mean", mean)
    var = arguments.per_channel(options.view, "var", var)
    vectors = Statistics(mean, var), arguments.parameters_of(options.view, scale, bias)
    return finish(rules.infer(options, arguments.tensors_of(x, residual), vectors))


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
    axis_name: Hashable = None,
    axis_index_groups: Groups = None,
    implementation: Implementation = None,
) -> Gradients:
    """Returns what `jax.vjp` of `batch_norm_train(...)[0]` gives for the cotangent `dy`.

    Args:
        dy: The gradient of `y`, in the shape of `x`.
        moments: What `batch_norm_train` returned for the same arguments. `None` recomputes them.

    The other arguments are those of `batch_norm_train`.

    Returns:
        `Gradients`, each in its input's shape and type, and `None` where the input was `None`.
    """
    x = checks.float_array("x", x)
    dy = checks.shaped_like("dy", dy, "x", x)
    options, finish = _options(
        "batch_norm_backward",
        x,
        axis,
        implementation,
        epsilon,
        activation,
        axis_name,
        axis_index_groups,
    )
    tensors = arguments.tensors_of(x, residual, mask)
    parameters = arguments.parameters_of(options.view, scale, bias)
    if moments is None:
        batch = rules.moments(options, tensors)
    else:
        batch = arguments.moments_of("moments", moments, options.view.feature_shape)
    if options.unfused:
        before = rules.infer(options, tensors, (Statistics.of(batch), parameters))
        (dy,) = jax.vjp(finish, before)[1](dy.astype(x.dtype))
    return rules.train_backward(options, dy, tensors, parameters, batch)
