"""The fused layers and their chains, against the reference.

Convolution kernels take half types alone, so only those cases use `ops`.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    chain_inputs,
    check,
    fused_infer,
    fused_inputs,
    fused_train,
    lowered_for_cuda,
    normal,
    operations,
    random_mask,
    small_integers,
    with_statistics,
)

import jbn
from jbn import reference
from jbn.testing import assert_close, assert_matches_reference, chain_tolerance

slow = partial(pytest.param, marks=pytest.mark.slow)
IMAGE = (4, 6, 5, 4)


def chain(ops, first, second, *, options=None, **shared):
    """Two layers, of which the first defers. `options` are the first's alone."""
    pending, before = fused_train(
        ops, first, defer=True, **{"activation": "silu"} | (options or {}) | shared
    )
    return before, *fused_train(ops, second | {"x": pending}, activation="tanh", **shared)


GEOMETRIES = [
    pytest.param(IMAGE, (3, 2, 4, 6), {"stride": 2}, id="strided"),
    slow(IMAGE, (3, 3, 4, 6), {"padding": 1, "dilation": (2, 1)}, id="dense"),
    slow(IMAGE, (1, 1, 4, 6), {"epsilon": 0.1}, id="pointwise"),
    slow(IMAGE, (3, 3, 1, 4), {"groups": 4, "stride": (1, 2)}, id="depthwise"),
    pytest.param((3, 4, 4, 4), (4, 2, 3, 2), {"groups": 2, "layout": "NCHW"}, id="NCHW"),
    slow((3, 9, 4), (4, 4, 6), {"padding": [(3, 0)]}, id="NWC"),
    slow((2, 3, 4, 5, 4), (5, 3, 2, 2, 2), {"padding": "VALID", "layout": "NCDHW"}, id="NCDHW"),
]


@pytest.mark.parametrize(("shape", "kernel_shape", "options"), GEOMETRIES)
def test_training(shape, kernel_shape, options):
    inputs = fused_inputs(shape, kernel_shape, layout=options.get("layout"), conv_bias=True)
    check(jbn, fused_train, inputs, activation="relu", **options)


@pytest.mark.parametrize(("shape", "kernel_shape", "options"), GEOMETRIES)
def test_inference_and_folding(shape, kernel_shape, options):
    norm = {name: options[name] for name in ("layout", "epsilon") if name in options}
    geometry = {name: value for name, value in options.items() if name != "epsilon"}

    def both(ops, inputs):
        folded = ops.fold_batch_norm(**{k: v for k, v in inputs.items() if k != "x"}, **norm)
        y = ops.conv(inputs["x"], *folded, activation="relu", precision="highest", **geometry)
        return fused_infer(ops, inputs, activation="relu", **options), y, tuple(folded)

    inputs = fused_inputs(shape, kernel_shape, layout=options.get("layout"), conv_bias=True)
    assert_close(*check(jbn, both, with_statistics(inputs), gradients="layout" in options)[:2])


@pytest.mark.slow
def test_without_scale_and_bias():
    def all_three(ops, x, kernel, mean, var):
        inputs, statistics = {"x": x, "kernel": kernel}, {"mean": mean, "var": var}
        folded = tuple(ops.fold_batch_norm(kernel, mean, var))
        return fused_train(ops, inputs), fused_infer(ops, inputs | statistics), folded

    inputs = with_statistics(fused_inputs())
    check(
        jbn, all_three, *(inputs[name] for name in ("x", "kernel", "mean", "var")), gradients=False
    )


@pytest.mark.slow
def test_every_activation_deferred_and_in_inference():
    """In one program, whose convolutions XLA shares: compiling is what takes the time."""
    one_of_each = {type(activation): activation for activation in ACTIVATIONS[::-1]}
    first, _ = chain_inputs()

    def all_of_them(ops, residual):
        inputs, results = first | {"residual": residual}, {}
        for activation in (*one_of_each.values(), jnp.sin):
            x, _ = fused_train(ops, inputs, activation=activation, defer=True)
            finished = fused_train(ops, first | {"x": x}, return_input=True)[2]
            inferred = fused_infer(ops, with_statistics(inputs), activation=activation)
            results[str(activation)] = finished, jax.lax.stop_gradient(inferred)
        return results

    assert len(check(jbn, all_of_them, normal(IMAGE, seed=5))) == len(jbn.activations.NAMES) + 1


