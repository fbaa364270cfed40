"""A chain of fused layers under JAX's transforms, and over devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    chain_inputs,
    check,
    fused_infer,
    fused_inputs,
    fused_train,
    normal,
    with_gradient,
)

import jbn
from jbn import reference
from jbn.testing import assert_close, assert_matches_reference

slow = partial(pytest.param, marks=pytest.mark.slow)
BY_BATCH = {"x": P("d"), "kernel": P(), "scale": P(), "bias": P(), "next": P()}


def block_inputs(dtype="float32"):
    first, second = chain_inputs(dtype)
    return first | {"next": second["kernel"]}


def block(ops, inputs, **options):
    """Two links, a skip path and a pool: the output, and the moments of the second link."""
    first = {name: value for name, value in inputs.items() if name != "next"}
    x, _ = fused_train(ops, first, activation="sigmoid", defer=True, **options)
    x = ops.max_pool(x, (2, 1))
    second = {"x": x, "kernel": inputs["next"]}
    y, moments, skip = fused_train(ops, second, activation="tanh", return_input=True, **options)
    return y * skip, moments


def output(ops, inputs, **options):
    return block(ops, inputs, **options)[0]


def inference(ops, inputs):
    statistics = {"mean": inputs["bias"], "var": jnp.exp(inputs["scale"])}
    given = {name: value for name, value in inputs.items() if name != "next"}
    return fused_infer(ops, given | statistics, residual=inputs["x"], activation="tanh")


def expected_of(fn, inputs):
    with jax.enable_x64(True):
        return jax.jit(with_gradient(partial(fn, reference)))(jax.tree.map(np.float64, inputs))


def four_cpus(axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices("cpu")[:4]), ("d",), axis_types=(axis_type,))


@pytest.mark.slow
def test_an_eager_call_compiles_once(caplog):
    inputs = block_inputs()
    block(jbn, inputs)
    with jax.log_compiles():
        block(jbn, inputs)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("fn", [output, inference])
def test_forward_mode(fn):
    def push(ops, inputs, tangents):
        return jax.jvp(partial(fn, ops), (inputs,), (tangents,))

    inputs = block_inputs()
    check(jbn, push, inputs, jax.tree.map(np.flip, inputs), gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [output, inference])
def test_second_derivatives(fn):
    check(jbn, lambda ops, inputs: with_gradient(partial(fn, ops))(inputs), block_inputs("float64"))


@pytest.mark.slow
def test_third_derivative():
    first = fused_inputs((2, 3, 2), (1, 2, 2), "float64")

    def derivative(ops, x):
        def along(t):
            y, _ = fused_train(ops, first | {"x": x + t * x**2}, activation="sigmoid", defer=True)
            return fused_train(ops, first | {"x": y})[1].var.sum()

        return jax.grad(jax.jacfwd(jax.grad(along)))(0.0)

    check(jbn, derivative, first["x"], gradients=False)


@pytest.mark.parametrize("mapped", ["next", slow("x scale")])
def test_vmap(mapped):
    inputs = block_inputs()
    inputs |= {name: np.stack([inputs[name], np.flip(inputs[name])], 1) for name in mapped.split()}
    axes = {name: 1 if name in mapped.split() else None for name in inputs}

    def batched(ops, inputs):
        return jax.vmap(lambda one: (block(ops, one), inference(ops, one)), (axes,))(inputs)

    check(jbn, batched, inputs)


@pytest.mark.slow
def test_a_pending_leaves_a_vmap():
    def members(ops, inputs, kernels):
        def member(kernel):
            return fused_train(ops, inputs | {"kernel": kernel}, activation="relu", defer=True)[0]

        pending = jax.vmap(member)(kernels)
        return pending.value(), jax.vmap(partial(ops.max_pool, window=2))(pending).value()

    check(jbn, members, fused_inputs(), normal((2, 1, 1, 4, 6)))


@pytest.mark.slow
def test_groups_of_a_named_vmap():
    def shards(ops, inputs):
        one = partial(block, ops, axis_name="i", axis_index_groups=[[0, 3], [1, 2]])
        axes = {name: 0 if name == "x" else None for name in inputs}
        return jax.vmap(one, (axes,), axis_name="i")(inputs)

    inputs = block_inputs()
    check(jbn, shards, inputs | {"x": inputs["x"][:, None]})


@pytest.mark.slow
def test_a_scan_of_checkpoints_carries_a_pending():
    def network(ops, first, kernels):
        def layer(x, kernel):
            return fused_train(
                ops, first | {"x": x, "kernel": kernel}, activation="tanh", defer=True
            )

        start, _ = layer(first["x"], first["kernel"])
        y, moments = jax.lax.scan(jax.checkpoint(layer), start, kernels)
        return y.value(), moments

    check(jbn, network, chain_inputs()[0], normal((3, 2, 1, 4, 4), seed=1, std=0.3))


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "check_vma"), [(output, True), (output, False), (inference, True)])
def test_shard_map(fn, check_vma):
    local = partial(fn, jbn, axis_name="d") if fn is output else partial(fn, jbn)
    specs = {"in_specs": (BY_BATCH,), "out_specs": P("d"), "check_vma": check_vma}
    sharded = jax.shard_map(local, mesh=four_cpus(), **specs)
    assert_matches_reference(sharded, partial(fn, reference), block_inputs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "axis_type"),
    [
        (output, AxisType.Explicit),
        (output, AxisType.Auto),
        (inference, AxisType.Explicit),
    ],
)
def test_sharded_jit(fn, axis_type):
    mesh, inputs = four_cpus(axis_type), block_inputs()
    placed = {k: jax.device_put(v, NamedSharding(mesh, BY_BATCH[k])) for k, v in inputs.items()}
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradient(partial(fn, jbn))).lower(placed).compile()
    assert_close(compiled(placed), expected_of(fn, inputs))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("fn", [output, inference])
def test_export_with_a_symbolic_batch(fn):
    inputs = block_inputs()
    specs = jax.export.symbolic_args_specs(inputs, dict.fromkeys(inputs, "...") | {"x": "n, ..."})
    exported = jax.export.export(jax.jit(with_gradient(partial(fn, jbn))))(specs)
    assert_close(exported.call(inputs), expected_of(fn, inputs))
