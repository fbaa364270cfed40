"""A NaN or an infinity reaches only the outputs that depend on it."""

from functools import partial

import jax
import numpy as np
import pytest
from support import HAS_HOPPER, lowered_for_cuda, normal

import jbn
from jbn import reference
from jbn.testing import assert_close

slow, gpu = pytest.mark.slow, pytest.mark.gpu
STEM = {"stride": 2, "padding": 3}


def plain(ops, x, kernel, **options):
    return ops.conv(x, kernel, **options)


def finishing(ops, x, kernel, **options):
    y = jax.eval_shape(partial(jbn.conv, **options), x, kernel)
    vectors = np.exp(normal((4, y.shape[-1]), seed=3, std=0.2))
    residual = normal(y.shape, "bfloat16", seed=4)
    return ops.conv_batch_norm_infer(x, kernel, *vectors, residual=residual, **options)


def transposed(ops, x, kernel, **options):
    return ops.conv_transpose(x, kernel, **options)


def poisoned(shape, value):
    x = normal(shape, "bfloat16")
    x[-1, shape[1] // 2, shape[2] // 2, 1] = value
    return x


@pytest.mark.parametrize(
    ("layer", "shape", "kernel_shape", "options", "value"),
    [
        (finishing, (2, 16, 16, 16), (1, 1, 16, 16), {}, np.nan),
        (plain, (1, 6, 7, 72), (3, 3, 8, 72), {"groups": 9}, np.inf),
        (plain, (1, 20, 22, 3), (7, 7, 3, 8), STEM, np.nan),
        (finishing, (1, 20, 32, 3), (3, 3, 3, 24), {"stride": 2}, -np.inf),
        (transposed, (1, 9, 12, 8), (7, 7, 3, 8), STEM, np.nan),
        (transposed, (1, 4, 5, 16), (3, 3, 4, 16), {"groups": 4, "stride": 2}, np.nan),
        pytest.param(plain, (8, 224, 224, 3), (7, 7, 3, 64), STEM, np.nan, marks=gpu),
        pytest.param(plain, (32, 56, 56, 128), (3, 3, 4, 128), {"groups": 32}, np.inf, marks=gpu),
        pytest.param(finishing, (64, 112, 112, 16), (1, 1, 16, 96), {}, np.nan, marks=gpu),
        pytest.param(finishing, (64, 56, 56, 144), (1, 1, 144, 24), {}, np.inf, marks=gpu),
    ],
)
@pytest.mark.core
@pytest.mark.quick(0, 1, 2)
def test_one_value_reaches_its_own_outputs_alone(ops, layer, shape, kernel_shape, options, value):
    if HAS_HOPPER and ops.implementation == "xla" and "groups" in options:
        pytest.skip("cuDNN itself carries a NaN from one narrow group to the next")
    x, kernel = poisoned(shape, value), normal(kernel_shape, "bfloat16", seed=1, std=0.2)
    found = jax.jit(partial(layer, ops, **options))(x, kernel)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(partial(layer, reference, **options))(x, kernel)
    assert 0 < (~np.isfinite(expected)).sum() < expected.size // 4
    assert_close(found, expected, equal_nan=True)


def test_a_pixel_that_the_stem_does_not_read_reaches_nothing(ops):
    x, kernel = normal((2, 18, 18, 3), "bfloat16"), normal((3, 3, 3, 8), seed=1)
    x[:, 17], x[:, :, 17] = np.nan, np.nan

    def loss(kernel):
        y, _ = ops.conv_batch_norm_train(x, kernel, stride=2, padding="VALID", defer=True)
        return (y.value().astype("float32") ** 3).sum()

    assert all(np.isfinite(a).all() for a in jax.jit(jax.value_and_grad(loss))(kernel))


def test_the_xla_path_gives_a_gpu_the_stems_own_weights():
    x, kernel = np.zeros((1, 16, 16, 3), "bfloat16"), np.zeros((7, 7, 3, 8), "bfloat16")
    assert "tensor<4x4x16x8x" not in lowered_for_cuda(partial(jbn.conv, stride=2), x, kernel)
