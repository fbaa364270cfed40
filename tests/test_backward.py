"""batch_norm_backward, and what differentiation keeps for the backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import check, infer, infer_inputs, normal, operations, random_mask, train, train_inputs


def backward(ops, inputs, *, saved, **options):
    inputs = dict(inputs)
    dy = inputs.pop("dy")
    moments = ops.batch_norm_train(**inputs, **options)[1] if saved else None
    return ops.batch_norm_backward(dy, **inputs, moments=moments, **options)


def backward_inputs(*args, **kwargs):
    inputs = train_inputs(*args, **kwargs)
    return {**inputs, "dy": normal(inputs["x"].shape, inputs["x"].dtype, seed=8)}


@pytest.mark.parametrize(
    ("axis", "dtype", "activation", "residual", "saved"),
    [
        (-1, "float32", "relu", True, True),
        (1, "bfloat16", "silu", False, True),
        ((1, 2), "float16", None, True, False),
        (-1, "float32", jnp.sin, True, True),
        (1, "float32", "gelu", False, False),
    ],
    ids=["last-saved", "first-saved", "per_activation-recomputed", "callable", "first-recomputed"],
)
@pytest.mark.quick(0, 2, 3)
def test_gradients(ops, axis, dtype, activation, residual, saved):
    inputs = backward_inputs(dtype=dtype, axis=axis, residual=residual)
    options = {"axis": axis, "activation": activation, "saved": saved}
    grads = check(ops, backward, inputs, gradients=False, **options)
    assert (grads.dx.dtype, grads.dscale.dtype, grads.dbias.dtype) == (dtype, "float32", "float32")


@pytest.mark.parametrize("saved", [True, False], ids=["saved", "recomputed"])
def test_mask_with_nan_padding(ops, saved):
    inputs = {**backward_inputs(), "mask": random_mask((6, 5, 1))}
    inputs["x"][..., :4] = np.where(inputs["mask"], inputs["x"][..., :4], np.nan)
    check(ops, backward, inputs, saved=saved, activation="tanh", gradients=False)


def test_float64_with_feature_axes_apart(xla_ops):
    inputs = backward_inputs(dtype="float64", axis=(0, 2))
    check(xla_ops, backward, inputs, axis=(0, 2), saved=True, activation="elu", gradients=False)


def test_gradients_take_the_form_of_their_inputs(ops):
    inputs = backward_inputs(axis=1)
    inputs.update(scale=None, bias=inputs["bias"].reshape(1, 5, 1).astype("bfloat16"))
    grads = check(ops, backward, inputs, axis=1, saved=False, gradients=False)
    assert (grads.dscale, grads.dresidual, grads.dbias.dtype) == (None, None, "bfloat16")


def test_saved_moments_are_used_as_given(ops):
    inputs = backward_inputs()
    moments = ops.moments(inputs["x"])
    moments = moments._replace(mean=moments.mean + 1)
    dscale = ops.batch_norm_backward(**inputs, moments=moments).dscale
    normalized = (inputs["x"] - moments.mean) * moments.inv_std(1e-5)
    np.testing.assert_allclose(dscale, (inputs["dy"] * normalized).sum((0, 1)), rtol=1e-4)


@pytest.mark.parametrize("saved", [False, True], ids=["recomputed", "saved"])
@pytest.mark.quick(0)
def test_backward_is_differentiable(ops, saved):
    check(ops, backward, backward_inputs(residual=True), saved=saved, activation="silu")


@pytest.mark.parametrize(
    ("saved", "groups"), [(True, None), (False, [[0, 2], [3, 1]])], ids=["whole", "groups"]
)
@pytest.mark.quick(0)
def test_named_vmap(ops, saved, groups):
    def mapped(ops, inputs):
        def one(x, dy):
            options = {"axis_name": "i", "axis_index_groups": groups, "activation": "silu"}
            return backward(ops, {**inputs, "x": x, "dy": dy}, saved=saved, **options)

        return jax.vmap(one, axis_name="i")(inputs["x"], inputs["dy"])

    check(ops, mapped, backward_inputs((4, 5, 8)), gradients=False)


@pytest.mark.parametrize(
    ("activation", "residual", "tensors"),
    [("silu", True, 2), ("relu", True, 2), ("gelu", False, 1), (None, True, 1), (None, False, 1)],
)
@pytest.mark.parametrize(
    ("forward", "make_inputs"),
    [(train, train_inputs), (infer, infer_inputs)],
    ids=["train", "infer"],
)
def test_what_the_backward_pass_keeps(ops, forward, make_inputs, activation, residual, tensors):
    def pull_back(inputs):
        return jax.vjp(lambda inputs: forward(ops, inputs, activation=activation), inputs)[1]

    inputs = make_inputs((16, 16, 8), "bfloat16", residual=residual)
    kept = {id(var): var.aval for var in jax.make_jaxpr(pull_back)(inputs).jaxpr.outvars}
    large = [aval for aval in kept.values() if aval.size > 4 * inputs["scale"].size]
    assert 1 <= len(large) <= tensors, large
    assert all(aval.dtype.itemsize <= 2 for aval in large), large


@pytest.mark.parametrize(("backend", "rows", "kept"), [("gpu", 8, "uint8"), ("cpu", 24, "float16")])
def test_bits_stand_in_for_the_residual_except_on_a_cpu(monkeypatch, backend, rows, kept):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    ops, inputs = operations("xla"), train_inputs((rows, 3, 13), "float16", axis=1, residual=True)
    _, pull_back = jax.vjp(lambda inputs: train(ops, inputs, axis=1, activation="relu"), inputs)
    large = [leaf.dtype.name for leaf in jax.tree.leaves(pull_back) if leaf.size > 3]
    assert sorted(large) == ["float16", kept]
    check(ops, train, inputs, axis=1, activation="relu")
