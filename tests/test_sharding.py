"""Batches spread over devices, held to the reference on the whole batch."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    HAS_HOPPER,
    check,
    infer,
    infer_inputs,
    normal,
    random_mask,
    train_inputs,
    train_through_moments,
)

import jbn
from jbn import reference
from jbn.testing import assert_close, assert_matches_reference

each_vma_mode = pytest.mark.parametrize("check_vma", [True, False], ids=["vma", "no_vma"])


def line_of_devices(ops, count=None):
    """Up to four devices; real kernels get the GPUs, even if there is only one."""
    devices = jax.devices(None if HAS_HOPPER and ops.implementation == "mosaic" else "cpu")
    if count and len(devices) < count:
        pytest.skip(f"needs {count} devices")
    return Mesh(np.array(devices[: count or 4]), ("d",))


def by_rows(inputs):
    return {name: P("d") if value.ndim > 1 else P() for name, value in inputs.items()}


@each_vma_mode
@pytest.mark.parametrize("masked", [False, True], ids=["all", "masked"])
def test_shard_map_merges_moments(ops, check_vma, masked):
    inputs = train_inputs((8, 5, 8), residual=True)
    if masked:
        inputs["mask"] = random_mask((8, 5, 1))
        inputs["mask"][:2] = False  # One device has nothing to count.
    sharded = jax.shard_map(
        partial(train_through_moments, ops, activation="silu", axis_name="d"),
        mesh=line_of_devices(ops),
        in_specs=(by_rows(inputs),),
        out_specs=(P("d"), P()),
        check_vma=check_vma,
    )
    whole = partial(train_through_moments, reference, activation="silu")
    assert_matches_reference(sharded, whole, inputs)


@each_vma_mode
def test_shard_map_with_groups(ops, check_vma):
    def local(x, scale):
        return ops.batch_norm_train(x, scale, axis_name="d", axis_index_groups=[[0, 2], [3, 1]])[0]

    def by_parity(x, scale):
        y, _ = jax.vmap(reference.batch_norm_train, (1, None), 1)(x.reshape(2, 2, 5, 8), scale)
        return y.reshape(x.shape)

    specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "check_vma": check_vma}
    sharded = jax.shard_map(local, mesh=line_of_devices(ops, 4), **specs)
    inputs = train_inputs((4, 5, 8))
    assert_matches_reference(sharded, by_parity, inputs["x"], inputs["scale"])


def test_shard_map_without_axis_name_stays_local(ops):
    inputs = infer_inputs((8, 5, 8))

    def sharded(ops, inputs, mesh):
        def local(inputs):
            y = infer(ops, inputs, activation="silu")
            return ops.batch_norm_train(y, inputs["scale"])[0]

        return jax.shard_map(local, mesh=mesh, in_specs=(by_rows(inputs),), out_specs=P("d"))(
            inputs
        )

    check(ops, sharded, inputs, mesh=line_of_devices(ops))


@each_vma_mode
def test_backward_inside_shard_map(ops, check_vma):
    def sharded(ops, inputs, dy, mesh):
        def local(inputs, dy):
            grads = ops.batch_norm_backward(dy, **inputs, axis_name="d", activation="silu")
            return grads.dx, grads.dscale, grads.dbias

        specs = {"in_specs": (by_rows(inputs), P("d")), "out_specs": P("d")}
        return jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)(inputs, dy)

    inputs, dy = train_inputs((8, 5, 8)), normal((8, 5, 8), seed=8)
    check(ops, sharded, inputs, dy, mesh=line_of_devices(ops), gradients=False)


def test_forward_mode_through_shard_map(ops):
    def push(f, x, tangent):
        return jax.jvp(lambda x: f(x)[0], (x,), (tangent,))[1]

    local = partial(ops.batch_norm_train, axis_name="d", activation="tanh")
    mesh = line_of_devices(ops)
    sharded = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=(P("d"), P()))
    whole = partial(reference.batch_norm_train, activation="tanh")
    assert_matches_reference(partial(push, sharded), partial(push, whole), *normal((2, 16, 8)))


def test_uneven_shards_are_weighted_by_count(ops):
    x = np.float32([1, 2, 3, 6, np.nan, 100])[:, None]
    mask = (np.arange(6) < 4)[:, None]
    sharded = jax.shard_map(
        lambda x, mask: ops.moments(x, mask=mask, axis_name="d"),
        mesh=line_of_devices(ops, 2),
        in_specs=P("d"),
        out_specs=P(),
    )
    assert_close(jax.jit(sharded)(x, mask), jbn.Moments([3], [3.5], [4]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("spec", "axis"),
    [(P("a", None, "b"), 2), (P("a", None, "b"), 1), (P(("a", "b")), (1, 2))],
    ids=["batch_and_features", "batch_and_plane", "per_activation"],
)
def test_sharded_jit(xla_ops, axis_type, spec, axis):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"), axis_types=(axis_type,) * 2)
    inputs = train_inputs((8, 6, 8), axis=axis, residual=True)
    dy = normal((8, 6, 8), seed=8)

    def step(ops, inputs, dy):
        def forward(inputs):
            y, moments = ops.batch_norm_train(**inputs, axis=axis, activation="silu")
            return ops.batch_norm_infer(y, moments.mean, moments.var, axis=axis)

        y, pull_back = jax.vjp(forward, inputs)
        return y, pull_back(dy)

    def place(array):
        return jax.device_put(array, NamedSharding(mesh, spec if array.shape == dy.shape else P()))

    sharded, whole = jax.jit(partial(step, xla_ops)), partial(step, reference)
    placed = jax.tree.map(place, (inputs, dy))
    with jax.set_mesh(mesh):
        compiled = sharded.lower(*placed).compile()
    y, _ = assert_matches_reference(
        lambda *_: compiled(*placed), whole, inputs, dy, gradients=False, jit=False
    )
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, spec), y.ndim)
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert not [line for line in gathers if "f32[8,6,8]" in line]
