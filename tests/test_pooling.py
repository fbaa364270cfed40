"""Max-pooling of arrays and of pending batch norms, against the reference."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType
from support import check, fused_inputs, fused_train, normal, small_integers, with_gradient

import jbn
from jbn import activations, reference
from jbn.testing import assert_close

slow = partial(pytest.param, marks=pytest.mark.slow)
OVERLAPPING = {"window": 3, "stride": 2, "padding": 1}
LARGE = {"window": (6, 5), "stride": (2, 1), "padding": 3}


def pool(ops, x, **options):
    return ops.max_pool(x, **options)


def pooled_layer(ops, inputs, *, layout=None, **options):
    pending, _ = fused_train(ops, inputs, defer=True, layout=layout, **options)
    pooled = ops.max_pool(pending, **OVERLAPPING, layout=layout)
    assert isinstance(pooled, ops.Pending)
    return pooled.value()


def test_the_reference_is_flaxs():
    x = normal((2, 7, 6, 3), "float64", mean=-2)
    with jax.enable_x64(True):
        found = jax.jit(partial(reference.max_pool, window=(3, 2), stride=2, padding="SAME"))(x)
        np.testing.assert_array_equal(found, nn.max_pool(x, (3, 2), (2, 2), "SAME"))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 7, 6, 3), "bfloat16", OVERLAPPING),
        slow((2, 7, 6, 3), "float32", {"window": 2}),
        slow(
            (2, 3, 7, 8),
            "float16",
            {"window": (3, 2), "stride": (1, 3), "padding": "SAME", "layout": "NCHW"},
        ),
        slow((2, 11, 3), "float64", {"window": 4, "stride": 3, "padding": [(3, 1)]}),
        slow((2, 4, 5, 4, 2), "float32", {"window": 2, "stride": 1, "padding": "SAME_LOWER"}),
        slow((2, 9, 9, 2), "float32", {"window": 6, "stride": 2, "padding": 2}),
    ],
)
def test_the_first_of_equal_values_wins_and_padding_never_does(shape, dtype, options):
    x = (small_integers(shape) // 2 - 3).astype(dtype)
    assert check(jbn, pool, x, **options).dtype == dtype


def value_and_gradient(fn, x, dy):
    y, pull_back = jax.vjp(fn, x)
    return y, pull_back(dy.astype(y.dtype))[0]


def assert_pools_as_the_reference(x, options, fn=None):
    """Exactly: `fn(x, dy)` gives a value and a gradient, and `dy` holds small integers."""
    ours = partial(jbn.max_pool, **options)
    dy = small_integers(jax.eval_shape(ours, x).shape, seed=1) + 5
    found = (fn or jax.jit(partial(value_and_gradient, ours)))(x, dy)
    with jax.enable_x64(True):
        theirs = partial(value_and_gradient, partial(reference.max_pool, **options))
        expected = jax.jit(theirs)(np.float64(x), dy)
    assert_close(found, expected, tolerance=0, equal_nan=True)


def hard_values(shape):
    """Ties everywhere, some NaN and infinities, and a first example that is all minus infinity."""
    choices, odds = [-np.inf, -1, 0, 1, np.inf, np.nan], [0.4, 0.3, 0.2, 0.06, 0.02, 0.02]
    x = np.random.default_rng(0).choice(np.float32(choices), shape, p=odds)
    x[0] = -np.inf
    return x


@pytest.mark.parametrize("window", [2, 28])
def test_the_rules_by_hand(window):
    rows = np.float32([[np.nan, np.nan], [np.inf, np.nan], [-np.inf, -np.inf], [3, 3], [3, np.inf]])
    for ops in (jbn, reference):
        with jax.enable_x64(ops is reference):
            plain = partial(ops.max_pool, window=window, padding=[(window - 2, 0)])
            y, dx = jax.jit(partial(value_and_gradient, plain))(rows[..., None], np.ones((5, 1, 1)))
        np.testing.assert_array_equal(np.ravel(y), [np.nan, np.nan, -np.inf, 3, np.inf])
        np.testing.assert_array_equal(np.squeeze(dx), [[1, 0], [0, 1], [1, 0], [1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        slow((3, 64, 64, 16), OVERLAPPING),
        ((3, 9, 8, 4), LARGE),
        slow((2, 64, 64, 1), {"window": 8}),
        slow((2, 2, 5, 6, 7), {"window": 4, "stride": 1, "padding": "SAME", "layout": "NCDHW"}),
        slow((2, 2**20 + 1, 1), OVERLAPPING),
    ],
)
def test_nan_and_infinities_at_every_size(shape, options):
    assert_pools_as_the_reference(hard_values(shape), options)


@pytest.mark.parametrize("window", [slow(5), 13])
def test_half_precision_gradients_add_up_in_float32(window):
    x = np.zeros((1, 25, 25, 1), "bfloat16")
    x[0, 12, 12] = 1
    dy = np.full((1, 26 - window, 26 - window, 1), 0.3, "bfloat16")
    plain = partial(jbn.max_pool, window=window, stride=1)
    dx = jax.jit(partial(value_and_gradient, plain))(x, dy)[1]
    assert np.asarray(dx)[0, 12, 12, 0] == (window**2 * np.float32(dy.max())).astype("bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("options", [OVERLAPPING, LARGE])
def test_ties_break_alike_in_every_derivative(options):
    def derivatives(ops, x):
        cubed = jax.vmap(lambda x: ops.max_pool(x, **options) ** 3)
        gradient = jax.grad(lambda x: cubed(x).sum())
        return gradient(x), jax.jvp(cubed, (x,), (x + np.arange(2).reshape(1, 1, 1, 1, 2),))[1]

    check(jbn, derivatives, small_integers((2, 1, 7, 6, 2)) // 3)


@pytest.mark.parametrize("padding", [1, slow("SAME")])
def test_symbolic_sizes(padding):
    options = OVERLAPPING | {"padding": padding}
    plain = partial(jbn.max_pool, **options)

    def exported(x, dy):
        x_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 4"), "float32")
        both = jax.jit(partial(value_and_gradient, plain))
        return jax.export.export(both)(x_type, jax.eval_shape(plain, x_type)).call(x, dy)

    assert_pools_as_the_reference(hard_values((3, 8, 7, 4)), options, exported)


@pytest.mark.slow
@pytest.mark.parametrize("options", [OVERLAPPING, LARGE])
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("Explicit", jax.P("a", "b")),
        ("Explicit", jax.P("a", None, None, "b")),
        ("Auto", jax.P("a", "b")),
        ("Manual", jax.P("a", None, None, "b")),
    ],
)
def test_any_sharding(kind, spec, options):
    types = (AxisType.Auto if kind == "Auto" else AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu"))
    plain = partial(jbn.max_pool, **options)
    if kind == "Manual":
        plain = jax.shard_map(plain, in_specs=spec, out_specs=spec)

    def sharded(x, dy):
        def loss(x):
            return (plain(x) * dy).sum(), plain(x)

        with jax.set_mesh(mesh):
            return jax.jit(jax.grad(loss, has_aux=True))(jax.device_put(x, spec))[::-1]

    assert_pools_as_the_reference(hard_values((4, 8, 6, 4)), options, sharded)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        slow({"activation": None, "layout": "NCHW"}),
        slow({"activation": activations.LeakyRelu(-0.3)}),
        slow({"activation": activations.ClippedRelu(-1.0)}),
        slow({"activation": "relu", "residual": normal((4,) * 4, seed=5)}),
    ],
)
def test_a_pending_with_scales_of_either_sign(options):
    check(jbn, pooled_layer, fused_inputs((4,) * 4, (4,) * 4), **options)


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("relu", OVERLAPPING),
        slow("relu", LARGE),
        slow(activations.ClippedRelu(2.0), OVERLAPPING),
    ],
)
def test_a_pending_whose_values_tie(activation, options):
    # Each channel has mean 0 and variance 1, so the values are integers and some lie on kinks.
    channels = np.tile(np.float32([1, 2, 0, 0, -1, -2, 0, 0, 0, 0]), (4, 8)).T
    x = np.random.default_rng(0).permuted(channels, axis=0).reshape(2, 8, 5, 4)
    kernel, scale = np.eye(4, dtype="float32")[None, None], np.float32([1, -1, 0, -0.0])
    inputs = {"x": x, "kernel": kernel, "scale": scale, "bias": np.ones(4, "float32")}

    def pooled(finish, inputs):
        pending, _ = fused_train(jbn, inputs, epsilon=0.0, activation=activation, defer=True)
        return jbn.Pending.of(jbn.max_pool(finish(pending), **options)).value()

    ways = [with_gradient(partial(pooled, way)) for way in (jbn.Pending.of, jbn.Pending.value)]
    assert_close(*jax.jit(lambda inputs: [way(inputs) for way in ways])(inputs))


@pytest.mark.slow
def test_a_training_pending_with_a_zero_scale():
    inputs = fused_inputs()
    inputs["scale"] *= np.float32([1, 1, 0, -0.0, 1, 1])
    check(jbn, pooled_layer, inputs)


@pytest.mark.slow
def test_a_nan_in_a_pending_stays_in_its_windows():
    inputs = fused_inputs((2, 6, 6, 4), (1, 1, 4, 4)) | {"residual": normal((2, 6, 6, 4))}
    inputs["residual"][1, 3, 2, 1] = np.nan
    found = jax.jit(partial(pooled_layer, jbn, activation="relu"))(inputs)
    with jax.enable_x64(True):
        expected = jax.jit(partial(pooled_layer, reference, activation="relu"))(inputs)
    assert np.isnan(found).sum() == 2
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((2, 4, 4, 3), int)}, TypeError, "x must be float16"),
        ({"x": np.zeros((4, 3))}, ValueError, "x must have rank 3, 4 or 5"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (2, 2, 2)}, ValueError, "window must have 2 entries"),
        ({"window": 5}, ValueError, "leaves no output"),
        ({"stride": 1.5}, TypeError, "stride takes Python ints"),
        ({"padding": 2}, ValueError, "padding"),
        ({"layout": "NWC"}, ValueError, "layout"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jbn.max_pool(**{"x": np.zeros((2, 4, 4, 3)), "window": 2} | change)
