"""Convolutions on meshes that both split and replicate, held to the unsharded result.

Run as a script, it sweeps a mesh of eight devices: `python test_conv_sharding.py FIRST LAST`.
"""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)

from support import small_integers

import jbn
from jbn.testing import assert_close

slow = partial(pytest.param, marks=pytest.mark.slow)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def mesh_of(*axis_types):
    devices = np.reshape(jax.devices("cpu")[: 2 ** len(axis_types)], (2,) * len(axis_types))
    return Mesh(devices, tuple("abc"[: len(axis_types)]), axis_types=axis_types)


def with_gradients(fn):
    def both(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(jax.tree.map(lambda y: jnp.round(2 * jnp.cos(jnp.round(y, 1))), y))

    return both


def conv(x, kernel, **options):
    return with_gradients(partial(jbn.conv, **options))(x, kernel)


def backward(x, kernel, **options):
    y = jbn.conv(x, kernel, **options)
    return (
        jbn.conv_backward_data(y, kernel, x.shape, **options),
        jbn.conv_backward_weights(y, x, kernel.shape, **options),
    )


def transpose(x, kernel, **options):
    return with_gradients(partial(jbn.conv_transpose, **options))(x, kernel)


def general(x, kernel, stride=1, groups=1, **options):
    space, count = "DHW"[2 - x.ndim :], x.ndim - 2
    numbers = (f"N{space}C", f"{space}IO", f"N{space}C")
    sizes = ((stride,) * count, [(-1, 3)] * count, None, None, numbers, groups)
    fn = lambda x, kernel: jbn.conv_general_dilated(x, kernel, *sizes, **options)  # noqa: E731
    return with_gradients(fn)(x, kernel)


def second_order(x, kernel, **options):
    return with_gradients(partial(conv, **options))(x, kernel)


def ensemble(x, kernel, **options):
    members = jax.vmap(partial(jbn.conv, **options))
    return with_gradients(members)(jnp.stack([x, -x]), jnp.stack([kernel, 2 * kernel]))


def fused(x, kernel, **options):
    def layer(x, kernel):
        trained = jbn.conv_batch_norm_train(x, kernel, defer=True, **options)[0].value()
        frozen = jbn.conv_batch_norm_infer(x, kernel, jnp.zeros(8), jnp.ones(8), **options)
        return jnp.sin(trained + frozen / 16).sum()

    return jax.grad(layer, (0, 1))(x, kernel)


def assert_as_unsharded(fn, mesh, specs, told, *, count=2, **options):
    """Returns the compiled text. `told` is how the program learns of the shardings."""
    x = small_integers((4, *[8, 4, 4][:count], 8))
    kernel = small_integers((*[3, 3, 1][:count], 8 // options.get("groups", 1), 8), seed=1)
    arrays, shardings = (x, kernel), tuple(NamedSharding(mesh, spec) for spec in specs)
    bound = partial(fn, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(bound)(*arrays)
    if told == "in_shardings":
        jitted = jax.jit(bound, in_shardings=shardings)
    elif told == "constraint":
        jitted = jax.jit(lambda *args: bound(*lax.with_sharding_constraint(args, shardings)))
    else:
        jitted, arrays = jax.jit(bound), jax.device_put(arrays, shardings)
    with jax.set_mesh(mesh if told == "set_mesh" else None):
        compiled = jitted.lower(*arrays).compile()
    assert_close(compiled(*arrays), expected, **({} if fn is fused else {"tolerance": 0}))
    return compiled.as_text()


@pytest.mark.parametrize("told", ["in_shardings", slow("constraint"), slow("arrays")])
@pytest.mark.parametrize(("fn", "groups"), [(conv, 8), slow(conv, 1), slow(fused, 8)])
def test_a_batch_on_one_of_two_axes_counts_once_and_stays_in_place(fn, groups, told):
    text = assert_as_unsharded(fn, mesh_of(AUTO, AUTO), (P("a"), P()), told, groups=groups)
    assert set(re.findall(r" (all-[\w-]+|collective-permute)\(", text)) == {"all-reduce"}


@pytest.mark.parametrize(
    "kernel_spec", [P(None, None, "b"), slow(P()), slow(P(None, None, None, "b"))]
)
def test_rows_on_one_of_two_axes_count_once(kernel_spec):
    assert_as_unsharded(conv, mesh_of(AUTO, AUTO), (P(None, "a"), kernel_spec), "in_shardings")


@pytest.mark.slow
def test_second_derivatives_of_split_depthwise_channels():
    specs = (P(None, None, None, None, ("a", "b")), P())
    assert_as_unsharded(second_order, mesh_of(AUTO, AUTO), specs, "arrays", count=3, groups=8)


@pytest.mark.slow
@pytest.mark.parametrize("first", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_an_ensemble_of_depthwise_layers_on_a_sharded_batch(first):
    assert_as_unsharded(ensemble, mesh_of(first, AUTO), (P("a"), P()), "set_mesh", groups=8)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(("spec", "groups"), [(P("a"), 8), slow(P(None, "a"), 1)])
def test_what_goes_to_lax_counts_once(spec, groups, implementation):
    options = {"groups": groups, "implementation": implementation}
    assert_as_unsharded(general, mesh_of(AUTO, AUTO), (spec, P()), "arrays", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "groups"), [(P("a"), 8), (P(None, "b", None, "a"), 1)])
def test_second_derivatives_of_what_goes_to_lax(spec, groups):
    def twice(x, kernel, groups):
        both = with_gradients(partial(general, groups=groups, implementation="xla"))
        return both(x, kernel)

    assert_as_unsharded(twice, mesh_of(AUTO, AUTO), (spec, P()), "arrays", groups=groups)


@pytest.mark.parametrize("groups", [1, 8])
def test_one_device_runs_the_convolutions_of_lax(groups):
    def convolutions(fn):
        x, kernel = small_integers((4, 8, 4, 8)), small_integers((3, 3, 8 // groups, 8))
        text = jax.jit(with_gradients(fn)).lower(x, kernel).as_text()
        assert "sharding" not in text
        return sorted(re.findall(r"stablehlo.convolution\(.*?\)(.*)", text))

    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
    plain = partial(lax.conv_general_dilated, window_strides=(2, 2), padding="SAME", **options)
    assert convolutions(partial(jbn.conv, stride=2, groups=groups)) == convolutions(plain)


def check_drawn_case(seed, axes):
    rng = np.random.default_rng([seed, axes])

    def pick(*values):
        return values[rng.integers(len(values))]

    def spec(*places):
        """Gives each mesh axis to one of `places`, or leaves it to replicate."""
        chosen = {name: pick(None, *places) for name in "abc"[:axes]}
        return P(*(tuple(n for n in chosen if chosen[n] == i) or None for i in range(count + 2)))

    functions = [conv, backward, transpose, general, second_order, ensemble, fused]
    fn, count, groups = functions[seed % len(functions)], pick(1, 2, 2, 3), pick(1, 1, 2, 8)
    types = pick(*[(AUTO,) * axes] * 3, (EXPLICIT,) * axes, (EXPLICIT, *[AUTO] * (axes - 1)))
    told = "set_mesh" if EXPLICIT in types else pick("arrays", "in_shardings", "constraint")
    specs = spec(0, 1, count + 1), pick(P(), spec(count + 1, count + (groups > 1)))
    if fn is general and EXPLICIT in types:  # `lax` would need `out_sharding`.
        specs = spec(0, 1), P()
    if len(specs[0][0] or ()) == 3:  # The batch is 4.
        specs = P(("a", "b")), specs[1]
    options = {"count": count, "groups": groups, "stride": pick(1, 2)}
    print(seed, fn.__name__, types, specs, told, options, flush=True)
    assert_as_unsharded(fn, mesh_of(*types), specs, told, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7))
def test_drawn_cases_on_four_devices(seed):
    check_drawn_case(seed, 2)


@pytest.mark.slow
def test_eight_devices():
    done = subprocess.run([sys.executable, __file__, "0", "7"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    batch_and_channels = (P("a", None, None, "b"), P())
    assert_as_unsharded(conv, mesh_of(*[EXPLICIT] * 3), batch_and_channels, "arrays", groups=8)
    for seed in range(*map(int, sys.argv[1:])):
        check_drawn_case(seed, 3)
