"""The public fused layers."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jbn import activations
from jbn._src import checks, sharding
from jbn._src.dispatch import Implementation
from jbn._src.ops.batch_norm import arguments as norms
from jbn._src.ops.batch_norm import rules as norm_rules
from jbn._src.ops.batch_norm.arguments import Groups, Options
from jbn._src.ops.convolution import arguments as convolutions
from jbn._src.ops.convolution import rules as convolution_rules
from jbn._src.ops.convolution.arguments import GeometryArguments, Padding, Sizes
from jbn._src.ops.fused import training
from jbn._src.ops.fused.inference import Inference, infer
from jbn._src.ops.fused.link import counts_in_kernel
from jbn._src.ops.pending import Pending, finished
from jbn._src.steps.batch_norm import coefficients
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.sweep import Values
from jbn._src.steps.view import View
from jbn.activations import ActivationLike


def _vectors(geometry: Geometry, **given: ArrayLike | None) -> Values:
    """Those that are not `None`, with one value for each output channel."""
    shape, axis = geometry.output_shape, geometry.channel_axis
    return {
        name: convolutions.vector_of(name, value, shape, axis)
        for name, value in given.items()
        if value is not None
    }


def _statistics(
    geometry: Geometry, mean: ArrayLike, var: ArrayLike, **optional: ArrayLike | None
) -> Values:
    """As `_vectors`, with two that must be given."""
    mean, var = checks.float_array("mean", mean), checks.float_array("var", var)
    return _vectors(geometry, mean=mean, var=var, **optional)


def _pending(name: str, value: ArrayLike | Pending) -> Pending:
    if not isinstance(value, Pending):
        return Pending.of(checks.float_array(name, value))
    checks.float_array(name, value.tensors["x"])
    return value if all(v.ndim == 1 for v in value.terms.values()) else Pending.of(value.value())


def _less_conv_bias(vectors: Values) -> Values:
    """Takes `conv_bias` from `mean`, where the two cancel before anything else is rounded."""
    if "conv_bias" not in vectors:
        return vectors
    rest = dict(vectors)
    mean, conv_bias = rest["mean"], rest.pop("conv_bias")
    wide = checks.working_type(mean.dtype, conv_bias.dtype)
    return rest | {"mean": mean.astype(wide) - conv_bias.astype(wide)}


def conv_batch_norm_train(
    x: ArrayLike | Pending,
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    conv_bias: ArrayLike | None = None,
    defer: bool = False,
    return_input: bool = False,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: lax.PrecisionLike = None,
    epsilon: float = 1e-5,
    activation: ActivationLike = None,
    residual: ArrayLike | Pending | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable = None,
    axis_index_groups: Groups = None,
    implementation: Implementation = None,
) -> tuple[Any, ...]:
    """`batch_norm_train(conv(x, kernel, conv_bias), scale, bias)`, in fewer passes over memory.

    Args:
        x: An array, or the `Pending` output of another layer. So may `residual` be.
        conv_bias: Is added to the convolution. It moves the returned mean, and nothing else.
        defer: Return `y` as a `Pending`, for the next layer to finish as it loads it.
        return_input: Also return `x` as an array. A skip path should start from that one: it is
            computed once, and its gradient is added inside this layer's kernel.

    The other arguments are those of `conv` and `batch_norm_train`. The layout gives the feature
    axis, and `mask` broadcasts to the output.

    Returns:
        `(y, moments)`, or with `return_input`, `(y, moments, x)`.
    """
    x, kernel = _pending("x", x), checks.float_array("kernel", kernel)
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(x.shape, kernel.shape)
    parameters = _vectors(geometry, scale=scale, bias=bias, conv_bias=conv_bias)
    shift = parameters.pop("conv_bias", None)
    if residual is not None:
        residual = _pending("residual", residual)
        convolutions.like_output("residual", residual.tensors["x"], geometry)
    fused, after = activations.resolve(activation)
    view = View(geometry.output_shape, (geometry.channel_axis,))
    devices = norms.devices_of(axis_name, axis_index_groups)
    operation = "conv_batch_norm_train"
    options = Options(operation, view, implementation, epsilon, fused, bool(after), devices)
    if x.axis % x.ndim != geometry.channel_axis:
        x = Pending.of(x.value())

    fuses = defer or x.terms or counts_in_kernel(geometry, x.tensors["x"], implementation)
    if fuses and mask is None and not sharding.splits_examples(x.tensors["x"]):
        y, batch, x_value = training.train(
            options, geometry, bool(return_input), x, kernel, parameters, residual
        )
    else:  # A link has no mask, and needs whole images on each device.
        x_value = x.value()
        plain = convolution_rules.Options(operation, "forward", geometry, implementation)
        product = convolution_rules.convolve(plain, {"x": x_value, "kernel": kernel})
        tensors = norms.tensors_of(product, finished(residual), mask)
        y, batch = norm_rules.train(options, tensors, parameters)
    if after or not defer:
        y = activations.apply_unfused(after, finished(y))
    results = (
        Pending.of(y) if defer else y,
        batch if shift is None else training.shifted(batch, shift),
    )
    return (*results, x_value) if return_input else results


def conv_batch_norm_infer(
    x: ArrayLike | Pending,
    kernel: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    conv_bias: ArrayLike | None = None,
    defer: bool = False,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: lax.PrecisionLike = None,
    epsilon: float = 1e-5,
    activation: ActivationLike = None,
    residual: ArrayLike | Pending | None = None,
    implementation: Implementation = None,
) -> Any:
    """`batch_norm_infer(conv(x, kernel, conv_bias), mean, var, scale, bias)`, in one pass.

    The arguments are those of `conv` and `batch_norm_infer`; `x` and `residual` may be `Pending`.
    The kernel is used as it is, so no scale is rounded into it.

    Args:
        defer: Return a `Pending`. A 1x1 layer that takes it as `residual` can then run both
            convolutions in one kernel, and never store this one's output.
    """
    x, kernel = checks.float_array("x", finished(x)), checks.float_array("kernel", kernel)
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(x.shape, kernel.shape)
    vectors = _statistics(geometry, mean, var, scale=scale, bias=bias, conv_bias=conv_bias)
    tensors = {"x": x}
    if residual is not None:
        tensors["residual"] = convolutions.like_output("residual", finished(residual), geometry)
    fused, after = activations.resolve(activation)
    view = View(geometry.output_shape, (geometry.channel_axis,))
    options = Options("conv_batch_norm_infer", view, implementation, epsilon, fused, bool(after))
    layer = Inference(options, geometry, tensors, kernel, _less_conv_bias(vectors))
    shortcut = residual.origin if isinstance(residual, Pending) else None
    y = activations.apply_unfused(after, infer(layer, shortcut))
    is_affine = fused == activations.Identity() and not after and residual is None
    return Pending({"x": y}, {}, origin=layer if is_affine else None) if defer else y


def fold_batch_norm(
    kernel: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    conv_bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    layout: str | None = None,
) -> tuple[Array, Array]:
    """Returns the kernel and the bias with which `conv` alone gives `conv_batch_norm_infer`.

    The kernel keeps its type, and the bias is float32 or wider.
    """
    kernel = checks.float_array("kernel", kernel)
    geometry = convolutions.of_kernel(kernel.shape, layout)
    vectors = _statistics(geometry, mean, var, scale=scale, bias=bias, conv_bias=conv_bias)
    wide = checks.working_type(kernel.dtype, *(vector.dtype for vector in vectors.values()))
    vectors = _less_conv_bias({name: vector.astype(wide) for name, vector in vectors.items()})
    epsilon = checks.number("epsilon", epsilon, low=0.0)
    terms = coefficients(vectors["mean"], None, vectors["var"], vectors, epsilon)
    out_axis = geometry.dimension_numbers.rhs_spec[0]
    gain = jnp.expand_dims(terms["gain"], [a for a in range(kernel.ndim) if a != out_axis])
    return (kernel * gain).astype(kernel.dtype), terms["offset"] - terms["center"] * terms["gain"]
