"""jbn's operations, as the recipes call them. Every tensor here has its channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbn._src.dispatch import Caller
from jbn._src.fuse import vectors
from jbn._src.fuse.forms import Form
from jbn._src.fuse.values import FLOAT32
from jbn._src.fuse.windows import Conv, Pool, options_of
from jbn._src.ops import pooling
from jbn._src.ops.batch_norm import rules
from jbn._src.ops.batch_norm.arguments import Options
from jbn._src.ops.convolution.api import conv as convolve
from jbn._src.ops.fused import training
from jbn._src.ops.fused.api import conv_batch_norm_infer
from jbn._src.ops.pending import Pending, Unfinished, carrier_of
from jbn._src.results import Moments
from jbn._src.steps.batch_norm import Terms
from jbn._src.steps.moments import Input
from jbn._src.steps.view import View


class Counted(NamedTuple):
    """A tensor and its moments.

    Attributes:
        wide: `x` in float32. The gradients of its moments and of its normalization meet there,
            so that their sum is rounded once.
        carrier: A fused layer's, for the gain that it was given.
        input: A fused layer's finished input, if that is stored.
    """

    x: Array
    moments: Moments
    wide: Array | None = None
    carrier: Array | None = None
    input: Array | None = None

    def widened(self) -> Array:
        return self.x.astype(FLOAT32) if self.wide is None else self.wide


def _kernel(conv: Conv, kernel: Array) -> Array:
    return jnp.transpose(kernel, conv.kernel_order)


def count(x: Array) -> Counted:
    wide = x.astype(FLOAT32)
    options = Options(Caller.of("moments", None), View(x.shape, (x.ndim - 1,)))
    return Counted(x, rules.moments(options, Input(x), wide), wide)


def train(
    conv: Conv,
    gain: vectors.Gain,
    returns_input: bool,
    x: Pending,
    kernel: Array,
    leaves: Sequence[Any],
) -> Counted:
    caller = Caller.of("conv_batch_norm_train", None)
    y, carrier, batch, finished = training.convolve(
        caller,
        conv.geometry,
        returns_input,
        x.content,
        _kernel(conv, kernel),
        gain,
        [jnp.asarray(leaf) for leaf in leaves],
    )
    return Counted(y, batch, carrier=carrier, input=finished)


def normalize(
    form: Form, has_carrier: bool, base: Counted, terms: Terms, residual: Pending | None
) -> Pending:
    x, carrier = base.x, base.carrier
    if carrier is None or not has_carrier:
        gain = jnp.expand_dims(terms.gain, range(x.ndim - 1))
        carrier = carrier_of(base.widened(), gain).astype(x.dtype)
    implementation = Caller.of("fuse", None).implementation
    output = Unfinished(Input(x), terms, carrier, form.activation, x.ndim - 1, implementation)
    return Pending(output if residual is None else output.plus(residual.content))


def infer(
    conv: Conv,
    form: Form,
    epsilon: float,
    x: Array,
    kernel: Array,
    terms: Terms,
    var_and_scale: Sequence[Any] | None,
    residual: Pending | None,
) -> Pending:
    """Given `var_and_scale`, a kernel can make the gain itself, which saves a launch."""
    kernel = _kernel(conv, kernel)
    options = options_of(conv.geometry)
    options.update(activation=form.activation, residual=residual)
    if not form.scales:
        return Pending(convolve(x, kernel, -terms.center if form.shifts else None, **options))
    var, scale = (vectors.channels(v, len(terms.gain)) for v in var_and_scale or (1.0, terms.gain))
    return conv_batch_norm_infer(
        x, kernel, terms.center, var, scale, terms.offset, epsilon=epsilon, defer=True, **options
    )


def product(conv: Conv, x: Array, kernel: Array) -> Pending:
    return Pending(convolve(x, _kernel(conv, kernel), **options_of(conv.geometry)))


def max_pool(pool: Pool, x: Pending) -> Pending:
    return pooling.max_pool(x, pool.window, stride=pool.stride, padding=pool.padding)
