"""Statistics that stay accurate far from zero, among outliers and on constant channels."""

import jax
import numpy as np
import pytest
from support import check, normal, random_mask, train, train_inputs, train_through_moments

import jbn
from jbn.testing import assert_close

LAYOUTS = {"last": ((4099, 8), -1), "first": ((3, 4, 37, 37), 1), "narrow": ((20011, 1), -1)}


def far_from_zero(shape, axis=-1, ratio=1e5):
    return {**train_inputs(shape, axis=axis), "x": normal(shape, mean=ratio)}


@pytest.mark.parametrize(
    ("layout", "ratio"), [("last", 1e5), ("first", -1e5), ("last", 1e2), ("narrow", 1e5)]
)
@pytest.mark.quick(0, 1)
def test_large_mean(ops, layout, ratio):
    shape, axis = LAYOUTS[layout]
    inputs = far_from_zero(shape, axis, ratio)
    check(ops, train_through_moments, inputs, axis=axis, activation="silu")


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.quick(1)
def test_outliers_anywhere(ops, layout):
    """Each channel has its outliers elsewhere, and is judged on its own."""
    places = [0, 1, 63, 2048, -1, slice(0, 32), slice(0, None, 128), slice(0, None, 1024)]
    sizes = [0, 1e5 + 300, -1e7]
    x = normal((len(sizes), len(places), 4100), mean=1e5)
    for by_place, size in zip(x, sizes, strict=True):
        for channel, place in zip(by_place, places, strict=True):
            channel[place] = size
    x = x.reshape(1, -1, 4100) if layout == "first" else x.reshape(-1, 4100).T

    y, moments = check(ops, train, {"x": x}, axis=1)
    exact = np.moveaxis(x, 1, 0).reshape(-1, 4100).astype(np.float64)
    var = exact.var(1, keepdims=True)
    normalized = (exact - exact.mean(1, keepdims=True)) / np.sqrt(var + 1e-5)
    assert_close(list(np.asarray(moments.var)), list(var[:, 0]))
    assert_close(list(np.moveaxis(np.asarray(y), 1, 0).reshape(-1, 4100)), list(normalized))


@pytest.mark.parametrize("axis_name", [None, "i"], ids=["local", "named_axis"])
def test_mean_halfway_between_two_floats(ops, axis_name):
    """Some of many channels land on a tie, which `mean` and `mean_low` must break the same way."""

    def mapped(ops, x):
        return jax.vmap(lambda x: ops.batch_norm_train(x, axis_name=axis_name), axis_name="i")(x)

    check(ops, mapped, normal((2, 10, 512), mean=1e5), gradients=False)


def test_large_mean_behind_masked_zeros(ops):
    inputs = far_from_zero((700, 8))
    mask = random_mask((700, 8))
    mask[:150] = False
    inputs["x"][~mask] = 0

    def counted_outputs(ops, inputs):
        y, moments = train(ops, inputs, mask=mask)
        return y * mask, moments

    check(ops, counted_outputs, inputs)


def test_large_mean_with_saved_moments(ops):
    def backward(ops, inputs, dy):
        return ops.batch_norm_backward(
            dy, **inputs, moments=ops.moments(inputs["x"]), activation="silu"
        )

    check(ops, backward, far_from_zero((300, 8)), normal((300, 8), seed=8), gradients=False)


@pytest.mark.spare
def test_large_mean_across_a_named_axis(ops):
    def mapped(ops, x):
        return jax.vmap(lambda x: ops.batch_norm_train(x, axis_name="i"), axis_name="i")(x)

    check(ops, mapped, normal((3, 50, 8), mean=1e5))


@pytest.mark.spare
def test_large_mean_in_forward_mode(ops):
    def push(ops, x, tangent):
        return jax.jvp(lambda x: ops.batch_norm_train(x, activation="tanh")[0], (x,), (tangent,))

    check(ops, push, normal((300, 8), mean=1e5), normal((300, 8), seed=8), gradients=False)


def test_large_mean_in_inference(ops):
    def infer(ops, x, mean):
        return ops.batch_norm_infer(x, mean, np.full(8, 0.7, np.float32), activation="tanh")

    check(ops, infer, normal((30, 8), mean=1e5), normal(8, seed=1, mean=1e5))


def test_merged_moments_keep_the_low_bits_of_the_mean(ops):
    x = normal((20, 30, 8), mean=1e5)
    merged = jbn.Moments(*np.zeros((4, 8), np.float32))
    for part in x:
        merged = jbn.merge_moments(merged, ops.moments(part))
    exact = x.astype(np.float64)
    assert_close(merged.var, exact.var((0, 1)))
    # An error in the mean counts against the standard deviation, here 1.
    whole_mean = np.float64(merged.mean) + np.float64(merged.mean_low)
    np.testing.assert_allclose(whole_mean, exact.mean((0, 1)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("std", [1e-12, 1e15])
def test_extreme_spread(ops, std):
    check(ops, train, {"x": normal((300, 8), mean=std, std=std)}, epsilon=0, gradients=False)


@pytest.mark.parametrize(
    ("shape", "dtype", "masked"),
    [
        ((777, 6), "float32", False),
        ((3, 6, 7, 7), "float32", True),
        ((5, 6, 45), "bfloat16", False),
        ((131, 6), "float16", True),
    ],
    ids=str,
)
def test_constant_channel_gives_exactly_the_bias(ops, shape, dtype, masked):
    largest = 6e4 if dtype == "float16" else 1e30
    spread = (6,) + (1,) * (len(shape) - 2)
    levels = np.reshape([0, 0.1, -1 / 3, 54321.7, 1e-4, -largest], spread)
    inputs = {**train_inputs(shape, axis=1), "x": np.broadcast_to(levels, shape).astype(dtype)}
    y, moments = ops.batch_norm_train(**inputs, axis=1, mask=random_mask(shape) if masked else None)
    bias = np.broadcast_to(inputs["bias"].reshape(spread), shape).astype(dtype)
    assert_close((y, moments.var), (bias, np.zeros(6)), tolerance=0)


def test_constant_channel_across_a_named_axis(ops):
    x = np.broadcast_to(np.float32([0.1, 12345678, -1 / 3]), (3, 7, 3))
    y, moments = jax.vmap(lambda x: ops.batch_norm_train(x, axis_name="i"), axis_name="i")(x)
    assert not np.any(y)
    assert not np.any(moments.var)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_non_finite_value_spoils_only_its_channel(ops, axis, poison):
    x = normal((24, 24))
    clean, _ = ops.batch_norm_train(x, axis=axis, activation="relu")
    spoiled = x.copy()
    spoiled[5, 5] = poison
    y, _ = ops.batch_norm_train(spoiled, axis=axis, activation="relu")
    expected = np.where(np.indices(x.shape)[axis] == 5, np.nan, clean)
    assert_close(y, expected, equal_nan=True)


@pytest.mark.parametrize("counted", [slice(0, 9000), slice(30000, 39000), slice(-9000, None)])
def test_the_pivot_comes_from_where_a_mask_counts(xla_ops, counted):
    x, mask = normal((70001, 2), mean=1e3), np.zeros((70001, 1), bool)
    mask[counted] = True
    x[mask.argmax()] = 1e5  # The anchor, about which the variance would cancel.
    found = xla_ops.moments(x, mask=mask)
    assert_close(found.var, x[counted].astype(np.float64).var(0))
