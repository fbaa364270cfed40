"""batch_norm_train over layouts, types, parameters, activations, residuals and masks."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    KERNEL_TYPES,
    check,
    feature_shape,
    normal,
    random_mask,
    train,
    train_inputs,
    train_through_moments,
)


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 7, 7, 24), -1, "bfloat16"),
        ((37, 200), 1, "float32"),
        ((2, 3, 4, 5, 144), 4, "float16"),
        ((131, 1), -1, "float32"),
        ((3, 5, 7, 7), 1, "float16"),
        ((2, 3, 45, 45), -3, "bfloat16"),
        ((2, 6, 3, 4, 8), 1, "float32"),
        ((5, 33), 0, "float32"),
        ((9, 3, 5, 7), (1, 2, 3), "float32"),
        ((4, 3, 5, 6), (2, 1), "bfloat16"),
        ((3, 4, 5, 6), [-1, -2], "float32"),
    ],
    ids=str,
)
@pytest.mark.quick(0, 1, 4, 8)
def test_layouts(ops, shape, axis, dtype):
    y, moments = check(ops, train, train_inputs(shape, dtype, axis=axis), axis=axis)
    assert y.dtype == dtype
    assert {(m.shape, m.dtype.name) for m in moments} == {(feature_shape(shape, axis), "float32")}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((8, 56, 56, 64), -1, "bfloat16"),
        ((9, 45, 45, 24), -1, "float32"),
        ((16, 7, 7, 2048), -1, "float16"),
        ((8, 64, 56, 56), 1, "float32"),
        ((33, 200, 7, 7), 1, "bfloat16"),
        ((5, 144, 45, 45), 1, "float16"),
        ((65, 24, 14, 14), (1, 2, 3), "float32"),
    ],
    ids=str,
)
def test_layers_of_real_networks(ops, shape, axis, dtype):
    inputs = train_inputs(shape, dtype, axis=axis, residual=True)
    check(ops, train, inputs, axis=axis, activation="silu")


@pytest.mark.parametrize("axis", [(1, 3), (-2, 0)], ids=str)
@pytest.mark.quick(0)
def test_feature_axes_apart(xla_ops, axis):
    inputs = train_inputs((3, 4, 5, 6), axis=axis, residual=True)
    check(xla_ops, train, inputs, axis=axis, activation="silu", mask=random_mask((4, 1, 6)))


@pytest.mark.large
def test_float64(ops):
    inputs = train_inputs((4, 3, 9), "float64", axis=1, residual=True)
    result = check(ops, train_through_moments, inputs, axis=1, activation="gelu")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"float64"}


@pytest.mark.parametrize(("dtype", "others"), [("float32", "float64"), ("float64", "float32")])
@pytest.mark.quick(0)
@pytest.mark.large
def test_output_has_the_type_of_x_in_64_bit_mode(ops, dtype, others):
    inputs = train_inputs(dtype=others, residual=True)
    y, _ = check(ops, train, {**inputs, "x": inputs["x"].astype(dtype)}, activation="tanh")
    assert y.dtype == dtype


@pytest.mark.parametrize("absent", [("scale", "bias"), ("scale",), ("bias",)], ids="-".join)
@pytest.mark.quick(0)
@pytest.mark.spare
def test_parameters_are_optional(ops, absent):
    check(ops, train, {**train_inputs(), **dict.fromkeys(absent)}, activation="tanh")


@pytest.mark.spare
def test_parameters_in_broadcast_form(ops):
    inputs = train_inputs((3, 4, 4, 4), axis=1)
    check(ops, train, {**inputs, "scale": inputs["scale"].reshape(1, 4, 1, 1)}, axis=1)


@pytest.mark.parametrize(("dtype", "half"), [("float32", "bfloat16"), ("float16", "float16")])
@pytest.mark.quick(0)
@pytest.mark.spare
def test_half_precision_parameters(ops, dtype, half):
    inputs = train_inputs(dtype=dtype)
    inputs.update(scale=inputs["scale"].astype(half), bias=inputs["bias"].astype(half))
    y, moments = check(ops, train, inputs)
    assert (y.dtype, moments.var.dtype) == (dtype, "float32")


@pytest.mark.spare
def test_tiny_zero_and_negative_scales(ops):
    # Beside a bias of order one, the output has lost what the scale's gradient needs of x.
    scale = np.array([0, 1e-8, -1e-8, 1e-4, -1e-4, 1e-3, -1e-3, -0.0], np.float32)
    inputs = {**train_inputs(), "scale": scale}
    check(ops, train, inputs, activation="leaky_relu")


@pytest.mark.parametrize("epsilon", [0, np.float32(0.5)])
@pytest.mark.quick(0)
@pytest.mark.spare
def test_epsilon(ops, epsilon):
    check(ops, train, train_inputs(), epsilon=epsilon)


@pytest.mark.parametrize("case", range(len(ACTIVATIONS)), ids=[repr(a) for a in ACTIVATIONS])
@pytest.mark.quick(0, 5, 10, 13)
def test_fused_activation(ops, case):
    # Periods with no common factor, so that the cases meet many combinations.
    dtype, residual, axis = KERNEL_TYPES[case % 3], case % 2 == 0, 1 if case % 5 < 2 else -1
    inputs = train_inputs((4, 9, 10), dtype, axis=axis, residual=residual)
    inputs["scale"] *= 3  # Reaches the kinks at 3 and 6.
    check(ops, train, inputs, axis=axis, activation=ACTIVATIONS[case])


@pytest.mark.parametrize("activation", [jnp.sin, jax.nn.relu], ids=["sin", "relu"])
@pytest.mark.quick(0)
def test_callable_activation(ops, activation):
    check(ops, train, train_inputs(residual=True), activation=activation)


@pytest.mark.spare
def test_gradient_reaches_what_a_callable_closes_over(ops):
    def parametric_relu(ops, inputs, slope):
        return train(ops, inputs, activation=lambda z: jnp.where(z > 0, z, slope * z))

    check(ops, parametric_relu, train_inputs(), normal(8))


@pytest.mark.parametrize(
    ("dtype", "residual_type"), [("float32", "float32"), ("bfloat16", "float32")]
)
@pytest.mark.quick(1)
def test_residual_without_activation(ops, dtype, residual_type):
    inputs = train_inputs(dtype=dtype, residual=True)
    y, _ = check(ops, train, {**inputs, "residual": inputs["residual"].astype(residual_type)})
    assert y.dtype == dtype


@pytest.mark.parametrize(("dtype", "axis"), [("float32", 1), ("bfloat16", -1)])
@pytest.mark.quick(0)
@pytest.mark.spare
def test_gradients_flow_back_from_the_moments(ops, dtype, axis):
    inputs = train_inputs((3, 6, 5), dtype, axis=axis, residual=True)
    check(ops, train_through_moments, inputs, axis=axis, activation="silu")


def test_gradient_of_the_moments_alone(ops):
    check(ops, lambda ops, inputs: ops.batch_norm_train(**inputs)[1].mean, train_inputs())


@pytest.mark.core
@pytest.mark.parametrize(
    ("mask_shape", "axis", "dtype"),
    [
        ((6, 5, 8), 1, "float32"),
        ((6, 5, 1), -1, "bfloat16"),
        ((6, 1, 1), (1, 2), "float32"),
        ((8,), 1, "float16"),
        ((6, 1, 8), -1, "float32"),
    ],
    ids=str,
)
@pytest.mark.quick(0, 1)
def test_mask(ops, mask_shape, axis, dtype):
    inputs = {
        **train_inputs(dtype=dtype, axis=axis, residual=True),
        "mask": random_mask(mask_shape),
    }
    check(ops, train_through_moments, inputs, axis=axis, activation="elu")


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float32"), (1, "bfloat16")])
@pytest.mark.quick(0)
def test_masked_positions_may_hold_anything(ops, axis, dtype):
    inputs = train_inputs(dtype=dtype, axis=axis)
    mask = random_mask(inputs["x"].shape)
    inputs["x"][~mask] = np.resize([np.nan, np.inf, -np.inf, 2.5], (~mask).sum())
    check(ops, train_through_moments, {**inputs, "mask": mask}, axis=axis, activation="silu")


def test_fully_masked_channel(ops):
    mask = np.arange(8) != 2
    _, moments = check(ops, train_through_moments, train_inputs(), mask=mask, epsilon=0.5)
    assert [field[2] for field in moments] == [0, 0, 0, 0]


def test_scalar_mask(ops):
    check(ops, train, train_inputs(), mask=np.True_, gradients=False)


@pytest.mark.parametrize(("shape", "axis"), [((0, 3), -1), ((2, 3, 0), 1), ((4, 0), -1)], ids=str)
def test_empty_input(xla_ops, shape, axis):
    _, moments = check(xla_ops, train_through_moments, train_inputs(shape, axis=axis), axis=axis)
    assert not np.any(moments)


@pytest.mark.spare
def test_same_bits_on_every_run(ops):
    @jax.jit
    def step(inputs, dy):
        (y, moments), pull_back = jax.vjp(lambda inputs: train(ops, inputs), inputs)
        return y, moments, pull_back((dy, moments))

    inputs, dy = train_inputs((1500, 24)), normal((1500, 24), seed=8)
    first = step(inputs, dy)
    for _ in range(2):
        chex.assert_trees_all_equal(step(inputs, dy), first)
