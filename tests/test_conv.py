"""Convolution's values and gradients, held to the reference: exactly, on integer data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    FLOAT_TYPES,
    KERNEL_TYPES,
    check,
    conv_inputs,
    convolve,
    normal,
    small_integers,
)

import jbn
from jbn import reference
from jbn._src.steps import products, stem
from jbn._src.steps.convolution import Convolution, Epilogue, Finished, Operands
from jbn._src.steps.geometry import Geometry
from jbn.testing import assert_close, assert_matches_reference

slow = partial(pytest.param, marks=pytest.mark.slow)


def mostly_slow(cases, quick):
    return [
        pytest.param(case, marks=[pytest.mark.slow] * (i >= quick)) for i, case in enumerate(cases)
    ]


def grid_case(seed):
    """Each size of each dimension is drawn on its own."""
    pick = np.random.default_rng(seed).choice
    layout = ["NHWC", "NCDHW", "NCHW", "NDHWC"][seed % 4]
    count, groups = len(layout) - 2, int(pick([1, 2]))
    space = [*pick([8, 10], count - 2), *pick([9, 14], 2)]
    batch, (inputs, outputs), window = pick([1, 2]), pick([3, 8], 2), pick([1, 3], count)
    if layout[1] == "C":
        shapes = (batch, inputs * groups, *space), (outputs * groups, inputs, *window)
    else:
        shapes = (batch, *space, inputs * groups), (*window, inputs, outputs * groups)
    choices = {"padding": [0, 1], "stride": [1, 2], "dilation": [1, 2]}
    options = {name: pick(values, count).tolist() for name, values in choices.items()}
    return *shapes, KERNEL_TYPES[seed % 3], options | {"groups": groups, "layout": layout}


BEYOND_THE_GRID = [
    ((2, 11, 3), (4, 3, 5), "float32", {"stride": 3}),
    ((2, 9, 8, 8), (5, 5, 1, 8), "bfloat16", {"groups": 8, "stride": 2}),
    ((2, 6, 11), (4, 3, 2), "float16", {"layout": "NCW", "groups": 2, "padding": [(3, 0)]}),
    ((1, 7, 8, 3), (2, 4, 3, 4), "float32", {"padding": "SAME_LOWER", "dilation": (3, 1)}),
    ((2, 7, 7, 4), (3, 3, 1, 12), "float16", {"groups": 4, "padding": "VALID", "stride": 2}),
    ((2, 5, 6, 3), (2, 2, 3, 4), "bfloat16", {"padding": [(4, 1), 3], "stride": (4, 3)}),
    ((2, 2, 1, 3), (5, 5, 3, 4), "float32", {}),
    ((2, 15, 16, 3), (7, 7, 3, 16), "bfloat16", {"stride": 2, "padding": 3}),
    ((2, 14, 14, 64), (3, 3, 64, 64), "bfloat16", {}),
    ((2, 14, 14, 128), (1, 1, 128, 64), "float16", {"stride": 2}),
    ((2, 14, 14, 64), (7, 7, 1, 64), "float32", {"groups": 64, "dilation": 2}),
    ((2, 14, 14, 128), (3, 3, 4, 128), "bfloat16", {"groups": 32}),
]


def three_directions(ops, x, kernel, dy, **options):
    return (
        ops.conv(x, kernel, **options),
        ops.conv_backward_data(dy, kernel, x.shape, **options),
        ops.conv_backward_weights(dy, x, kernel.shape, **options),
    )


def integer_operands(shape, kernel_shape, dtype, **options):
    x, kernel = small_integers(shape, dtype), small_integers(kernel_shape, dtype, seed=1)
    y = jax.eval_shape(partial(jbn.conv, **options), x, kernel)
    return x, kernel, small_integers(y.shape, dtype, seed=2)


def assert_exact(results, operands, **options):
    with jax.enable_x64(True):
        expected = jax.jit(partial(three_directions, reference, **options))(*operands)
    for name, got, wanted in zip(("y", "dx", "dkernel"), results, expected, strict=True):
        assert got.dtype == operands[0].dtype
        assert_close(got, np.asarray(wanted).astype(got.dtype), tolerance=0, name=name)


@pytest.mark.parametrize(
    "case", mostly_slow(map(grid_case, range(12)), 2) + mostly_slow(BEYOND_THE_GRID, 1)
)
def test_integers_are_exact_in_every_direction(xla_ops, case):
    *arrays, options = case
    operands = integer_operands(*arrays, **options)
    results = jax.jit(partial(three_directions, xla_ops, precision="highest", **options))(*operands)
    assert_exact(results, operands, **options)


@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((2, 14, 13, 3), (7, 4), ((3, 3), (2, 1))),
        slow((1, 9, 10, 1), (3, 3), ((0, 1), (1, 1))),
        slow((2, 8, 7, 4), (2, 2), ((0, 0), (0, 0))),
        slow((1, 1, 6, 2), (5, 2), ((4, 5), (3, 0))),
        slow((1, 10, 11, 3), (3, 6), ((0, 0), (1, 0))),
    ],
)
def test_the_stem_over_blocks_is_exact(shape, window, padding):
    options = {"stride": (2, 2), "padding": padding}
    operands = integer_operands(shape, (*window, shape[-1], 8), "bfloat16", **options)
    geometry = Geometry(shape, operands[1].shape, True, dilation=(1, 1), **options)
    assert stem.is_stem(geometry, "bfloat16")

    @partial(jax.jit, static_argnums=0)
    def product(direction, *sides):
        blocks = stem.Stem(geometry, outputs=1)
        sides = blocks.rearranged(direction, *sides)
        return blocks.restored(direction, products.by_lax(direction, blocks.inner, *sides, x.dtype))

    x, kernel, dy = operands
    results = product("forward", x, kernel), product("data", dy, kernel), product("weights", x, dy)
    assert_exact(results, operands, **options)


@pytest.mark.parametrize(
    ("platform", "dtype", "in_blocks"),
    [("cuda", "bfloat16", True), ("cuda", "float32", False), ("cpu", "bfloat16", False)],
)
def test_the_stems_weight_gradient_runs_over_blocks_in_half_precision_on_cuda(
    platform, dtype, in_blocks
):
    layer = partial(jbn.conv_backward_weights, kernel_shape=(7, 7, 3, 8), stride=2)
    traced = jax.jit(layer).trace(np.zeros((1, 8, 8, 8), dtype), np.zeros((1, 16, 16, 3), dtype))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.convolution") == 1
    assert ("tensor<4x4x16x8x" in text) == in_blocks


def test_same_padding_counts_dilation(xla_ops):
    x, kernel = np.arange(1.0, 7).reshape(1, 6, 1), np.array([1.0, 10]).reshape(2, 1, 1)
    assert xla_ops.conv(x, kernel, dilation=3).ravel().tolist() == [30, 41, 52, 63, 4, 5]
    with jax.enable_x64(True):
        assert reference.conv(x, kernel, dilation=3).ravel().tolist() == [30, 41, 52, 63, 4, 5]


def test_the_layout_is_never_guessed(xla_ops):
    inputs = conv_inputs((3, 3, 3, 3), (3, 3, 3, 3))
    check(xla_ops, convolve, inputs, layout="NCHW", gradients=False)


@pytest.mark.parametrize("dtype", ["bfloat16", *(slow(t) for t in FLOAT_TYPES if t != "bfloat16")])
def test_bias_residual_and_activation(xla_ops, dtype):
    y = check(xla_ops, convolve, conv_inputs(dtype=dtype), activation="silu")
    assert y.dtype == dtype


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["softplus", "abs", "relu6", "leaky_relu", jnp.sin])
def test_other_activations(activation):
    check(jbn, convolve, conv_inputs(), activation=activation)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [None, "tanh"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_its_bound_over_long_sums(dtype, activation):
    inputs = conv_inputs((4, 12, 12, 64), (3, 3, 64, 32), dtype)
    check(jbn, convolve, inputs, activation=activation)


def test_relu_has_no_slope_at_zero(xla_ops):
    inputs = {name: small_integers(v.shape, "bfloat16") for name, v in conv_inputs().items()}
    assert (convolve(xla_ops, inputs) == 0).sum() > 5
    check(xla_ops, convolve, inputs, activation="relu")


def test_relu_has_no_slope_at_zero_under_a_second_derivative():
    def loss(x):
        return (jbn.conv(x.reshape(1, 1, 1), jnp.ones((1, 1, 1)), activation="relu") ** 2).sum()

    curvature = jax.jit(jax.jacfwd(jax.grad(loss)))
    assert [curvature(x) for x in (0.0, 1.0)] == [0, 2]


def test_relu_does_not_hide_nan():
    x = np.array([1, np.nan, -3], np.float32).reshape(1, 3, 1)
    with jax.default_device(jax.devices("cpu")[0]):  # Elsewhere it is up to cuDNN.
        y = jbn.conv(x, np.ones((1, 1, 1)), activation="relu")
    np.testing.assert_array_equal(y.ravel(), [1, np.nan, 0])


def test_each_gradient_has_its_inputs_type_and_shape():
    inputs = conv_inputs(dtype="bfloat16")
    inputs |= {"bias": normal((1, 1, 1, 6), "float16"), "residual": normal((4, 6, 5, 6))}
    gradient = jax.grad(lambda inputs: convolve(jbn, inputs, activation="elu").sum())
    for name, found in jax.eval_shape(gradient, inputs).items():
        assert (found.dtype, found.shape) == (inputs[name].dtype, inputs[name].shape)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16"), slow("float64")])
def test_the_backward_functions_have_gradients(xla_ops, dtype):
    operands = [normal(s, dtype) for s in [(2, 4, 7, 6), (6, 2, 3, 2), (2, 6, 4, 3)]]
    options = {"stride": 2, "groups": 2, "layout": "NCHW", "precision": "highest"}
    check(xla_ops, three_directions, *operands, **options)


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "options", "expected"),
    [
        ((2, 4, 3, 6), (3, 2, 2, 6), {"stride": (2, 3), "groups": 2}, (2, 8, 9, 4)),
        slow(
            (2, 6, 5),
            (6, 4, 3),
            {"stride": 3, "dilation": 2, "padding": [(1, 2)], "output_padding": 2, "layout": "NCW"},
            (2, 4, 16),
        ),
        slow((1, 2, 3, 2, 4), (2, 2, 3, 5, 4), {"stride": 2, "padding": "VALID"}, (1, 4, 6, 5, 5)),
    ],
)
def test_transpose(xla_ops, shape, kernel_shape, options, expected):
    def transpose(ops, *arrays):
        return ops.conv_transpose(*arrays, precision="highest", **options)

    bias = normal(expected[1 if "layout" in options else -1], seed=2)
    y = check(xla_ops, transpose, normal(shape), normal(kernel_shape, seed=1), bias)
    assert y.shape == expected


def test_an_empty_batch():
    inputs = conv_inputs((0, 6, 5, 4))
    y, pull_back = jax.vjp(partial(convolve, jbn), inputs)
    assert y.shape == (0, 6, 5, 6)
    np.testing.assert_array_equal(pull_back(y)[0]["kernel"], np.zeros_like(inputs["kernel"]))


def test_any_epilogue_sees_float32():
    class Scaling(Epilogue):
        def __call__(self, product, residual, bias):
            assert product.dtype == residual.dtype == np.float32
            return Finished(((product * bias - residual).astype(self.dtype),))

    def step(inputs):
        x, kernel, residual = (inputs[k].astype("bfloat16") for k in ("x", "kernel", "residual"))
        geometry = Geometry(x.shape, kernel.shape, True, (1, 1), ((1, 1), (0, 1)), (1, 1))
        convolution = Convolution("forward", geometry, x.dtype, Scaling(x.dtype))
        operands = Operands(x, kernel, tensors=residual, vectors=inputs["bias"])
        return convolution.run_with_xla(operands).stored[0]

    def expected(inputs):
        return reference.conv(inputs["x"], inputs["kernel"]) * inputs["bias"] - inputs["residual"]

    assert_matches_reference(step, expected, conv_inputs(dtype="bfloat16"), gradients=False)
