"""The public fused layers."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jbn import activations
from jbn._src import checks, sharding
from jbn._src.dispatch import Caller, Implementation
from jbn._src.ops.batch_norm import arguments as norms
from jbn._src.ops.batch_norm import rules as norm_rules
from jbn._src.ops.batch_norm.arguments import Groups, Options
from jbn._src.ops.convolution import arguments as convolutions
from jbn._src.ops.convolution import rules as convolution_rules
from jbn._src.ops.convolution.arguments import GeometryArguments, Padding, Sizes
from jbn._src.ops.fused import training
from jbn._src.ops.fused.inference import Inference, infer
from jbn._src.ops.pending import Pending, Unfinished, array_of, finished
from jbn._src.planning import Layer
from jbn._src.steps.batch_norm import Parameters, Statistics
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.moments import Input
from jbn._src.steps.view import View
from jbn.activations import ActivationLike


def _vector(geometry: Geometry, name: str, value: Any) -> Array:
    return convolutions.vector_of(name, value, geometry.output_shape, geometry.channel_axis)


def _parameters(geometry: Geometry, scale: Any, bias: Any) -> Parameters:
    given = zip(Parameters._fields, (scale, bias), strict=True)
    return Parameters(*(None if v is None else _vector(geometry, name, v) for name, v in given))


def _statistics(geometry: Geometry, mean: Any, var: Any, conv_bias: Any) -> Statistics:
    mean, var = _vector(geometry, "mean", mean), _vector(geometry, "var", var)
    if conv_bias is not None:  # The two cancel here, before anything else is rounded.
        conv_bias = _vector(geometry, "conv_bias", conv_bias)
        wide = checks.working_type(mean.dtype, conv_bias.dtype)
        mean = mean.astype(wide) - conv_bias.astype(wide)
    return Statistics(mean, var)


def _content(name: str, value: ArrayLike | Pending) -> tuple[Array | Unfinished, Array]:
    """What `value` holds, and an array of its type."""
    content = value.content if isinstance(value, Pending) else value
    if isinstance(content, Unfinished):
        return content, content.carrier
    array = checks.float_array(name, content)
    return array, array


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
    (source, like), kernel = _content("x", x), checks.float_array("kernel", kernel)
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(like.shape, kernel.shape)
    parameters = _parameters(geometry, scale, bias)
    shift = None if conv_bias is None else _vector(geometry, "conv_bias", conv_bias)
    added = None
    if residual is not None:
        added, like_added = _content("residual", residual)
        convolutions.like_output("residual", like_added, geometry)
    fused, after = activations.resolve(activation)
    caller = Caller.of("conv_batch_norm_train", implementation)
    view = View(geometry.output_shape, (geometry.channel_axis,))
    devices = norms.devices_of(axis_name, axis_index_groups)
    options = Options(caller, view, epsilon, fused, bool(after), devices)
    if isinstance(source, Unfinished) and source.axis != geometry.channel_axis:
        source = source.value()

    alone = Layer(caller, geometry, like.dtype, like.dtype, None, returns_input=False)
    is_chained = defer or isinstance(source, Unfinished)
    fuses = is_chained or alone.forward(Input(like), stores_input=False).is_training
    if fuses and mask is None and not sharding.splits_examples(like):
        y, batch, x_value = training.train(
            options, geometry, bool(return_input), source, kernel, parameters, added
        )
    else:  # The fused steps have no mask, and need whole images on each device.
        x_value, plain = array_of(source), convolution_rules.Options(caller, "forward", geometry)
        y = convolution_rules.convolve(plain, convolution_rules.Inputs(x=x_value, kernel=kernel))
        y, batch = norm_rules.train(
            options, norms.tensors_of(y, finished(residual), mask), parameters
        )
    if after or not defer:
        y = activations.apply_unfused(after, array_of(y))
    results = (
        Pending(y) if defer else y,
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
    vectors = _statistics(geometry, mean, var, conv_bias), _parameters(geometry, scale, bias)
    tensors = Input(x)
    if residual is not None:
        tensors = Input(x, convolutions.like_output("residual", finished(residual), geometry))
    fused, after = activations.resolve(activation)
    caller = Caller.of("conv_batch_norm_infer", implementation)
    view = View(geometry.output_shape, (geometry.channel_axis,))
    layer = Inference(
        Options(caller, view, epsilon, fused, bool(after)), geometry, tensors, kernel, vectors
    )
    shortcut = residual.origin if isinstance(residual, Pending) else None
    y = activations.apply_unfused(after, infer(layer, shortcut))
    is_affine = fused == activations.Identity() and not after and residual is None
    return Pending(y, origin=layer if is_affine else None) if defer else y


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
    vectors = _statistics(geometry, mean, var, conv_bias), _parameters(geometry, scale, bias)
    wide = checks.working_type(kernel.dtype, *(v.dtype for v in jax.tree.leaves(vectors)))
    statistics, parameters = jax.tree.map(lambda vector: vector.astype(wide), vectors)
    terms = statistics.terms(parameters, checks.number("epsilon", epsilon, low=0.0))
    out_axis = geometry.dimension_numbers.rhs_spec[0]
    gain = jnp.expand_dims(terms.gain, [a for a in range(kernel.ndim) if a != out_axis])
    folded = (kernel.astype(wide) * gain).astype(kernel.dtype)
    return folded, terms.offset - terms.center * terms.gain
