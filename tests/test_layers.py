"""The linen and NNX layers against Flax's own."""

import dataclasses
import inspect
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from layer_support import MAKERS, linen_layer, needs_nnx, nnx
from support import SAMPLE, SAMPLE_NORMALIZED, normal

import jbn
import jbn.linen
from jbn.testing import assert_close

slow = pytest.mark.slow
RANDOM = nn.initializers.normal(1.0)
IMAGE = (4, 6, 5, 6)


def statistics(variables):
    found = variables.get("batch_stats", variables)
    return jbn.RunningStats(found["mean"][...], found["var"][...])


@pytest.fixture(params=MAKERS)
def make(request):
    return request.param


def outcome(make, library, name, x, call, options):
    variables, apply = make(library, name, x, **options)

    def loss(variables, x):
        y, after = apply(variables, x, **call)
        return jnp.sum(y.real * normal(y.shape, seed=1)), (y, after)

    inputs = (0, 1) if jnp.issubdtype(x.dtype, jnp.inexact) else 0
    with jax.default_matmul_precision("highest"):
        gradients, (y, after) = jax.jit(jax.grad(loss, inputs, has_aux=True))(variables, x)
    return SimpleNamespace(initial=variables, results=(y, after, gradients))


def assert_same_as_flax(make, name, x, call=None, **options):
    ours, theirs = (outcome(make, lib, name, x, call or {}, options) for lib in (jbn, None))
    chex.assert_trees_all_equal(ours.initial, theirs.initial)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours.results, theirs.results)
    (y, after, gradients), (flax_y, flax_after, flax_gradients) = ours.results, theirs.results
    # Statistics are held to the bound of their own type, however narrow the input is.
    assert_close(*jax.tree.map(lambda v: np.stack([v.real, v.imag]), (after, flax_after)))
    leaves = jax.tree.leaves((y, gradients)), jax.tree.leaves((flax_y, flax_gradients))
    for found, expected in zip(*leaves, strict=True):
        # Flax rounds its sums to the output's type on the way.
        rounding = max(float(jnp.finfo(dtype).eps) for dtype in (y.dtype, found.dtype))
        found, expected = np.asarray(found, complex), np.asarray(expected, complex)
        bound = max(4 * rounding, 1e-5) * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=bound)


def cases(quick, others):
    return [*quick, *(pytest.param(*case, marks=slow) for case in others)]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    cases(
        [(IMAGE, "float32", {"momentum": 0.5, "epsilon": 0.1})],
        [
            (IMAGE, "float32", {"use_running_average": True}),
            (IMAGE, "float32", {"axis": 1, "use_scale": False}),
            (IMAGE, "float32", {"use_bias": False, "axis_index_groups": [[0]]}),
            (IMAGE, "float32", {"dtype": jnp.bfloat16}),
            (IMAGE, "bfloat16", {}),
            (IMAGE, "bfloat16", {"use_scale": False, "use_bias": False}),
            (IMAGE, "float16", {"dtype": jnp.float16, "param_dtype": jnp.float16}),
            (IMAGE, "int32", {}),
            (IMAGE, "complex64", {"use_running_average": True}),
            (
                IMAGE,
                "float32",
                {"call": {"mask": np.array([1, 1, 0, 1], bool).reshape(4, 1, 1, 1)}},
            ),
            ((6,), "float32", {"use_running_average": True}),
        ],
    ),
)
def test_batch_norm_is_flaxs(make, shape, dtype, options):
    x = jnp.asarray(normal(shape, dtype, mean=1, std=3))
    assert_same_as_flax(make, "BatchNorm", x, scale_init=RANDOM, bias_init=RANDOM, **options)


@slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"axis": (1, -1)}),
        ("complex64", {}),
        ("bfloat16", {"force_float32_reductions": False, "param_dtype": jnp.bfloat16}),
    ],
)
def test_batch_norm_takes_what_only_linen_takes(dtype, options):
    x = jnp.asarray(normal((8, 3, 2), dtype))
    assert_same_as_flax(linen_layer, "BatchNorm", x, **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    cases(
        [(IMAGE, {"strides": 2})],
        [
            *((IMAGE, {"padding": p}) for p in ["SAME_LOWER", "CIRCULAR", "REFLECT", "VALID", 2]),
            ((2, 9, 6), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
            (IMAGE, {"feature_group_count": 2, "use_bias": False, "dtype": jnp.bfloat16}),
            (IMAGE, {"input_dilation": 2, "padding": 1}),
            (IMAGE, {"mask": np.tril(np.ones((3, 2, 6, 4), np.float32))}),
            (IMAGE[1:], {}),
            ((2, *IMAGE), {}),
        ],
    ),
)
def test_conv_is_flaxs(make, shape, options):
    options = {"features": 4, "kernel_size": (3, 2), "bias_init": RANDOM} | options
    assert_same_as_flax(make, "Conv", jnp.asarray(normal(shape)), **options)


LAYERS = [("BatchNorm", {}), ("Conv", {"features": 6, "kernel_size": (3, 3)})]


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layers_call_jbn_and_check_the_residual(make, name, options):
    x = jnp.zeros(IMAGE)
    variables, apply = make(jbn, name, x, **options)
    operation = {"BatchNorm": "batch_norm_train", "Conv": "conv_general_dilated"}[name]
    assert operation in str(jbn.explain(apply, variables, x))
    with pytest.raises(ValueError, match=r"residual must have the shape .* got \(6,\)"):
        jax.eval_shape(lambda: apply(variables, x, residual=jnp.zeros(6)))


@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize(("given", "function"), cases([("relu", nn.relu)], [(jnp.sin, jnp.sin)]))
def test_the_activation_follows_the_residual(make, name, options, given, function):
    x, residual = normal(IMAGE), normal(IMAGE, seed=1)
    variables, ours = make(jbn, name, x, activation=given, **options)
    _, theirs = make(None, name, x, **options)
    expected = function(jax.jit(theirs)(variables, x)[0] + residual)
    np.testing.assert_allclose(
        jax.jit(ours)(variables, x, residual=residual)[0], expected, atol=1e-5
    )


def test_a_large_mean_and_the_unbiased_variance(make):
    variables, apply = make(jbn, "BatchNorm", SAMPLE, momentum=0.0, running_variance="unbiased")
    y, after = apply(variables, SAMPLE + 10000)
    np.testing.assert_allclose(y, SAMPLE_NORMALIZED, atol=1e-6)
    np.testing.assert_allclose(statistics(after), [[10003], [3.5 * 4 / 3]], rtol=1e-6)
    with pytest.raises(ValueError, match="running_variance='unbiased' needs real values"):
        apply(variables, SAMPLE * 1j)


def test_statistics_merge_over_a_named_axis(make):
    variables, apply = make(jbn, "BatchNorm", SAMPLE, momentum=0.0, axis_name="batch")
    y, after = jax.vmap(apply, (None, 0), axis_name="batch")(variables, SAMPLE.reshape(2, 2, 1))
    np.testing.assert_allclose(y.reshape(4, 1), SAMPLE_NORMALIZED, atol=1e-6)
    np.testing.assert_allclose(statistics(after).var, 3.5, rtol=1e-6)


@pytest.mark.parametrize("x", [SAMPLE, SAMPLE[0]], ids=["by jbn", "by Flax"])
def test_a_frozen_layer_ignores_the_mode(make, x):
    options = {"frozen": True, "epsilon": 0.0, "use_running_average": False if x.ndim > 1 else None}
    variables, apply = make(jbn, "BatchNorm", x, **options)
    y, after = apply(variables, x, use_running_average=False)
    np.testing.assert_array_equal(y, x)
    chex.assert_trees_all_equal(after, variables)


def test_linen_refuses_to_train_a_frozen_layer_that_it_leaves_to_flax():
    with pytest.raises(ValueError, match="cannot be built with use_running_average=False"):
        linen_layer(jbn, "BatchNorm", SAMPLE * 1j, frozen=True)


@needs_nnx
def test_nnx_switches_modes_and_keeps_its_statistics_unrounded():
    options = {"dtype": jnp.bfloat16, "momentum": 1.0, "rngs": nnx.Rngs(0)}
    layer, frozen = jbn.nnx.BatchNorm(1, **options), jbn.nnx.BatchNorm(1, frozen=True, **options)
    layer.mean[...] = frozen.mean[...] = jnp.array([35.62])
    x, inferred = jnp.array([[35.5]], jnp.bfloat16), pytest.approx(-0.12, rel=2**-8)
    assert float(nnx.view(layer, use_running_average=True)(x)[0, 0]) == inferred
    layer.eval()
    assert float(layer(x)[0, 0]) == inferred
    layer.train()
    frozen.train()
    assert float(layer(x)[0, 0]) == 0
    assert float(frozen(x)[0, 0]) == inferred


@pytest.mark.parametrize("name", ["BatchNorm", "Conv"])
def test_linen_arguments_keep_their_order_and_defaults(name):
    ours, theirs = getattr(jbn.linen, name), getattr(nn, name)
    fields = [
        [(f.name, f.default) for f in dataclasses.fields(cls) if f.name not in ("parent", "name")]
        for cls in (ours, theirs)
    ]
    assert fields[0][: len(fields[1])] == fields[1]
    calls = [list(inspect.signature(cls.__call__).parameters) for cls in (ours, theirs)]
    assert calls[0] == [*calls[1], "residual"]


class Network(nn.Module):
    layers: object

    @nn.compact
    def __call__(self, x):
        return self.layers.BatchNorm(False)(self.layers.Conv(4, (3, 3))(x))


def test_a_linen_model_keeps_its_paths_and_intermediates():
    def paths(layers):
        init = Network(layers).init
        x, key = jnp.zeros(IMAGE), jax.random.key(0)
        return jax.eval_shape(lambda: init(key, x, capture_intermediates=True, mutable=True))

    assert paths(jbn.linen) == paths(nn)


@slow
@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize(("writer", "reader"), [(jbn, None), (None, jbn)], ids=["out", "in"])
def test_checkpoints_open_in_both_directions(make, name, options, writer, reader, tmp_path):
    import orbax.checkpoint as ocp  # Importing it takes seconds.

    x = normal(IMAGE)
    variables, write = make(writer, name, x, **options)
    saved = jax.tree.map(lambda leaf: leaf + 0.5, write(variables, x)[1])
    target, read = make(reader, name, x, **options)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "layer", target)
    chex.assert_trees_all_equal(restored, saved)
    chex.assert_trees_all_close(read(restored, x), write(saved, x), rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_data_parallel_step_is_that_of_the_whole_batch(make, check_vma):
    x, weights = normal(IMAGE, mean=2), normal(IMAGE, seed=1)

    def step(axis_name):
        variables, apply = make(jbn, "BatchNorm", x, activation="relu", axis_name=axis_name)
        if axis_name:
            mesh, split = jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch")
            specs = {"in_specs": (jax.P(), split), "out_specs": (split, jax.P())}
            apply = jax.shard_map(apply, mesh=mesh, check_vma=check_vma, **specs)

        def loss(variables, x):
            y, after = apply(variables, x)
            return jnp.sum(y * weights), after

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)

    chex.assert_trees_all_close(step("batch"), step(None), rtol=1e-5, atol=1e-5)


