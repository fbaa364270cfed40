"""`jbn.default_implementation`, and what exporters and checkpoint policies see."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.extend.core import jaxprs_in_params
from support import HAS_KERNELS, lowered_for_cuda, normal

import jbn
from jbn._src.steps.convolution import Convolution
from jbn.linen import BatchNorm, Conv, ConvBatchNorm

X, KERNEL = normal((4, 6, 6, 8), "bfloat16"), normal((1, 1, 8, 8))
ONE_DEVICE = jax.sharding.Mesh(jax.devices()[:1], ("device",))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = BatchNorm(not train, activation="silu")(Conv(8, (3, 3), feature_group_count=8)(x))
        layer = partial(ConvBatchNorm, 8, (1, 1), use_running_average=not train, dtype="bfloat16")
        y, skip = layer(activation="relu", defer=True)(x, return_input=True)
        y = layer(activation="relu", defer=True)(y, residual=skip)
        return jbn.max_pool(y, 2).value().astype("float32").sum()


def network(train=True):
    variables = jax.eval_shape(Network().init, jax.random.key(0), X)
    return lambda v, x: Network().apply(v, x, train, mutable="batch_stats")[0], variables


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def primitives(fn, *args):
    return [equation.primitive.name for equation in equations(jax.make_jaxpr(fn)(*args).jaxpr)]


@pytest.mark.parametrize("train", [True, False])
def test_xla_leaves_only_jaxs_primitives(train):
    loss, variables = network(train)
    with jax.set_mesh(ONE_DEVICE), jbn.default_implementation("xla"):
        found = primitives(loss, variables, X) + primitives(jax.grad(loss), variables, X)
    assert "conv_general_dilated" in found
    assert [name for name in found if "jbn" in name] == []


def test_the_default_is_part_of_jits_key_and_yields_to_an_argument():
    layer = jax.jit(
        lambda x, **options: jbn.batch_norm_train(x, **options)[0], static_argnames="implementation"
    )
    assert "jbn_step" in primitives(layer, X)
    with jbn.default_implementation("xla"):
        assert "jbn_step" not in primitives(layer, X)
        with jbn.default_implementation(None):
            assert "jbn_step" in primitives(layer, X)
    with jbn.default_implementation("mosaic"):
        assert "jbn_step" not in primitives(partial(layer, implementation="xla"), X)
        with pytest.raises(ValueError, match='"mosaic" cannot run'):
            jbn.conv(np.ones((1, 4, 3), "float32"), np.ones((1, 3, 3), "float32"))
    with pytest.raises(ValueError, match="implementation must be one of"):
        jbn.default_implementation("triton")


def test_the_backward_pass_follows_the_forward_pass():
    def loss(x):
        with jbn.default_implementation("xla"):
            return jbn.batch_norm_train(x, activation="relu")[0].astype("float32").sum()

    assert "jbn_step" not in primitives(jax.grad(loss), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "said"), [("xla", "False"), ("cudnn", "JBN_IMPLEMENTATION must be")]
)
def test_the_environment_sets_the_start(value, said):
    code = "import jax, jbn; print('jbn' in str(jax.make_jaxpr(jbn.moments)(jax.numpy.eye(2))))"
    environment = os.environ | {
        "JBN_IMPLEMENTATION": value,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert said in run.stdout + run.stderr


@pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
def test_init_compiles_no_kernel():
    assert "mosaic_gpu" not in lowered_for_cuda(Network().init_with_output, jax.random.key(0), X)


CONVOLUTIONS = {
    "conv": partial(jbn.conv, activation="silu"),
    "transposed": jbn.conv_transpose,
    "drop-in": lambda x, kernel: Conv(8, (1, 1), use_bias=False).apply(
        {"params": {"kernel": kernel}}, x
    ),
    "training": lambda x, kernel: jbn.conv_batch_norm_train(x, kernel, defer=True)[0].value(),
    "frozen": lambda x, kernel: jbn.conv_batch_norm_infer(x, kernel, kernel[0, 0, 0], np.ones(8)),
}


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("policy", ["conv", "dots"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.quick(5, 6, 10, 12)
def test_a_checkpoint_policy_can_save_a_convolution(name, policy, implementation):
    policies = jax.checkpoint_policies
    saving = policies.dots_saveable if policy == "dots" else policies.save_only_these_names("conv")

    def count(policy):
        block = jax.checkpoint(lambda *args: jnp.sin(CONVOLUTIONS[name](*args)), policy=policy)
        gradient = jax.value_and_grad(lambda *args: block(*args).astype("float32").sum(), (0, 1))
        with jax.set_mesh(ONE_DEVICE), jbn.default_implementation(implementation):
            jaxpr = jax.make_jaxpr(gradient)(X, KERNEL).jaxpr
        steps = [e.params["call"].program.step for e in equations(jaxpr) if "call" in e.params]
        plain = sum(e.primitive.name == "conv_general_dilated" for e in equations(jaxpr))
        return plain + sum(isinstance(step, Convolution) for step in steps)

    assert count(saving) == count(policies.nothing_saveable) - 1
