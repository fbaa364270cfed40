"""update_running in its three conventions."""

import jax
import numpy as np
import pytest
from support import SAMPLE, check, normal

import jbn
from jbn.testing import assert_close

CONVENTIONS = ["biased", "unbiased", "inv_std"]


def statistics(dtype="float32"):
    old_mean, old_var, mean, var = np.exp(normal((4, 5), dtype))
    moments = jbn.Moments(mean, var, np.array([1, 2, 3, 50, 1e6], dtype), np.zeros(5, dtype))
    return jbn.RunningStats(old_mean, old_var), moments


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("variance", CONVENTIONS)
def test_update_with_traced_decay(variance, dtype):
    running, moments = statistics(dtype)

    def update(ops, running, mean, var, decay):
        batch = moments._replace(mean=mean, var=var)
        return ops.update_running(running, batch, decay=decay, variance=variance, epsilon=0.01)

    updated = check(jbn, update, running, moments.mean, moments.var, np.asarray(0.9, dtype))
    assert (updated.mean.dtype, updated.var.dtype) == (dtype, dtype)


@pytest.mark.parametrize(
    ("variance", "expected"),
    [
        ("biased", 0.75 + 0.25 * 3.5),
        ("unbiased", 0.75 + 0.25 * 3.5 * 4 / 3),
        ("inv_std", (0.75 / np.sqrt(1.5) + 0.25 / np.sqrt(4)) ** -2 - 0.5),
    ],
)
def test_worked_example(variance, expected):
    running = jbn.RunningStats(np.zeros(1, np.float32), np.ones(1, np.float32))
    options = {"decay": 0.75, "variance": variance, "epsilon": 0.5}
    assert_close(
        jbn.update_running(running, jbn.moments(SAMPLE), **options),
        jbn.RunningStats([0.75], [expected]),
    )


@pytest.mark.parametrize("variance", CONVENTIONS)
def test_decay_of_one_keeps_and_of_zero_replaces(variance):
    running, moments = statistics()
    moments = moments._replace(count=np.ones(5, np.float32))
    assert_close(jbn.update_running(running, moments, decay=1, variance=variance), running)
    replaced = jbn.update_running(running, moments, decay=0, variance=variance)
    assert_close(replaced, jbn.RunningStats(moments.mean, moments.var))


@pytest.mark.parametrize("variance", CONVENTIONS)
def test_empty_and_non_finite_channels_keep_their_values(variance):
    running, moments = statistics()
    moments.count[0], moments.mean[1], moments.var[2], moments.var[3] = 0, np.inf, np.nan, np.inf

    def update(ops):
        return ops.update_running(running, moments, decay=0.5, variance=variance)

    for new, old in zip(check(jbn, update, gradients=False), running, strict=True):
        np.testing.assert_array_equal(new[:4], old[:4])


def test_inv_std_never_stores_a_negative_variance():
    zeros, ones = np.zeros(3, np.float32), np.ones(3, np.float32)
    running, moments = jbn.RunningStats(zeros, zeros), jbn.Moments(zeros, zeros, ones)
    for decay in np.linspace(0, 1, 11):
        var = jbn.update_running(running, moments, decay=decay, variance="inv_std").var
        assert np.all((var >= 0) & (var < 1e-10))


def test_half_precision_statistics_are_widened():
    running, moments = statistics()
    running = jax.tree.map(lambda field: field.astype("bfloat16"), running)
    updated = check(jbn, lambda ops, old: ops.update_running(old, moments, decay=0.999), running)
    assert (updated.mean.dtype, updated.var.dtype) == ("float32", "float32")


def test_decay_has_no_default():
    with pytest.raises(TypeError, match="decay"):
        jbn.update_running(*statistics())
