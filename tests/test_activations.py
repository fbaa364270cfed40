"""The activations, alone and fused, at ordinary points and at hard ones."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ACTIVATIONS, FLOAT_TYPES, KERNEL_TYPES, normal

from jbn import activations, reference
from jbn.testing import assert_close, assert_matches_reference, tolerance_for

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)

# Kinks, small arguments that cancel, tails, and values whose square or cube overflows.
MAGNITUDES = [0, 2.0**-14, 0.5, 2, 3, 6, 20, 50, 300, 6e4, 1e30, np.inf]
HARD_POINTS = np.array([np.nan, *MAGNITUDES, *np.negative(MAGNITUDES)])


def value_and_slope(fn, x):
    y, pull_back = jax.vjp(fn, x)
    return y, pull_back(jnp.ones_like(y))[0]


def fused(ops, activation, x):
    """The activation behind a batch norm that changes nothing."""
    mean, var = jnp.zeros(1), jnp.ones(1)
    return ops.batch_norm_infer(x[:, None], mean, var, epsilon=0, activation=activation)[:, 0]


def assert_right_at_hard_points(fn, activation, dtypes):
    """Point by point, since a norm would not notice a lost tail."""
    with np.errstate(over="ignore"):
        points = [HARD_POINTS.astype(dtype) for dtype in dtypes]
    results = jax.jit(lambda points: [value_and_slope(fn, x) for x in points])(points)
    with jax.enable_x64(True):
        exact = partial(value_and_slope, partial(reference.activate, activation))
        expected = np.stack(jax.jit(exact)(np.array(points, np.float64)), axis=1)

    for dtype, (y, slope), wanted in zip(dtypes, results, expected, strict=True):
        assert (y.dtype, slope.dtype) == (dtype, dtype)
        info = jnp.finfo(dtype)
        wanted = np.where(abs(wanted) > float(info.max), np.copysign(np.inf, wanted), wanted)
        # Hardware may flush float32's subnormals, but float16's come from rounding.
        floor = float(info.smallest_subnormal if dtype == "float16" else info.tiny)
        close = partial(np.testing.assert_allclose, rtol=tolerance_for(dtype), atol=floor)
        close(np.float64(y), wanted[0], err_msg=f"{dtype} values at {HARD_POINTS}")
        close(np.float64(slope[1:]), wanted[1, 1:], err_msg=f"{dtype} slopes at {HARD_POINTS[1:]}")


@each_activation
@pytest.mark.quick(0, 5, 11)
def test_values_gradients_and_backward(activation):
    def product(pairs):
        return [(activation(x), activation.backward(dy, x)) for x, dy in pairs]

    def expected(pairs):
        pulled = [(jax.vjp(partial(reference.activate, activation), x), dy) for x, dy in pairs]
        return [(y, pull_back(dy)[0]) for (y, pull_back), dy in pulled]

    # The gradient of `backward` holds the second derivative.
    for dtype in FLOAT_TYPES:
        pairs = [(normal(200, dtype, std=3), normal(200, dtype, seed=1))]
        gradients = dtype in ("float32", "float64")
        [(y, dx)] = assert_matches_reference(product, expected, pairs, gradients=gradients)
        assert (y.dtype, dx.dtype) == (dtype, dtype)


@each_activation
def test_hard_points(activation):
    assert_right_at_hard_points(activation, activation, KERNEL_TYPES)


@each_activation
@pytest.mark.quick(0, 5, 11)
def test_hard_points_fused(ops, activation):
    assert_right_at_hard_points(partial(fused, ops, activation), activation, ["float32"])


@each_activation
@pytest.mark.quick(0)
@pytest.mark.large
def test_fused_in_float64(ops, activation):
    x = np.append(normal(200, "float64", std=3), [0, 1e-20, -1e-20])
    with jax.enable_x64(True):
        found, expected = (
            jax.jit(partial(value_and_slope, partial(fused, library, activation)))(x)
            for library in (ops, reference)
        )
    np.testing.assert_allclose(found, expected, rtol=tolerance_for("float64"), atol=1e-15)


@each_activation
@pytest.mark.quick(0, 3, 6, 12)
def test_higher_derivatives(activation):
    def derivatives(fn, x):
        def forward(fn):
            return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]

        second = forward(lambda x: value_and_slope(fn, x)[1])
        return forward(fn)(x), second(x), forward(second)(x)

    # At zero, a smooth function built from abs or max would show its seams.
    x = np.append(normal(100, std=2), np.float32([0, -100, 100]))
    exact = partial(derivatives, partial(reference.activate, activation))
    assert_matches_reference(partial(derivatives, activation), exact, x, gradients=False)


@pytest.mark.parametrize(
    ("activation", "kink", "slope"),
    [
        (activations.Relu(), 0, 0),
        (activations.Abs(), 0, -1),
        (activations.LeakyRelu(0.25), 0, 0.25),
        (activations.Elu(0.5), 0, 0.5),
        (activations.ClippedRelu(2), 0, 0),
        (activations.ClippedRelu(2), 2, 1),
        (activations.HardSwish(), -3, 0),
        (activations.HardSwish(), 3, 1.5),
        (activations.Power(shift=1, exponent=0.5), -1, 0),
    ],
    ids=repr,
)
def test_a_kink_has_the_slope_from_the_left(activation, kink, slope):
    x = np.float32(kink)
    assert jax.grad(activation)(x) == slope
    assert activation.backward(np.float32(2), x) == 2 * slope


@pytest.mark.parametrize("exponent", [-1.5, 0, 0.5, 2, 3])
def test_power_exponents(exponent):
    power = activations.Power(shift=1, scale=-0.5, exponent=exponent)
    x = np.float32([-7, -1, 0, 1, 1.5, 2.5, 9])
    assert_matches_reference(power, partial(reference.activate, power), x)


@pytest.mark.parametrize(
    "function",
    [
        *(jax.nn.relu, jax.nn.sigmoid, jax.nn.silu, jax.nn.softplus, jax.nn.gelu, jax.nn.elu),
        *(jax.nn.identity, jnp.tanh, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.hard_swish, jnp.abs),
    ],
    ids=lambda function: function.__name__,
)
def test_a_callable_keeps_its_own_derivative(xla_ops, function):
    x = np.float32([-3, -1, 0, 1, 3, 6])
    both = jax.jit(
        lambda x: [value_and_slope(f, x) for f in (partial(fused, xla_ops, function), function)]
    )
    assert_close(*both(x))


def test_names_stand_for_the_defaults():
    classes = {
        "identity": activations.Identity(),
        "sigmoid": activations.Sigmoid(),
        "tanh": activations.Tanh(alpha=1, beta=1),
        "relu": activations.Relu(),
        "softplus": activations.Softplus(),
        "abs": activations.Abs(),
        "power": activations.Power(shift=0, scale=1, exponent=1),
        "relu6": activations.ClippedRelu(ceiling=6),
        "leaky_relu": activations.LeakyRelu(slope=0.01),
        "elu": activations.Elu(alpha=1),
        "silu": activations.Silu(),
        "gelu": activations.Gelu(approximate=True),
        "hard_swish": activations.HardSwish(),
    }
    assert dict(activations.NAMES) == classes
    assert set(classes.values()) <= set(ACTIVATIONS)


def test_instances_are_frozen_values():
    assert len({*ACTIVATIONS, *map(dataclasses.replace, ACTIVATIONS)}) == len(ACTIVATIONS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        activations.LeakyRelu().slope = 0.5
