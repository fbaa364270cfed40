"""Inputs that other libraries get wrong, with answers worked out independently of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SAMPLE, SAMPLE_NORMALIZED, normal

import jbn
from jbn import activations
from jbn.testing import assert_close


def column(values, dtype="float32"):
    return np.array(values, dtype)[:, None]


def running_stats(mean, var):
    return jbn.RunningStats(np.float32([mean]), np.float32([var]))


def test_cancellation(ops):
    assert_close(ops.batch_norm_train(SAMPLE + 10000)[0], SAMPLE_NORMALIZED)


def test_constant_channel(ops):
    assert not np.any(ops.batch_norm_train(column([12345678] * 7))[0])


@pytest.mark.large
def test_long_sums(ops):
    x = np.resize(np.float32([100.1, 100.1, 102.1, 102.1]), (32, 256, 256, 2))
    assert_close(ops.moments(x), jbn.Moments([101.1] * 2, [1] * 2, [2**21] * 2))


def test_nan_in_padding(ops):
    def first_output(x):
        return ops.batch_norm_train(x, mask=column([1, 1, 1, 1, 0], bool))[0][0, 0]

    dx = jax.jit(jax.grad(first_output))(column([1, 2, 3, 6, np.nan]))
    assert_close(dx, column([0.248171, -0.209990, -0.133630, 0.095450, 0]))


def test_empty_batch_leaves_running_statistics_alone(xla_ops):
    running = running_stats(0.25, 2)
    _, moments = xla_ops.batch_norm_train(SAMPLE[:0])
    assert_close(jbn.update_running(running, moments, decay=0.9), running, tolerance=0)


def test_fully_masked_batch_leaves_running_statistics_alone(ops):
    running = running_stats(0.25, 2)
    _, moments = ops.batch_norm_train(SAMPLE, mask=np.zeros((4, 1), bool))
    assert_close(jbn.update_running(running, moments, decay=0.9), running, tolerance=0)


def test_batch_of_one(ops):
    y, moments = ops.batch_norm_train(column([5]))
    assert_close((y, moments), (column([0]), jbn.Moments([5], [0], [1])))
    updated = jbn.update_running(running_stats(1, 1), moments, decay=0.5, variance="unbiased")
    assert_close(updated, running_stats(3, 0.5))


def test_half_overflow(ops):
    x = column([-400, -200, 200, 400], "float16")
    y, moments = ops.batch_norm_train(x)
    assert_close((y, moments.var), (np.float64(x) / np.sqrt(1e5), [1e5]))


def test_statistics_are_not_rounded_to_the_type_of_x(ops):
    y = ops.batch_norm_infer(column([35.5], "bfloat16"), *running_stats(35.62, 1))
    assert_close(y, column([-0.12]))


def test_running_average_does_not_stall(ops):
    _, moments = ops.batch_norm_train(SAMPLE.astype("bfloat16"))

    def step(_, running):
        return jbn.update_running(running, moments, decay=0.99)

    running = jax.lax.fori_loop(0, 1000, step, running_stats(0, 1))
    assert_close(running.mean, [3 * (1 - 0.99**1000)])


def test_nested_forward_mode(ops):
    def along(f):
        return lambda x: jax.jvp(f, (x,), (column([1, -2, 0, 1]),))[1]

    second = jax.jit(along(along(lambda x: ops.batch_norm_train(x)[0][0, 0])))(SAMPLE)
    assert_close(second, 0.081815)


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_layout_is_never_guessed(ops, axis):
    x = normal((4, 4, 4, 4), mean=1)
    others = tuple(i for i in range(4) if i != axis)
    _, moments = ops.batch_norm_train(x, axis=axis)
    assert_close(moments[:2], (np.float64(x).mean(others), np.float64(x).var(others)))


def test_fused_relu_does_not_hide_nan(ops):
    y, _ = ops.batch_norm_train(column([1, np.nan, 3, 6]), activation="relu")
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("activation", "x", "slopes"),
    [
        (activations.Gelu(), column([-300, 50, 300], "float16"), column([0, 1, 1])),
        (activations.Sigmoid(), column([20]), column([np.exp(-20)])),
    ],
    ids=["half_derivative", "lost_tail"],
)
def test_derivative_far_from_zero(ops, activation, x, slopes):
    def fused(x):
        return ops.batch_norm_infer(x, *running_stats(0, 1), epsilon=0, activation=activation)

    for f in (activation, fused):
        assert_close(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x), slopes)
    assert_close(activation.backward(jnp.ones_like(x), x), slopes)
