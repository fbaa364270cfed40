"""A `Pending` under JAX's transforms, and where it is taken for an array."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from support import check, normal

import jbn
from jbn.linen import ConvBatchNorm
from jbn.testing import assert_close

X, KERNELS = normal((4, 4, 4, 4)), normal((3, 1, 1, 4, 4), seed=1, std=0.5)


def layer(ops, x, kernel, scale=None):
    options = {"activation": "silu", "defer": True, "precision": "highest"}
    return ops.conv_batch_norm_train(x, kernel, scale, **options)[0]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("start", ["of", "layer"])
@pytest.mark.quick(0, 3)
def test_deferred_layers_scan(train, start):
    class Block(nn.Module):
        defer: bool

        @nn.compact
        def __call__(self, x, _):
            make = partial(
                ConvBatchNorm, 4, (1, 1), use_running_average=not train, defer=self.defer
            )
            return make(activation="relu")(make()(x), residual=x), None

    class Stack(nn.Module):
        defer: bool

        @nn.compact
        def __call__(self, x):
            if start == "layer":
                x = ConvBatchNorm(4, (1, 1), use_running_average=not train, defer=self.defer)(x)
            axes = {"params": 0, "batch_stats": 0}
            blocks = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=3)
            x, _ = blocks(self.defer)(jbn.Pending.of(x) if self.defer else x, None)
            return jbn.Pending.of(x).value()

    shapes = jax.eval_shape(Stack(False).init, jax.random.key(0), X)
    variables = jax.tree.map(
        lambda s: np.exp(normal(s.shape, std=0.5)) - 0.3 * (s.ndim > 2), shapes
    )
    apply = [partial(Stack(defer).apply, mutable="batch_stats") for defer in (True, False)]
    assert_close(*(jax.jit(fn)(variables, X) for fn in apply))


def test_it_is_right_along_any_axis_of_a_vmap():
    def mapped(ops, xs):
        return jax.vmap(lambda x: layer(ops, x, KERNELS[0]), out_axes=1)(xs).value()

    check(jbn, mapped, normal((4,) * 5))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda p: p + X,
        lambda p: jnp.asarray(X) * p,
        lambda p: jnp.concatenate([p, X]),
        lambda p: nn.Dropout(0.5, deterministic=False).apply(
            {}, p, rngs={"dropout": jax.random.key(0)}
        ),
        lambda p: nn.Dense(3).init(jax.random.key(0), p),
        lambda p: p.mean(),
        jax.nn.relu,
        np.asarray,
    ],
)
def test_taking_it_for_an_array_is_an_error_that_names_value(misuse):
    with pytest.raises((TypeError, AttributeError), match=r"\.value\(\)"):
        misuse(layer(jbn, X, KERNELS[0]))


@pytest.mark.parametrize(("inner", "outer"), [(1, 0), (0, 1), (2, 0), (0, 2), (2, 2), (0, 0)])
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.quick(0)
def test_second_derivatives_where_each_order_sees_another_layer(inner, outer, mode):
    """One layer is then differentiated by its rule, and the next through the rule's own steps."""

    def second(ops, *args):
        def loss(first, second, scale):
            return jnp.sin(
                layer(ops, layer(ops, np.float64(X), first, scale), second).value()
            ).sum()

        return mode(lambda *args: jnp.sin(jax.grad(loss, inner)(*args)).sum(), outer)(*args)

    with jax.enable_x64(True):
        args = jax.tree.map(np.float64, (*KERNELS[:2], np.array([1.0, 0.0, -0.5, 2.0])))
        found, expected = (jax.jit(partial(second, ops))(*args) for ops in (jbn, jbn.reference))
    assert_close(found, expected, tolerance=1e-10)
