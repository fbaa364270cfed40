"""Gradients at real sizes, where a second rounding or a narrow range would show."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

from jbn import reference
from jbn.testing import assert_close, chain_tolerance

slow = partial(pytest.param, marks=pytest.mark.slow)


def gradients(fn, args, dy):
    def pull(args, dy):
        y, pull_back = jax.vjp(fn, *args)
        return pull_back(dy.astype(y.dtype))

    return jax.jit(pull)(args, dy)


def assert_gradients_match(ops, fn, args, dy, tolerance):
    """The reference takes the kernels as jbn rounds them, so only the passes can differ."""
    found = gradients(partial(fn, ops), args, dy)
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, (args, dy))
        assert_close(found, gradients(partial(fn, reference), *wide), tolerance=tolerance)


def kernels(count, dtype, window=1, channels=16):
    shape = (count, window, window, 1 if window > 1 else channels, channels)
    return list(normal(shape, dtype, seed=1, std=0.25).astype("float32"))


def chain(ops, x, *kernels, skip=False):
    for number, kernel in enumerate(kernels):
        options = {"groups": x.shape[-1] // kernel.shape[2], "defer": True}
        options["activation"] = "silu" if number + 1 < len(kernels) else None
        if skip and number:
            options["residual"] = x
        x = ops.conv_batch_norm_train(x, kernel, **options)[0]
    return x.value()


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "layers", "window", "skip", "dy_mean"),
    [
        ((32, 56, 56, 16), 1, 1, False, 0),
        slow((128, 56, 56, 16), 1, 1, False, 1),
        slow((64, 56, 56, 16), 3, 1, True, 1),
        pytest.param((128, 56, 56, 16), 2, 3, False, 1, marks=pytest.mark.gpu),
        pytest.param((160, 112, 112, 16), 2, 1, False, 0, marks=pytest.mark.gpu),
    ],
)
def test_a_chains_gradient_is_rounded_once(ops, shape, layers, window, skip, dy_mean):
    x, dy = (
        np.maximum(normal(shape), 0).astype("bfloat16"),
        normal(shape, "bfloat16", seed=2, mean=dy_mean),
    )
    args, bound = (
        (x, *kernels(layers, "bfloat16", window)),
        chain_tolerance("bfloat16", layers, gradients=True),
    )
    assert_gradients_match(ops, partial(chain, skip=skip), args, dy, bound)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
def test_a_gain_of_one_does_not_lose_the_moments_gradient(ops, dtype):
    """`dy` times such a gain is already a half-precision number, to which the rest is added."""
    shape, (kernel,) = (32, 56, 56, 16), kernels(1, dtype)
    x, dy = np.maximum(normal(shape), 0).astype(dtype), normal(shape, dtype, seed=2)
    scale = (x.astype("float32") @ kernel[0, 0]).std((0, 1, 2), dtype="float64").astype("float32")

    def layer(ops, kernel):
        return ops.conv_batch_norm_train(x, kernel, scale, defer=True)[0].value()

    assert_gradients_match(ops, layer, (kernel,), dy, chain_tolerance(dtype, 1, gradients=True))


@pytest.mark.large
@pytest.mark.slow
def test_statistics_merged_across_an_axis_give_the_same_gradient(ops):
    x, dy = normal((2, 2**17, 8), "bfloat16"), normal((2, 2**17, 8), "bfloat16", seed=2)
    scale = normal(8, seed=3)
    whole = partial(ops.batch_norm_train, scale=scale)
    merged = jax.vmap(partial(whole, axis_name="part"), axis_name="part")
    found, expected = (gradients(lambda x, f=f: f(x)[0], (x,), dy)[0] for f in (merged, whole))
    assert np.mean(found != expected) < 1e-3  # A second rounding would change a fifth of them.


def test_float16_gradients_that_fit_stay_finite(ops):
    shape = (4, 8, 8, 16)
    x, dy = normal(shape, "float16"), normal(shape, "float16", seed=2, mean=4096, std=41)
    first, second = kernels(2, "float16")
    found = gradients(
        partial(chain, ops), (x, first, second / 32), dy
    )  # The last gain is about 60.
    assert all(np.isfinite(gradient).all() for gradient in found)


@pytest.mark.parametrize(
    ("window", "groups", "stride"), [(1, 1, 1), (3, 1, 1), (3, 8, 1), (2, 1, 2)]
)
def test_a_float32_kernels_gradient_does_not_pass_through_float16(ops, window, groups, stride):
    x = np.ones((4, 16 * stride, 16 * stride, 2 if stride > 1 else 8), "float16")
    kernel = np.ones((window, window, x.shape[-1] // groups, 8), "float32")
    dy = np.full((4, 16, 16, 8), 128, "float16")
    _, dkernel = gradients(partial(ops.conv, groups=groups, stride=stride), (x, kernel), dy)
    assert dkernel.max() == 131072
    assert np.isfinite(dkernel).all()


@pytest.mark.parametrize(("window", "groups"), [(1, 1), (3, 1), (3, 8)])
def test_float16_inference_does_not_overflow_before_it_normalizes(ops, window, groups):
    x = np.full((2, 6, 6, 8), 2048, "float16")
    kernel = np.full((window, window, 8 // groups, 8), 16, "float32")
    mean, var = np.zeros(8, "float32"), np.full(8, 2.0**24, "float32")
    infer = partial(ops.conv_batch_norm_infer, groups=groups, padding="VALID", epsilon=0)
    expected = 8 * window**2 * 8 / groups
    y, pull_back = jax.vjp(partial(infer, x, kernel, mean, var), jnp.ones(8))
    assert (infer(x, kernel, mean, var) == expected).all()
    assert (y == expected).all()
    assert (pull_back(jnp.ones_like(y))[0] == expected * y[..., 0].size).all()


@pytest.mark.parametrize(("window", "activation"), [(1, None), (3, "relu"), (3, "leaky_relu")])
def test_a_float16_product_may_overflow_if_its_sum_does_not(ops, window, activation):
    x, kernel = np.full((2, 6, 6, 8), 1024, "float16"), np.zeros((window, window, 8, 8), "float16")
    kernel[0, 0] = 12
    bias = np.full(8, -(2.0**15) - 2**14, "float32")
    assert (ops.conv(x, kernel, bias, padding="VALID", activation=activation) == 49152).all()