def bottleneck(ops, x, layers):
    """A block whose input, branch and strided skip path are all pending."""

    def layer(name, x, **options):
        return fused_train(
            ops, layers[name] | {"x": x}, **{"defer": True, "activation": "silu"} | options
        )

    x, _ = layer("before", x)
    y, _, skip = layer("narrow", x, return_input=True)
    y, _ = layer("filter", y, stride=2)
    skip, _ = layer("skip", skip, stride=2, activation=None)
    y, _ = layer("widen", y, residual=skip)
    return layer("after", y, defer=False)[0]


def bottleneck_inputs(dtype):
    shape, channels, layers = (8, 12, 12, 32), 32, {}
    for i, name in enumerate(["before", "narrow", "filter", "skip", "widen", "after"]):
        side = 3 if name == "filter" else 1
        layers[name] = fused_inputs(shape, (side, side, channels, channels), dtype, seed=10 * i)
        x = layers[name].pop("x")
    return x, layers


def test_a_bottleneck():
    check(jbn, bottleneck, *bottleneck_inputs("float32"))


def check_rounded(ops, fn, *args, layers, dtype, **options):
    """Holds values and gradients to the bounds of a chain that is `layers` deep."""
    pair = partial(fn, ops, **options), partial(fn, reference, **options)
    tolerance = chain_tolerance(dtype, layers, gradients=True)
    value = assert_matches_reference(*pair, *args, tolerance=tolerance)
    with jax.enable_x64(True):
        expected = jax.jit(pair[1])(*args)
    assert_close(value, expected, tolerance=chain_tolerance(dtype, layers))
    return value


@pytest.mark.slow
@pytest.mark.large
def test_a_bottleneck_in_half_precision(ops):
    dtype = "bfloat16"
    y = check_rounded(ops, bottleneck, *bottleneck_inputs(dtype), layers=6, dtype=dtype)
    assert y.dtype == dtype


@pytest.mark.large  # The interpreter has its own, shorter cases.
@pytest.mark.parametrize(
    ("kernel_shape", "options", "dtype"),
    [
        ((1, 1, 8, 16), {}, "float16"),
        slow((3, 3, 1, 8), {"groups": 8}, "bfloat16"),
    ],
)
def test_one_layer_in_half_precision(ops, kernel_shape, options, dtype):
    def both(ops, inputs):
        y, moments = fused_train(ops, inputs, activation="silu", **options)
        return (
            y,
            moments.var,
            fused_infer(ops, with_statistics(inputs), activation="silu", **options),
        )

    inputs = fused_inputs((4, 6, 6, 8), kernel_shape, dtype)
    results = check_rounded(ops, both, inputs, layers=1, dtype=dtype)
    assert [result.dtype for result in results] == [dtype, "float32", dtype]


@pytest.mark.slow
def test_a_pending_used_many_times():
    layout = "NCHW"

    def uses(ops, first, second):
        pending, _ = fused_train(ops, first, activation="tanh", defer=True, layout=layout)
        assert (pending.shape, pending.ndim) == (first["x"].shape, 4)
        assert ops.Pending.of(pending) is pending
        twice = {"x": pending, "residual": pending, "layout": layout}
        return (
            pending.value(),
            fused_train(ops, second | twice, return_input=True),
            fused_infer(ops, with_statistics(second) | twice),
            ops.conv(kernel=second["kernel"], precision="highest", **twice),
        )

    first, second = (fused_inputs((4,) * 4, (4,) * 4, layout=layout, seed=i) for i in (0, 10))
    del second["x"]
    check(jbn, uses, first, second)


@pytest.mark.slow
def test_a_skip_path_from_a_finished_input():
    def block(ops, first, second):
        y, _, skip = fused_train(ops, first, activation="tanh", defer=True, return_input=True)
        return fused_train(ops, second | {"x": y}, residual=skip), skip

    first, second = chain_inputs()
    np.testing.assert_array_equal(check(jbn, block, first, second)[1], first["x"])


@pytest.mark.slow
def test_a_mask():
    check(jbn, chain, *chain_inputs(), mask=random_mask((4, 6, 5, 1)))


@pytest.mark.slow
def test_a_nan_under_the_mask_is_read_as_zero():
    first, second = chain_inputs()
    first["x"][1, 2, 3, 0] = np.nan
    options = {"mask": ~np.isnan(first["x"]).any(-1, keepdims=True)}
    check(jbn, chain, first, second, options=options, gradients=False)