FUSED = {"features": 6, "kernel_size": (3, 2), "scale_init": RANDOM, "bias_init": RANDOM}


def flat(variables):
    """A layer's arrays by name, whatever their collection."""
    if isinstance(variables, dict):
        return {name: v for collection in variables.values() for name, v in collection.items()}
    return nnx.to_pure_dict(variables)


def conv_then_batch_norm(arrays, x, conv, norm, *, mask=None, residual=0):
    """What `ConvBatchNorm` with a ReLU does, in Flax's own layers."""
    layer = nn.Conv(6, (3, 2), use_bias="conv_bias" in arrays, precision="highest", **conv)
    z = layer.apply({"params": {"kernel": arrays["kernel"], "bias": arrays.get("conv_bias")}}, x)
    layer = nn.BatchNorm(**{"use_running_average": False} | norm)
    y, state = layer.apply(
        {"params": arrays, "batch_stats": arrays}, z, mask=mask, mutable="batch_stats"
    )
    return nn.relu(y + residual), state["batch_stats"]


@pytest.mark.parametrize(
    ("conv", "norm", "call"),
    cases(
        [({"strides": 2}, {"momentum": 0.5, "epsilon": 0.1}, {})],
        [
            ({}, {"use_running_average": True}, {"residual": normal(IMAGE, seed=2)}),
            ({"padding": 1, "kernel_dilation": (1, 2)}, {"use_scale": False}, {}),
            (
                {"feature_group_count": 6, "strides": None},
                {"use_bias": False},
                {"mask": np.array([1, 1, 0, 1]).reshape(4, 1, 1, 1) > 0},
            ),
        ],
    ),
)
def test_conv_batch_norm_is_flaxs_conv_and_batch_norm(make, conv, norm, call):
    x = normal(IMAGE)
    options = {"use_conv_bias": True, "conv_bias_init": RANDOM, "precision": "highest"}
    variables, apply = make(
        jbn, "ConvBatchNorm", x, activation="relu", **FUSED, **options, **conv, **norm
    )
    y, after = jax.jit(apply)(variables, x, **call)
    expected = jax.jit(lambda arrays: conv_then_batch_norm(arrays, x, conv, norm, **call))
    chex.assert_trees_all_close((y, flat(after)), expected(flat(variables)), atol=1e-5)


