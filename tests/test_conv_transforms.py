"""Convolution under JAX's transforms, over devices, and as XLA receives it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import check, conv_inputs, convolve, lowered_for_cuda, normal, with_gradient

import jbn
from jbn import reference
from jbn.testing import assert_close, assert_matches_reference

slow = partial(pytest.param, marks=pytest.mark.slow)
BY_BATCH = {"x": P("d"), "kernel": P(), "bias": P(), "residual": P("d")}


def layer(ops, inputs):
    return convolve(ops, inputs, activation="tanh")


def adjoints(ops, inputs):
    x, kernel, dy = inputs["x"], inputs["kernel"], inputs["residual"]
    dx = ops.conv_transpose(dy, kernel, inputs["bias"][:4], precision="highest")
    return dx, ops.conv_backward_weights(dy, x, kernel.shape, precision="highest")


def expected_of(fn, inputs):
    with jax.enable_x64(True):
        return jax.jit(with_gradient(partial(fn, reference)))(jax.tree.map(np.float64, inputs))


def four_cpus(axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices("cpu")[:4]), ("d",), axis_types=(axis_type,))


@pytest.mark.parametrize("fn", [layer, slow(adjoints)])
def test_forward_mode(xla_ops, fn):
    def push(ops, inputs, tangents):
        return jax.jvp(partial(fn, ops), (inputs,), (tangents,))

    inputs = conv_inputs()
    check(xla_ops, push, inputs, jax.tree.map(np.flip, inputs), gradients=False)


@pytest.mark.parametrize("fn", [layer, slow(adjoints)])
def test_second_derivatives(fn):
    check(jbn, lambda ops, inputs: with_gradient(partial(fn, ops))(inputs), conv_inputs())


@pytest.mark.slow
def test_third_derivative():
    def derivative(ops, inputs):
        def along(t):
            return layer(ops, jax.tree.map(lambda v: v + t * jnp.flip(v), inputs)).sum()

        return jax.grad(jax.jacfwd(jax.grad(along)))(0.0)

    check(jbn, derivative, conv_inputs(dtype="float64"), gradients=False)


@pytest.mark.parametrize("mapped", ["kernel", slow("x"), slow("bias"), slow("x kernel residual")])
def test_vmap(xla_ops, mapped):
    inputs = conv_inputs(kernel_shape=(3, 2, 2, 6))
    inputs |= {name: np.stack([inputs[name], np.flip(inputs[name])], 1) for name in mapped.split()}
    axes = {name: 1 if name in mapped.split() else None for name in inputs}

    def batched(ops, inputs):
        one = partial(convolve, ops, groups=2, activation="tanh")
        return jax.vmap(one, (axes,), axis_name="members")(inputs)

    check(xla_ops, batched, inputs)


@pytest.mark.slow
def test_gradients_per_example():
    def per_example(ops, x, kernel):
        gradient = jax.grad(lambda k, x: layer(ops, {"x": x[None], "kernel": k}).sum())
        return jax.vmap(gradient, (None, 0))(kernel, x)

    inputs = conv_inputs()
    check(jbn, per_example, inputs["x"], inputs["kernel"], gradients=False)


@pytest.mark.slow
def test_scan_of_checkpoints():
    def network(ops, x, kernels):
        step = jax.checkpoint(lambda x, kernel: (layer(ops, {"x": x, "kernel": kernel}), None))
        return jax.lax.scan(step, x, kernels)[0]

    check(jbn, network, normal((2, 5, 4)), normal((3, 2, 4, 4), seed=1, std=0.3))


@pytest.mark.parametrize("check_vma", [True, slow(False)])
def test_shard_map(xla_ops, check_vma):
    specs = {"in_specs": (BY_BATCH,), "out_specs": P("d"), "check_vma": check_vma}
    sharded = jax.shard_map(partial(layer, xla_ops), mesh=four_cpus(), **specs)
    assert_matches_reference(sharded, partial(layer, reference), conv_inputs())


@pytest.mark.parametrize(
    ("fn", "axis_type", "specs"),
    [
        (layer, AxisType.Explicit, BY_BATCH),
        slow(layer, AxisType.Auto, BY_BATCH),
        slow(adjoints, AxisType.Explicit, BY_BATCH),
        slow(layer, AxisType.Explicit, BY_BATCH | {"kernel": P(None, None, "d"), "residual": P()}),
        slow(layer, AxisType.Explicit, BY_BATCH | {"x": P(None, None, None, "d")}),
    ],
)
def test_sharded_jit(fn, axis_type, specs):
    mesh, inputs = four_cpus(axis_type), conv_inputs()
    placed = {
        name: jax.device_put(v, NamedSharding(mesh, specs[name])) for name, v in inputs.items()
    }
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradient(partial(fn, jbn))).lower(placed).compile()
    assert_close(compiled(placed), expected_of(fn, inputs))
    if specs == BY_BATCH:
        assert "all-gather" not in compiled.as_text()


@pytest.mark.slow
def test_explicit_sharding_without_a_mesh_in_context():
    inputs, sharding = conv_inputs(), NamedSharding(four_cpus(AxisType.Explicit), P("d"))
    y = layer(jbn, inputs | {"x": jax.device_put(inputs["x"], sharding)})
    assert y.sharding.spec[0] == "d"
    assert_close(y, expected_of(layer, inputs)[0])


@pytest.mark.parametrize("sizes", ["n, 6, 5, _", slow("n, h + 2, w + 2, _")])
def test_export_with_symbolic_sizes(sizes):
    inputs = conv_inputs()
    shapes = {"x": sizes, "residual": sizes, "kernel": "...", "bias": "..."}
    specs = jax.export.symbolic_args_specs(inputs, shapes)
    exported = jax.export.export(jax.jit(with_gradient(partial(layer, jbn))))(specs)
    assert_close(exported.call(inputs), expected_of(layer, inputs))


def test_an_eager_call_compiles_once(caplog):
    inputs = conv_inputs()
    layer(jbn, inputs)
    with jax.log_compiles():
        layer(jbn, inputs)
    assert not caplog.records


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_gradient_holds_three_convolutions_in_the_inputs_type(activation):
    fn = partial(convolve, jbn, activation=activation, implementation="xla")
    text = lowered_for_cuda(with_gradient(fn), conv_inputs(dtype="bfloat16"))
    assert re.findall(r"stablehlo.convolution.*x(\w+)>", text) == ["bf16"] * 3


def test_bias_residual_and_relu_keep_the_form_that_cudnn_takes():
    inputs = {name: value.astype("bfloat16") for name, value in conv_inputs().items()}
    text = lowered_for_cuda(partial(convolve, jbn, activation="relu", implementation="xla"), inputs)
    on_output = re.findall(r"stablehlo.(?!broadcast)(\w+).*tensor<4x6x5x6x(\w+)>\n", text)
    assert on_output == [(name, "bf16") for name in ("convolution", "add", "add", "maximum")]


def test_the_default_precision_is_read_when_tracing():
    def precise(inputs):
        with jax.default_matmul_precision("highest"):
            return jbn.conv(**inputs, implementation="xla")

    text = lowered_for_cuda(with_gradient(precise), conv_inputs())
    assert text.count("precision HIGHEST") == 6


def test_explain_names_the_steps_and_their_geometry():
    fn = partial(convolve, jbn, stride=(2, 1), groups=2, activation=jnp.sin, implementation="xla")
    steps = jbn.explain(
        with_gradient(fn), {"x": normal((4, 6, 5, 4)), "kernel": normal((3, 2, 2, 6))}
    )
    names = ["convolution (activation unfused)", "data gradient", "weight gradient"]
    shapes = "float32[4, 6, 5, 4] * [3, 2, 2, 6] stride 2x1 groups 2"
    assert list(steps) == [("conv", name, shapes, "xla", 'implementation="xla"') for name in names]


def test_a_gradient_that_nothing_needs_is_not_computed():
    inputs = conv_inputs()
    gradient = jax.grad(lambda kernel: layer(jbn, inputs | {"kernel": kernel}).sum())
    steps = jbn.explain(gradient, inputs["kernel"])
    assert [step.step for step in steps] == ["convolution", "weight gradient"]