@pytest.mark.parametrize("source", ["x", slow("conv_bias")])
def test_a_mean_far_above_the_spread(source):
    """Integers keep the convolution exact, so that only the norm can lose digits."""
    first, second = chain_inputs()
    kernel = np.eye(4, dtype="float32")[None, None] * np.float32([1, -1, 2, 1])
    del first["kernel"]  # Its gradient cancels.
    first |= {"x": small_integers(IMAGE), "conv_bias": np.zeros(4, "float32")}
    first[source] += np.float32([2.5e5, 2.5e5, 1e4, 0])
    check(jbn, lambda ops, a, b: chain(ops, a | {"kernel": kernel}, b), first, second)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float32")])
def test_a_constant_channel_gives_its_bias(xla_ops, dtype):
    inputs = fused_inputs(IMAGE, (1, 1, 4, 4), dtype, conv_bias=True)
    inputs["x"] = np.broadcast_to(normal(4, dtype, std=1e4), IMAGE)

    @jax.jit
    def both(inputs):
        pending, moments = fused_train(xla_ops, inputs, defer=True)
        return fused_train(xla_ops, inputs)[0], pending.value(), moments.var

    *outputs, var = both(inputs)
    np.testing.assert_array_equal(var, 0)
    for y in outputs:
        np.testing.assert_array_equal(y, np.broadcast_to(inputs["bias"].astype(dtype), IMAGE))


def test_a_nan_survives_a_deferred_relu(xla_ops):
    first, second = chain_inputs()
    first["bias"][0] = np.nan
    y = jax.jit(partial(chain, xla_ops, options={"activation": "relu"}))(first, second)[1]
    assert np.isnan(y).all()


def count_inlined(module, operation):
    """Counts an operation as if every call were inlined: equal layers share one function."""
    bodies = dict(re.findall(r"func.func \w+ @([\w.]+)(.*?)(?=func.func|\Z)", module, re.DOTALL))

    def count(name):
        calls = re.findall(r"call @([\w.]+)\(", bodies[name])
        return bodies[name].count(operation) + sum(count(c) for c in calls if c in bodies)

    return count("main")


def test_the_gradient_of_a_chain_holds_three_convolutions_a_layer():
    def loss(x, layers):
        return bottleneck(operations("xla"), x, layers).astype("float32").var()

    x, layers = bottleneck_inputs("bfloat16")
    module = lowered_for_cuda(jax.value_and_grad(loss, (0, 1)), x, layers)
    assert count_inlined(module, "stablehlo.convolution") == 3 * len(layers)


@pytest.mark.parametrize("function", [fused_train, fused_infer])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros(IMAGE, int)}, TypeError, "x must be float16"),
        ({"x": jbn.Pending.of(np.zeros(IMAGE, int))}, TypeError, "x must be float16"),
        ({"x": "image"}, TypeError, "x must be an array"),
        ({"x": np.zeros((4, 6, 5, 3))}, ValueError, "has 3 channels, but kernel"),
        ({"scale": np.ones(4)}, ValueError, "scale must have shape (6,)"),
        ({"bias": 0.0}, ValueError, "bias must have shape (6,)"),
        ({"conv_bias": np.ones(1)}, ValueError, "conv_bias must have shape (6,)"),
        ({"residual": np.ones(6)}, ValueError, "residual must have the shape"),
        ({"residual": jbn.Pending.of(np.ones(IMAGE))}, ValueError, "got (4, 6, 5, 4)"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be in"),
        ({"activation": "swoosh"}, ValueError, "activation must be one of"),
        ({"activation": jnp.sum}, ValueError, "activation's result must have the shape"),
        ({"layout": "HWCN"}, ValueError, "layout for x"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of"),
    ],
)
def test_a_bad_argument_is_named(function, change, error, message):
    inputs = fused_inputs() if function is fused_train else with_statistics(fused_inputs())
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: function(jbn, inputs | change))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": np.ones((4, 6, 5, 4), bool)}, ValueError, "mask"),
        ({"mask": np.ones((4, 6, 5, 1))}, TypeError, "mask"),
        ({"axis_index_groups": [[0]]}, ValueError, "axis_index_groups"),
    ],
)
def test_a_bad_choice_of_values_to_count_is_named(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: fused_train(jbn, fused_inputs() | change))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": np.ones((4, 6))}, ValueError, "kernel must have"),
        ({"layout": "NCHW"}, ValueError, "mean must have shape (3,)"),
        ({"layout": "NWC"}, ValueError, "layout"),
        ({"var": None}, TypeError, "var must be an array"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be in"),
    ],
)
def test_folding_names_a_bad_argument(change, error, message):
    inputs = with_statistics(fused_inputs()) | change
    del inputs["x"]
    with pytest.raises(error, match=re.escape(message)):
        jax.eval_shape(lambda: jbn.fold_batch_norm(**inputs))