@pytest.mark.parametrize("inferring", [False, True])
def test_deferring_changes_no_variable_and_no_result(make, inferring):
    x = normal(IMAGE)
    options = FUSED | {"activation": "relu", "use_running_average": inferring}
    variables, at_once = make(jbn, "ConvBatchNorm", x, **options)
    same_variables, deferring = make(jbn, "ConvBatchNorm", x, defer=True, **options)
    chex.assert_trees_all_equal(same_variables, variables)

    @jax.jit
    def both(x):
        pending, h = deferring(variables, x)[0], at_once(variables, x)[0]
        assert isinstance(pending, jbn.Pending)
        (y, skip), after = at_once(variables, pending, residual=pending, return_input=True)
        return (skip, y, after), (h, *at_once(variables, h, residual=h))

    chex.assert_trees_all_close(*both(x), atol=1e-5)


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_the_drop_ins_take_a_pending(make, name, options):
    x = normal(IMAGE)
    variables, apply = make(jbn, name, x, **options)

    @jax.jit
    def both(x):
        kernel = normal((1, 1, 6, 6))
        pending, _ = jbn.conv_batch_norm_train(x, kernel, activation="relu", defer=True)
        return [apply(variables, h, residual=h) for h in (pending, pending.value())]

    chex.assert_trees_all_close(*both(x), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        ("float32", "bfloat16", "bfloat16"),
        ("bfloat16", None, "float32"),
        ("uint8", None, "float32"),
    ],
)
def test_conv_batch_norm_promotes_types_as_flax_does(make, given, dtype, expected):
    def call(x):
        variables, apply = make(jbn, "ConvBatchNorm", x, dtype=dtype, defer=True, **FUSED)
        return apply(variables, x)

    y, after = jax.eval_shape(call, jax.ShapeDtypeStruct(IMAGE, given))
    assert y.dtype == expected
    assert {leaf.dtype.name for leaf in jax.tree.leaves(after)} == {"float32"}


ONE_TO_ONE = {"features": 1, "kernel_size": 1, "kernel_init": nn.initializers.ones, "momentum": 0.0}


def test_conv_batch_norm_merges_over_a_named_axis_and_unbiases(make):
    x = SAMPLE.reshape(2, 1, 2, 1)
    options = ONE_TO_ONE | {"axis_name": "batch", "running_variance": "unbiased"}
    variables, apply = make(jbn, "ConvBatchNorm", x[0], **options)
    y, after = jax.jit(jax.vmap(apply, (None, 0), axis_name="batch"))(variables, x)
    np.testing.assert_allclose(y.reshape(4, 1), SAMPLE_NORMALIZED, atol=1e-6)
    np.testing.assert_allclose(statistics(after).var, 3.5 * 4 / 3, rtol=1e-6)


def test_a_frozen_conv_batch_norm_ignores_the_mode(make):
    x = SAMPLE[None]
    variables, apply = make(jbn, "ConvBatchNorm", x, frozen=True, epsilon=0.0, **ONE_TO_ONE)
    chex.assert_trees_all_equal(jax.jit(apply)(variables, x), (x, variables))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_group_count": 4}, "feature_group_count must divide the 6 input"),
        ({"kernel_size": 3}, r"1 spatial axes for kernel_size=.* got shape \(4, 6, 5, 6\)"),
        ({"padding": "CIRCULAR"}, "padding must be one of .* got 'CIRCULAR'"),
    ],
)
def test_conv_batch_norm_names_a_bad_argument(make, options, message):
    def call(x):
        variables, apply = make(jbn, "ConvBatchNorm", x, **FUSED | options)
        return apply(variables, x)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, normal(IMAGE))


@needs_nnx
def test_nnx_conv_batch_norm_switches_modes():
    options = {"kernel_init": nn.initializers.ones, "momentum": 1.0, "rngs": nnx.Rngs(0)}
    layer, x = jbn.nnx.ConvBatchNorm(1, 1, 1, **options), SAMPLE[None]
    np.testing.assert_allclose(nnx.view(layer, use_running_average=True)(x), x, rtol=1e-5)
    layer.eval()
    np.testing.assert_allclose(layer(x), x, rtol=1e-5)
    layer.train()
    np.testing.assert_allclose(layer(x)[0], SAMPLE_NORMALIZED, atol=1e-6)


@needs_nnx
def test_nnx_conv_batch_norm_draws_the_keys_of_the_two_layers():
    inits, rngs = {"scale_init": RANDOM, "bias_init": RANDOM}, nnx.Rngs(0)
    fused = jbn.nnx.ConvBatchNorm(6, 6, (3, 2), **inits, rngs=nnx.Rngs(0))
    conv = nnx.Conv(6, 6, (3, 2), use_bias=False, rngs=rngs)
    norm = nnx.BatchNorm(6, **inits, rngs=rngs)
    chex.assert_trees_all_equal(
        flat(nnx.state(fused)), flat(nnx.state(conv)) | flat(nnx.state(norm))
    )
