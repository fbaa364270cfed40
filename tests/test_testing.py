"""jbn.testing must fail when it should."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import jbn
from jbn import activations, reference
from jbn.testing import assert_close, assert_matches_reference, relative_error, tolerance_for


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([2e-200], [1e-200], 1),
        ([2e200], [1e200], 1),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
        ([1e-30], [0], np.inf),
        ([np.inf, 2], [np.inf, 1], 1),
        ([np.inf], [-np.inf], np.inf),
        ([1], [np.inf], np.inf),
        ([np.nan], [1], np.inf),
        ([1], [np.nan], np.inf),
        ([np.nan], [np.nan], np.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == pytest.approx(error)


def test_nan_passes_only_on_request_and_in_place():
    holed = np.array([np.nan, 1])
    assert_close(holed, holed, equal_nan=True)
    with pytest.raises(AssertionError):
        assert_close(holed, holed)
    with pytest.raises(AssertionError):
        assert_close(holed, holed[::-1], equal_nan=True)


def test_tolerance_follows_the_type():
    assert tolerance_for("float32", jnp.bfloat16) == tolerance_for("bfloat16")
    assert tolerance_for("int32") == 0
    assert_close(np.float16(1), 1.0005)
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(np.float32(1), 1.0005)


@pytest.mark.parametrize("wrong", [np.ones(1), np.zeros(2), None], ids=["shape", "value", "none"])
def test_a_failure_names_the_part(wrong):
    with pytest.raises(AssertionError, match=r"value\.var"):
        assert_close(jbn.RunningStats(np.ones(2), wrong), jbn.RunningStats(*np.ones((2, 2))))


def test_moments_are_compared_by_their_whole_mean():
    assert_close(jbn.Moments(1.0, 2.0, 3.0, 0.5), jbn.Moments(1.5, 2.0, 3.0))
    with pytest.raises(AssertionError, match="mean"):
        assert_close(jbn.Moments(1.0, 2.0, 3.0, 0.5), jbn.Moments(1.0, 2.0, 3.0))


def test_a_wrong_value_is_caught():
    with pytest.raises(AssertionError, match=r"^value"):
        assert_matches_reference(lambda x: x + 1e-3, lambda x: x, normal(5))


def test_a_wrong_gradient_is_caught():
    def forgets_the_statistics(x):
        moments = jax.lax.stop_gradient(jbn.moments(x))
        return (x - moments.mean) * moments.inv_std(1e-5)

    def expected(x):
        return reference.batch_norm_train(x)[0]

    assert_matches_reference(forgets_the_statistics, expected, normal((9, 2)), gradients=False)
    with pytest.raises(AssertionError, match=r"gradient of args\[0\]"):
        assert_matches_reference(forgets_the_statistics, expected, normal((9, 2)))


def sine(self, x):
    return jnp.sin(x)


def check_subclass(base, **methods):
    activation = type("Own", (base,), methods)()
    assert_matches_reference(activation, partial(reference.activate, activation), normal(20))


@pytest.mark.parametrize(
    ("base", "methods"),
    [
        (activations.Activation, {"value": sine, "pull": lambda self, dy, x: 7 * dy}),
        (activations.Relu, {"value": sine}),
        (activations.Silu, {"pull": lambda self, dy, x: dy}),
        (activations.Relu, {"gate": lambda self, x: x > 1}),
    ],
    ids=["own", "value", "pull", "gate"],
)
def test_a_subclass_with_a_wrong_derivative_is_caught(base, methods):
    with pytest.raises(AssertionError, match=r"^gradient of args\[0\]"):
        check_subclass(base, **methods)


def test_a_subclass_is_held_to_its_own_value():
    check_subclass(activations.Relu, value=sine, pull=lambda self, dy, x: dy * jnp.cos(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_each_side_runs_in_its_own_precision(dtype):
    seen = {}

    def recording(side):
        def identity(x, mask):
            seen[side] = (x.dtype, mask.dtype, jax.config.jax_enable_x64)
            return x

        return identity

    args = normal(3, dtype), np.ones(3, bool)
    assert_matches_reference(recording("product"), recording("reference"), *args)
    assert seen["product"] == (dtype, bool, dtype == "float64")
    assert seen["reference"] == ("float64", bool, True)
