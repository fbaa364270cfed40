"""The public convolution functions."""

from collections.abc import Sequence

from jax import Array, lax
from jax.typing import ArrayLike

from jbn import activations
from jbn._src import checks
from jbn._src.dispatch import Caller, Implementation
from jbn._src.ops.convolution import arguments, rules
from jbn._src.ops.convolution.arguments import GeometryArguments, Padding, Sizes
from jbn._src.ops.convolution.rules import Inputs, Options
from jbn._src.ops.pending import Pending, finished
from jbn.activations import ActivationLike


def conv(
    x: ArrayLike | Pending,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    activation: ActivationLike = None,
    residual: ArrayLike | Pending | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Convolves `x` over 1, 2 or 3 spatial dimensions. As in `lax`, the window is not flipped.

    `y = activation(convolution(x, kernel) + bias + residual)`

    Args:
        x: A float array of rank 3, 4 or 5.
        kernel: `(*window, in / groups, out)` for channels-last `x`, and
            `(out, in / groups, *window)` for channels-first. It is cast to the type of `x`.
        bias: One value for each output channel.
        stride: An int, or one for each spatial dimension.
        padding: `"SAME"` (an odd zero goes last), `"SAME_LOWER"` (it goes first), `"VALID"`, an
            int, or for each spatial dimension an int or a `(low, high)` pair.
        dilation: The distance between the window's taps; given like `stride`.
        groups: How many groups the channels form, each convolved on its own.
        layout: `"NWC"`, `"NHWC"`, `"NDHWC"`, `"NCW"`, `"NCHW"` or `"NCDHW"`. `None` means
            channels-last.
        activation: An instance or a name from `jbn.activations`, or an elementwise function.
        residual: Added before the activation. It has exactly the shape of `y`.
        precision: As in `lax`. On a GPU, float32 needs `"highest"` to use all of its bits.
        implementation: `None` picks the fastest path, `"xla"` that of `lax`, and `"mosaic"` the
            GPU kernels or an error that says why they cannot run.

    Returns:
        `y`, in the type and layout of `x`. Each gradient has its own input's type.
    """
    x, kernel = checks.float_array("x", finished(x)), checks.float_array("kernel", kernel)
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(x.shape, kernel.shape)
    if bias is not None:
        bias = arguments.vector_of("bias", bias, geometry.output_shape, geometry.channel_axis)
    if residual is not None:
        residual = arguments.like_output("residual", finished(residual), geometry)
    fused, after = activations.resolve(activation)
    options = Options(Caller.of("conv", implementation), "forward", geometry, fused, bool(after))
    y = rules.convolve(options, Inputs(x=x, kernel=kernel, bias=bias, residual=residual))
    return activations.apply_unfused(after, y)


def conv_backward_data(
    dy: ArrayLike,
    kernel: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Returns the gradient of `conv(x, kernel)` in an `x` of `input_shape`, in the type of `dy`.

    `dy` is the gradient of the output. The other arguments are those of `conv`.
    """
    kernel, shape = (
        checks.float_array("kernel", kernel),
        arguments.shape_of("input_shape", input_shape),
    )
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(shape, kernel.shape, ("input_shape", "kernel"))
    options = Options(Caller.of("conv_backward_data", implementation), "data", geometry)
    dy = arguments.like_output("dy", dy, geometry)
    return rules.convolve(options, Inputs(dy=dy, kernel=kernel))


def conv_backward_weights(
    dy: ArrayLike,
    x: ArrayLike | Pending,
    kernel_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Returns the gradient of `conv(x, kernel)` in a kernel of `kernel_shape`, in the type of `x`.

    `dy` is the gradient of the output. The other arguments are those of `conv`.
    """
    x, shape = (
        checks.float_array("x", finished(x)),
        arguments.shape_of("kernel_shape", kernel_shape),
    )
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_input(x.shape, shape, ("x", "kernel_shape"))
    options = Options(Caller.of("conv_backward_weights", implementation), "weights", geometry)
    return rules.convolve(options, Inputs(x=x, dy=arguments.like_output("dy", dy, geometry)))


def conv_transpose(
    x: ArrayLike | Pending,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str | None = None,
    precision: lax.PrecisionLike = None,
    output_padding: Sizes = 0,
    implementation: Implementation = None,
) -> Array:
    """Applies the adjoint of `conv` with the same kernel and options, then adds `bias`.

    So `x` has the kernel's `out` channels, and the result its `in` channels. A spatial size `n`
    becomes `n * stride` with SAME padding, and otherwise

    `(n - 1) * stride + dilation * (window - 1) + 1 - low - high + output_padding`

    Args:
        output_padding: Below `stride`, and given like it. It chooses among the sizes that `conv`
            takes to that of `x`.

    The other arguments are those of `conv`.
    """
    x, kernel = checks.float_array("x", finished(x)), checks.float_array("kernel", kernel)
    given = GeometryArguments(stride, padding, dilation, groups, layout, precision)
    geometry = given.of_output(x.shape, kernel.shape, output_padding)
    if bias is not None:
        bias = arguments.vector_of("bias", bias, geometry.input_shape, geometry.channel_axis)
    options = Options(Caller.of("conv_transpose", implementation), "data", geometry)
    y = rules.convolve(options, Inputs(dy=x, kernel=kernel))
    return y if bias is None else rules.add_bias(geometry, y, bias)
