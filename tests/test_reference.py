"""The reference itself, against NumPy, jax.nn and finite differences."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SAMPLE, normal, random_mask, train_inputs

import jbn
from jbn import activations, reference
from jbn.testing import assert_close

OPERATIONS = sorted(set(reference.__all__) - {"Pending", "activate"})


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", OPERATIONS)
def test_signature_is_the_products(name):
    def parameters(library):
        signature = inspect.signature(getattr(library, name))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert sorted(parameters(reference)) == sorted(parameters(jbn))


@pytest.mark.parametrize("function", [reference.moments, partial(reference.activate, None)])
def test_refuses_to_run_in_32_bit_mode(function):
    with pytest.raises(RuntimeError, match="enable_x64"):
        function(SAMPLE)


def test_training_against_numpy(x64):
    inputs = train_inputs((4, 3, 5), "float64", axis=1, residual=True)
    x, mask = inputs["x"], random_mask((4, 3, 5))
    mean, var = (f(x, (0, 2), where=mask, keepdims=True) for f in (np.mean, np.var))
    z = (x - mean) / np.sqrt(var + 0.1) * inputs["scale"][:, None] + inputs["bias"][:, None]
    moments = jbn.Moments(mean.ravel(), var.ravel(), mask.sum((0, 2)))
    train = partial(reference.batch_norm_train, axis=1, epsilon=0.1, activation="relu")
    assert_close(
        jax.jit(train)(**inputs, mask=mask), (np.maximum(z + inputs["residual"], 0), moments)
    )


def test_backward_against_finite_differences(x64):
    inputs = train_inputs(dtype="float64", residual=True)
    dy, step = normal((6, 5, 8), "float64", seed=8), 1e-6
    grads = jax.jit(partial(reference.batch_norm_backward, activation="gelu"))(dy, **inputs)
    train = jax.jit(partial(reference.batch_norm_train, activation="gelu"))
    for (name, value), grad in zip(inputs.items(), grads, strict=True):
        direction = normal(value.shape, "float64", seed=9)
        up, down = (train(**{**inputs, name: value + h * direction})[0] for h in (step, -step))
        slope = np.vdot(dy, np.subtract(up, down)) / (2 * step)
        assert_close(np.vdot(grad, direction), slope, tolerance=1e-7, name=name)


def test_groups_of_a_named_axis_against_numpy(x64):
    x, groups = normal((4, 5, 3), "float64"), [[3, 0], [1, 2]]
    one = partial(reference.moments, axis_name="i", axis_index_groups=groups)
    var = jax.jit(jax.vmap(one, axis_name="i"))(x).var
    assert_close(var, np.stack([x[groups[group]].var((0, 1)) for group in (0, 1, 1, 0)]))


@pytest.mark.parametrize(
    ("activation", "textbook"),
    [
        *((name, getattr(jax.nn, name)) for name in activations.NAMES if hasattr(jax.nn, name)),
        ("abs", jnp.abs),
        (activations.ClippedRelu(-1), lambda x: jnp.minimum(jnp.maximum(x, 0), -1)),
        (activations.Gelu(approximate=False), partial(jax.nn.gelu, approximate=False)),
        (activations.Tanh(0.5, 3), lambda x: 3 * jnp.tanh(x / 2)),
        (activations.Power(1, 2, 3), lambda x: jnp.maximum(1 + 2 * x, 0) ** 3),
    ],
    ids=lambda case: str(case) if isinstance(case, str | activations.Activation) else "jax",
)
def test_activation_against_jax(x64, activation, textbook):
    def both(x):
        functions = (partial(reference.activate, activation), textbook)
        return [jax.vmap(jax.value_and_grad(f))(x) for f in functions]

    assert_close(*jax.jit(both)(normal(100, "float64", std=4)))


@pytest.mark.parametrize(
    ("name", "x", "slope"),
    [("sigmoid", 60, np.exp(-60)), ("tanh", -30, 4 * np.exp(-60)), ("elu", -60, np.exp(-60))],
)
def test_tails_survive(x64, name, x, slope):
    assert_close(jax.jit(jax.grad(partial(reference.activate, name)))(np.float64(x)), slope)
