"""Inputs and checks that the test files share."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np

import jbn
from jbn import activations, reference
from jbn._src.dispatch import assuming
from jbn._src.mosaic.target import H100
from jbn.testing import assert_matches_reference

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
HAS_HOPPER = HAS_KERNELS and str(getattr(jax.devices()[0], "compute_capability", "")) == "9.0"

KERNEL_TYPES = ["float32", "bfloat16", "float16"]
FLOAT_TYPES = [*KERNEL_TYPES, "float64"]
ACTIVATIONS = [
    activations.Silu(),
    activations.Identity(),
    activations.Sigmoid(),
    activations.Tanh(),
    activations.Gelu(approximate=False),
    activations.Relu(),
    activations.Softplus(),
    activations.Abs(),
    activations.Power(shift=0.5, scale=0.25, exponent=2.5),
    activations.ClippedRelu(),
    activations.LeakyRelu(),
    activations.Gelu(),
    activations.Elu(),
    activations.HardSwish(),
    activations.Power(),
    activations.Tanh(alpha=0.7, beta=-1.7),
    activations.ClippedRelu(ceiling=0.5),
    activations.LeakyRelu(slope=-0.3),
    activations.Elu(alpha=1.6),
]

# Small enough to follow by hand: mean 3, variance 3.5.
SAMPLE = np.array([[1], [2], [3], [6]], np.float32)
SAMPLE_NORMALIZED = (SAMPLE - 3.0) / np.sqrt(3.5 + 1e-5)


def operations(implementation):
    """A stand-in for `jbn`, or for `jbn.reference`, that is held to one path."""
    names = ["moments", "batch_norm_train", "batch_norm_infer", "batch_norm_backward"]
    names += ["conv", "conv_backward_data", "conv_backward_weights", "conv_transpose"]
    names += ["conv_batch_norm_train", "conv_batch_norm_infer"]
    return SimpleNamespace(
        implementation=implementation,
        Pending=jbn.Pending,
        fold_batch_norm=jbn.fold_batch_norm,
        max_pool=jbn.max_pool,
        merge_moments=jbn.merge_moments,
        update_running=jbn.update_running,
        **{name: partial(getattr(jbn, name), implementation=implementation) for name in names},
    )


def with_gradient(fn):
    """`fn(inputs)`, and the gradient for a cotangent that differs from element to element."""

    def both(inputs):
        y, pull_back = jax.vjp(fn, inputs)
        return y, pull_back(jax.tree.map(lambda y: jax.numpy.cos(3 * y), y))[0]

    return both


def lowered_for_cuda(fn, *args):
    with assuming(H100):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def normal(shape, dtype="float32", *, seed=0, mean=0.0, std=1.0):
    return (mean + std * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def random_mask(shape):
    return np.random.default_rng(9).random(shape) < 0.7


def feature_shape(shape, axis):
    return tuple(shape[i] for i in sorted(np.atleast_1d(axis) % len(shape)))


def train_inputs(shape=(6, 5, 8), dtype="float32", *, axis=-1, residual=False):
    """Arguments of `batch_norm_train`: every feature has its own statistics, scale and bias."""
    features = feature_shape(shape, axis)
    spread = [n if i in np.atleast_1d(axis) % len(shape) else 1 for i, n in enumerate(shape)]
    mean, std = normal(spread, "float64", seed=1, mean=1), np.exp(normal(spread, seed=2, std=0.4))
    parameter_type = "float64" if dtype == "float64" else "float32"
    inputs = {
        "x": normal(shape, dtype, mean=mean, std=std),
        "scale": normal(features, parameter_type, seed=3, mean=0.5),  # A third are negative.
        "bias": normal(features, parameter_type, seed=4),
    }
    if residual:
        inputs["residual"] = normal(shape, dtype, seed=5)
    return inputs


def infer_inputs(*args, **kwargs):
    return with_statistics(train_inputs(*args, **kwargs))


def train(ops, inputs, **options):
    """Training as a network does it, with no gradient through the returned moments."""
    y, moments = ops.batch_norm_train(**inputs, **options)
    return y, jax.lax.stop_gradient(moments)


def train_through_moments(ops, inputs, **options):
    return ops.batch_norm_train(**inputs, **options)


def infer(ops, inputs, **options):
    return ops.batch_norm_infer(**inputs, **options)


def small_integers(shape, dtype="float32", *, seed=0):
    """Values whose convolutions are exact in float32."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def conv_inputs(shape=(4, 6, 5, 4), kernel_shape=(3, 2, 4, 6), dtype="float32"):
    """Channels-last arguments of `conv` at stride 1 and SAME padding, whose sum has variance 1."""
    parameter_type = "float64" if dtype == "float64" else "float32"
    std = (2 * np.prod(kernel_shape[:-1])) ** -0.5
    return {
        "x": normal(shape, dtype),
        "kernel": normal(kernel_shape, dtype, seed=1, std=std).astype(parameter_type),
        "bias": normal(kernel_shape[-1], parameter_type, seed=2, std=0.5),
        "residual": normal((*shape[:-1], kernel_shape[-1]), dtype, seed=3, std=0.5),
    }


def convolve(ops, inputs, **options):
    return ops.conv(**inputs, precision="highest", **options)


def fused_inputs(
    shape=(4, 6, 5, 4),
    kernel_shape=(3, 2, 4, 6),
    dtype="float32",
    *,
    layout=None,
    seed=0,
    conv_bias=False,
):
    """Arguments of `conv_batch_norm_train`. Every other scale is negative."""
    parameter_type = "float64" if dtype == "float64" else "float32"
    features = kernel_shape[0 if layout and layout.startswith("NC") else -1]
    std = (np.prod(kernel_shape) / features) ** -0.5
    signs = np.resize([1, -1], features)
    inputs = {
        "x": normal(shape, dtype, seed=seed, mean=0.3),
        "kernel": normal(kernel_shape, parameter_type, seed=seed + 1, std=std),
        "scale": normal(features, parameter_type, seed=seed + 2, mean=signs, std=0.3),
        "bias": normal(features, parameter_type, seed=seed + 3, std=0.5),
    }
    if conv_bias:
        inputs["conv_bias"] = normal(features, parameter_type, seed=seed + 4)
    return inputs


def chain_inputs(dtype="float32"):
    """Arguments of a pointwise layer and, but for its `x`, of a wider one that keeps the shape."""
    first = fused_inputs(kernel_shape=(1, 1, 4, 4), dtype=dtype)
    second = fused_inputs(kernel_shape=(3, 2, 4, 4), dtype=dtype, seed=10)
    del second["x"]
    return first, second


def with_statistics(inputs):
    shape, dtype = inputs["scale"].shape, inputs["scale"].dtype
    mean, var = normal(shape, dtype, seed=6), np.exp(normal(shape, dtype, seed=7))
    return inputs | {"mean": mean, "var": var}


def fused_train(ops, inputs, **options):
    return ops.conv_batch_norm_train(**inputs, precision="highest", **options)


def fused_infer(ops, inputs, **options):
    return ops.conv_batch_norm_infer(**inputs, precision="highest", **options)


def check(ops, fn, *args, gradients=True, jit=True, **options):
    """Holds `fn(ops, *args, **options)` to the same with the reference for `ops`; returns it."""
    product, expected = partial(fn, ops, **options), partial(fn, reference, **options)
    return assert_matches_reference(product, expected, *args, gradients=gradients, jit=jit)
