"""Everything public works where JAX refuses implicit rank and type promotion."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_support import MAKERS
from support import ACTIVATIONS, HAS_KERNELS, normal, operations, random_mask

import jbn
from jbn import models, reference
from jbn.testing import assert_matches_reference

slow = partial(pytest.param, marks=pytest.mark.slow)
SHAPE = (2, 8, 8, 64)
MASK = random_mask((8, 1))


@contextlib.contextmanager
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def assert_lowers(fn, *args, platform="cpu"):
    """Strict modes only refuse programs, so `fn` and its gradient need not run."""

    def both(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(y)

    with strict():
        _, gradients = jax.jit(both).trace(*args).lower(lowering_platforms=(platform,)).out_info
    assert [(g.shape, g.dtype) for g in gradients] == [(a.shape, a.dtype) for a in args]


def running(ops, x, kernel, v):
    batch = ops.merge_moments(ops.moments(x), ops.moments(x, mask=MASK))
    variances = ("biased", "unbiased", "inv_std")
    return [
        ops.update_running(jbn.RunningStats(v, v), batch, decay=decay, variance=variance)
        for decay, variance in zip((0.9, v[0], v[0]), variances, strict=True)
    ]


def chain(ops, x, kernel, v):
    layer = partial(ops.conv_batch_norm_train, kernel=kernel, scale=v, bias=v, defer=True)
    y, skip = layer(layer(x, activation="relu")[0], activation="relu6", return_input=True)[::2]
    y, _ = layer(layer(y, residual=layer(skip)[0], activation="relu")[0])
    return ops.max_pool(y, 3, stride=2).value(), ops.max_pool(y, 6).value()


def inference(ops, x, kernel, v):
    layer = partial(ops.conv_batch_norm_infer, x, kernel, v, v, v, v, conv_bias=v)
    return layer(residual=layer(defer=True), activation="relu")


CALLS = {
    "train": lambda ops, x, k, v: ops.batch_norm_train(x, v, v, residual=x, activation="relu"),
    "mask": lambda ops, x, k, v: ops.batch_norm_train(x, v, v, mask=MASK),
    "infer": lambda ops, x, k, v: ops.batch_norm_infer(x, v, v, v, v, residual=x),
    "backward": lambda ops, x, k, v: ops.batch_norm_backward(
        x, x, v, v, mask=MASK, activation=jnp.sin
    ),
    "running": running,
    "conv": lambda ops, x, k, v: ops.conv(x, k, v, residual=x, activation="relu"),
    "depthwise": lambda ops, x, k, v: ops.conv(x, jnp.tile(k[:, :, :1], (3, 3, 1, 1)), groups=64),
    "transpose": lambda ops, x, k, v: ops.conv_transpose(x, k, v, stride=2),
    "data": lambda ops, x, k, v: ops.conv_backward_data(x, k, x.shape),
    "weights": lambda ops, x, k, v: ops.conv_backward_weights(x, x, k.shape),
    "chain": chain,
    "conv_bias": lambda ops, x, k, v: ops.conv_batch_norm_train(x, k, v, v, conv_bias=v),
    "fused mask": lambda ops, x, k, v: ops.conv_batch_norm_train(x, k, v, v, mask=MASK),
    "inference": inference,
    "fold": lambda ops, x, k, v: ops.fold_batch_norm(k, v, v, v, v, conv_bias=v),
}


def arguments(*dtypes):
    return map(jax.ShapeDtypeStruct, (SHAPE, (1, 1, 64, 64), (64,)), dtypes)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16", "float32", "float32"),
        slow(("float16", "float16", "float16")),
        slow(("float32", "float64", "float64")),
    ],
    ids="-".join,
)
def test_functions(name, dtypes):
    with jax.enable_x64("float64" in dtypes):
        assert_lowers(partial(CALLS[name], jbn), *arguments(*dtypes))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
@pytest.mark.parametrize("name", ["train", "mask", "conv", "depthwise", "chain", "inference"])
def test_kernels(name):
    fn = partial(CALLS[name], operations("mosaic"))
    given = arguments("bfloat16", "float32", "float32")
    assert_lowers(fn, *given, platform="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_reference(name):
    with jax.enable_x64(True):
        given = arguments("bfloat16", "float32", "float32")
        assert_lowers(partial(CALLS[name], reference), *given)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(activation):
    x = jax.ShapeDtypeStruct((4, 3), "bfloat16")
    assert_lowers(activation, x)
    with jax.enable_x64(True):
        assert_lowers(partial(reference.activate, activation), x)


@pytest.mark.slow
def test_a_mask_of_lower_rank_against_the_reference():
    def masked(ops, x):
        return ops.batch_norm_train(x, mask=MASK)

    with strict():
        x = normal((3, 8, 2), "bfloat16")
        assert_matches_reference(partial(masked, jbn), partial(masked, reference), x)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("name", ["BatchNorm", "Conv", "ConvBatchNorm"])
@pytest.mark.parametrize(
    ("given", "options"),
    [
        ("bfloat16", {"dtype": jnp.bfloat16}),
        slow("float32", {"dtype": jnp.bfloat16}),
        slow("bfloat16", {"param_dtype": jnp.bfloat16}),
    ],
)
def test_layers(make, name, given, options):
    if "Conv" in name:
        options = options | {"features": 4, "kernel_size": (1, 1)}
    masked = {"mask": MASK} if "Norm" in name else {}

    def call(x):
        variables, apply = make(jbn, name, x, activation="relu", **options)
        return apply(variables, x, residual=x, **masked)

    assert_lowers(call, jax.ShapeDtypeStruct((2, 8, 8, 4), given))


@pytest.mark.slow
def test_a_model():
    class Tiny(models.ResNet18):
        depths = (1, 1)

    def step(images):
        return Tiny(dtype=jnp.bfloat16).init_with_output(jax.random.key(0), images, train=True)

    assert_lowers(step, jax.ShapeDtypeStruct((2, 16, 16, 3), np.float32))
