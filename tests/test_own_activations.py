"""A user's own activation keeps its meaning inside the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HAS_KERNELS, check, fused_inputs, fused_train, normal, train, train_inputs

import jbn
from jbn import activations
from jbn._src.mosaic import substitutes


def own(function):
    class Own(activations.Activation):
        def value(self, x):
            return function(x)

        def pull(self, dy, x):
            return jax.vjp(function, x)[1](dy)[0]

    return Own()


@jax.jit
def relu(x):
    return jnp.where(x > 0, x, 0.25 * x)


class StraightThrough(activations.Relu):
    def pull(self, dy, x):
        return dy


FUNCTIONS = {
    "named relu": relu,
    "even power": lambda x: (x / 2) ** 4.0,
    "odd power": lambda x: (x / 2) ** 7.0,
    "sine": lambda x: jnp.sin(x) + jnp.log(1 + x * x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.core
@pytest.mark.quick(0)
def test_values_and_gradients_are_its_own(ops, name):
    check(ops, train, train_inputs(), activation=own(FUNCTIONS[name]))


@pytest.mark.slow
def test_a_convolutions_kernels_take_one_too(ops):
    inputs = fused_inputs((2, 6, 6, 8), (3, 3, 1, 8))

    def chain(ops, inputs):
        pending, _ = fused_train(ops, inputs, groups=8, activation=own(relu), defer=True)
        return fused_train(ops, inputs | {"x": pending}, groups=8)[0]

    check(ops, chain, inputs)


def test_an_overridden_derivative_is_not_replaced_by_the_gate(ops):
    inputs = train_inputs((8, 8), residual=True)
    options = {"residual": inputs.pop("residual"), "activation": StraightThrough()}
    gradient = jax.grad(lambda inputs: ops.batch_norm_train(**inputs, **options)[0].sum())(inputs)
    assert (gradient["bias"] == 8).all()


@pytest.mark.parametrize("exponent", [-3.0, -2.0, -0.5, 0.0, 2.5, 4.0, 5.0, 6.0])
def test_a_power_is_substituted_on_its_whole_domain(exponent):
    x = np.float32([-np.e, -1, -0.3, 0, 0.3, 1, 7, np.inf, np.nan])
    fixed = jax.jit(partial(substitutes.call, lambda x: x**exponent))(x)
    traced = jax.jit(partial(substitutes.call, jnp.power))(x, np.full_like(x, exponent))
    for found in (fixed, traced):
        np.testing.assert_allclose(found, jnp.power(x, exponent), rtol=1e-5)


@pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
@pytest.mark.parametrize(
    ("function", "named"), [(jnp.arctan, "atan"), (jax.nn.softmax, "reduce_sum")]
)
def test_what_a_kernel_cannot_compute_goes_to_xla(function, named):
    layer = partial(jbn.batch_norm_train, activation=own(function))
    (step,) = jbn.explain(layer, normal((4, 8)), platform="cuda")
    assert step.path == "xla"
    assert named in step.reason
