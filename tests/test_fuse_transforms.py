"""`jbn.fuse` inside and around JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import (
    TOLERANCE,
    TRAINS,
    assert_same,
    convolutions,
    distance,
    error,
    layer,
    layer_parameters,
    with_gradients,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import normal

import jbn

X, PARAMETERS = normal((8, 4, 4, 4), mean=0.3), layer_parameters()


def mesh(axis_type):
    return jax.make_mesh((4,), ("batch",), (axis_type,), devices=jax.devices("cpu"))


def pooled(parameters, x, **options):
    """Pooling puts constants into a body that had none."""
    y = layer(parameters, x, **options)
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME")


def scanned(parameters, x):
    def step(x, scale):
        y = pooled((parameters[0], scale, parameters[2]), x)
        return y, y.sum()

    return lax.scan(step, x, jnp.stack([parameters[1], -parameters[1]]), reverse=True)


def shard_mapped(fn, **options):
    specs = {"in_specs": (P(), P("batch")), "out_specs": P("batch")}
    return jax.shard_map(fn, mesh=mesh(AxisType.Auto), **specs, **options)


def pmapped(fn):
    mapped = jax.pmap(fn, "batch", in_axes=(None, 0), devices=jax.devices("cpu"))
    return lambda parameters, x: mapped(parameters, x.reshape(4, -1, *x.shape[1:]))


def vmapped(fn):
    mapped = jax.vmap(fn, (None, 0), axis_name="batch")
    return lambda parameters, x: mapped(parameters, x.reshape(4, -1, *x.shape[1:]))


synchronized = functools.partial(pooled, axis_name="batch")
AROUND = {
    "scan": scanned,
    "jit": jax.jit(pooled),
    "jit with shardings": jax.jit(pooled, out_shardings=NamedSharding(mesh(AxisType.Auto), P())),
    "remat": jax.checkpoint(pooled),
    "cond": lambda p, x: lax.cond(x.sum() > 0, pooled, lambda _, x: x, p, x),
    "shard_map": shard_mapped(synchronized),
    "shard_map, apart": shard_mapped(pooled),
    "shard_map, unchecked": shard_mapped(synchronized, check_vma=False),
    "pmap": pmapped(synchronized),
}


@pytest.mark.parametrize("name", AROUND)
def test_it_enters(name):
    assert convolutions(jbn.fuse(AROUND[name]), PARAMETERS, X) == [TRAINS]


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.slow
def test_what_it_enters_keeps_its_values_and_gradients(name):
    assert_same(AROUND[name], PARAMETERS, X)


def test_it_enters_a_while_loop():
    def fn(parameters, x, times):
        step = lambda carry: (carry[0] + 1, pooled(parameters, carry[1]))  # noqa: E731
        return lax.while_loop(lambda carry: carry[0] < times, step, (0, x))

    assert convolutions(jbn.fuse(fn), PARAMETERS, X, 2) == [TRAINS]
    assert error(*(jax.jit(f)(PARAMETERS, X, 2) for f in (jbn.fuse(fn), fn))) < TOLERANCE


@pytest.mark.parametrize("transform", [shard_mapped, vmapped, pmapped])
@pytest.mark.slow
def test_inside_a_mapped_axis(transform):
    fused = transform(jbn.fuse(synchronized))
    assert convolutions(fused, PARAMETERS, X) == [TRAINS]
    assert_same(transform(synchronized), PARAMETERS, X, fused=fused)


@pytest.mark.slow
def test_around_vmap():
    assert_same(vmapped(synchronized), PARAMETERS, X)


def test_a_variance_across_devices_does_not_cancel():
    identity = np.eye(4, dtype="float32")[None, None], np.ones(4, "float32"), np.zeros(4, "float32")
    fn = shard_mapped(functools.partial(layer, activation=lambda y: y, axis_name="batch"))
    x = (X + 3000).astype("float64")
    expected = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2))
    assert distance(jax.jit(jbn.fuse(fn))(identity, x.astype("float32")), expected) < 1e-3


@pytest.mark.slow
def test_a_batch_on_explicit_axes():
    def fn(parameters, x):
        return layer(parameters, layer(parameters, x))

    expected = jax.jit(with_gradients(fn))(PARAMETERS, X)  # lax has no gradient on such axes.
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, P("batch"))
        assert convolutions(jbn.fuse(fn), PARAMETERS, x) == [TRAINS] * 2
        actual = jax.jit(with_gradients(jbn.fuse(fn)))(PARAMETERS, x)
    assert distance(actual, expected) < TOLERANCE


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    def loss(parameters):
        smooth = functools.partial(layer, parameters, activation=jax.nn.silu)
        return jnp.sin(smooth(smooth(X))).sum()

    def derivatives(loss):
        return jax.jvp(jax.value_and_grad(loss), (PARAMETERS,), (layer_parameters(seed=8),))

    actual, expected = (jax.jit(derivatives, static_argnums=0)(f) for f in (jbn.fuse(loss), loss))
    assert error(actual, expected) < TOLERANCE


@pytest.mark.slow
def test_outside_jit():
    actual, expected = (with_gradients(f)(PARAMETERS, X) for f in (jbn.fuse(layer), layer))
    assert error(actual, expected) < TOLERANCE
