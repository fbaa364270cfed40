"""Each framework's layers become fused ones. A missed match would be silent, so count the steps."""

import functools
import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_networks import variant
from fuse_support import INFERS, TOLERANCE, TRAINS, assert_same, convolutions, error, steps
from support import normal

import jbn
import jbn.linen
from jbn import models

X = normal((4, 6, 6, 4), mean=0.3)
MODES = pytest.mark.parametrize("train", [True, False], ids=["train", "infer"])


def framework(name):
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as cause:
        pytest.skip(f"{name} cannot be imported with jax {jax.__version__}: {cause}")


def perturbed(tree):
    """Off the initial values, under which a missing scale or bias would not show."""
    leaves, structure = jax.tree.flatten(tree)
    noise = (np.abs(normal(np.shape(x), seed=i, std=0.2)) for i, x in enumerate(leaves))
    pairs = zip(leaves, noise, strict=True)
    return structure.unflatten(x + n if x.dtype == "float32" else x for x, n in pairs)


def check_block(fn, parameters, train):
    """`fn` is two layers with a skip path. Neither the sum nor an activation may be left over."""
    assert convolutions(jbn.fuse(fn), parameters) == [TRAINS if train else INFERS] * 2
    if not train:
        assert sum(steps(jbn.fuse(fn), parameters).values()) == 2
    assert jbn.explain(jbn.fuse(fn), parameters, platform="cpu").unfused == ()
    names = [e.primitive.name for e in jax.make_jaxpr(jbn.fuse(fn))(parameters).eqns]
    assert "custom_jvp_call" not in names
    assert_same(fn, parameters)


class Block(nn.Module):
    train: bool
    conv: type = nn.Conv
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x):
        y = nn.relu(self.norm(not self.train)(self.conv(4, (3, 3), precision="highest")(x)))
        y = self.conv(4, (1, 1), use_bias=False, precision="highest")(y)
        return nn.relu(x + self.norm(not self.train)(y))


def applied(model):
    return functools.partial(model.apply, x=X, mutable="batch_stats")


@functools.cache
def block_variables():
    return perturbed(jax.jit(Block(True).init)(jax.random.key(0), X))


@MODES
@pytest.mark.parametrize("fast_variance", [True, False])
@pytest.mark.quick(0, 1)
def test_linen(train, fast_variance):
    norm = functools.partial(nn.BatchNorm, use_fast_variance=fast_variance)
    check_block(applied(Block(train, norm=norm)), block_variables(), train)


def test_profiles_keep_the_layer_names():
    for train in (True, False):
        traced = jax.make_jaxpr(jbn.fuse(applied(Block(train))))(block_variables())
        scopes = {str(e.source_info.name_stack) for e in traced.eqns if e.primitive.name == "jit"}
        assert {"Block/Conv_0", "Block/Conv_1"} <= scopes


@MODES
@pytest.mark.slow
def test_jbns_own_layers_keep_their_steps(train):
    fn, variables = applied(Block(train, jbn.linen.Conv, jbn.linen.BatchNorm)), block_variables()
    assert steps(jbn.fuse(fn), variables) == steps(fn, variables)
    assert_same(fn, variables)


def network_steps(model, wrap, train):
    images = jax.ShapeDtypeStruct((8, 64, 64, 3), "bfloat16")
    variables = jax.eval_shape(variant(model, "flax").init, jax.random.key(0), images)

    def loss(params, variables, images):
        logits, state = model.apply(
            variables | {"params": params}, images, train=train, mutable="batch_stats"
        )
        return logits.astype("float32").sum(), state

    fn = jax.grad(wrap(loss), has_aux=True) if train else wrap(loss)
    return steps(fn, variables["params"], variables, images)


@MODES
@pytest.mark.parametrize("network", [models.ResNet18, models.ResNet50, models.MobileNetV2])
@pytest.mark.quick(0)
def test_plain_flax_networks_take_the_steps_of_jbn_models(network, train):
    model = network(dtype="bfloat16")
    expected = network_steps(model, lambda fn: fn, train)
    assert len(expected) > 10
    assert network_steps(variant(model, "flax"), jbn.fuse, train) == expected
    mixed = functools.partial(jbn.fuse, dtype=jnp.bfloat16)
    assert network_steps(variant(network(), "flax"), mixed, train) == expected


@pytest.mark.slow
def test_jbn_models_keep_their_steps():
    model = models.ResNet18(dtype="bfloat16")
    assert network_steps(model, jbn.fuse, True) == network_steps(model, lambda fn: fn, True)


def nnx_block(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            conv = functools.partial(nnx.Conv, 4, 4, precision="highest", rngs=rngs)
            self.conv1, self.norm1 = conv((3, 3)), nnx.BatchNorm(4, rngs=rngs)
            self.conv2, self.norm2 = conv((1, 1)), nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            y = self.norm2(self.conv2(nnx.relu(self.norm1(self.conv1(x)))))
            return self.dropout(nnx.relu(x + y))

    return Block(nnx.Rngs(0))


def nnx_floats(nnx, model):
    return nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))


@pytest.mark.slow
def test_nnx_modules_are_mutated_as_without_fuse():
    nnx = framework("flax.nnx")
    model = nnx_block(nnx)

    def loss(model, x):
        return jnp.sin(model(x)).sum()

    def two_steps(loss):
        own, step = nnx.clone(model), nnx.jit(nnx.value_and_grad(loss))
        return [step(own, X), step(own, X), nnx_floats(nnx, own)]

    for actual, expected in zip(two_steps(jbn.fuse(loss)), two_steps(loss), strict=True):
        assert error(actual, expected) < TOLERANCE


@MODES
def test_nnx(train):
    nnx = framework("flax.nnx")

    def fn(x):
        model = nnx_block(nnx)
        model.train() if train else model.eval()
        return jbn.fuse(model)(x)

    assert convolutions(fn, X) == [TRAINS if train else INFERS] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "fused",
    [
        lambda model: jbn.fuse(model),
        lambda model: jbn.fuse(model.__call__),
        lambda model: jbn.fuse(functools.partial(lambda x, net: net(x), net=model)),
    ],
    ids=["module", "method", "partial"],
)
def test_an_nnx_module_may_be_the_function(fused):
    nnx = framework("flax.nnx")
    model, expected = nnx_block(nnx), nnx_block(nnx)
    mean = model.norm1.mean
    assert error(fused(model)(X), expected(X)) < TOLERANCE
    assert error(nnx_floats(nnx, model), nnx_floats(nnx, expected)) < TOLERANCE
    assert model.norm1.mean is mean and np.any(mean[...])


def test_nnx_modules_may_be_shared_returned_and_grown():
    nnx = framework("flax.nnx")

    class Counter(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(()))

    def add(first, second, fixed):
        first.total[...] += 1 + fixed.total[...]
        second.total[...] *= 3
        first.seen = nnx.Variable(second.total[...])
        return {"module": second, "number": 5}

    fixed = Counter()

    @nnx.jit
    def outer(counter):  # It only reads `fixed`, which belongs to no trace.
        result = jbn.fuse(add)(counter, counter, fixed)
        assert result["module"] is counter and result["number"] == 5

    counter = Counter()
    outer(counter)
    assert counter.total[...] == 3 and counter.seen[...] == 3
    assert fixed.total[...] == 0


@pytest.mark.slow
def test_a_closure_that_mutates_an_nnx_module_runs_unchanged():
    nnx = framework("flax.nnx")
    model, expected = nnx_block(nnx), nnx_block(nnx)
    with pytest.warns(UserWarning, match="mutates an NNX module that is not an argument"):
        np.testing.assert_array_equal(jbn.fuse(lambda x: model(x))(X), expected(X))
    assert error(nnx_floats(nnx, model), nnx_floats(nnx, expected)) == 0


@MODES
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.slow
def test_haiku(train, layout):
    hk = framework("haiku")

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x, train):
        def layer(x, side):
            y = hk.Conv2D(4, side, data_format=layout)(x, precision=jax.lax.Precision.HIGHEST)
            return hk.BatchNorm(True, True, 0.9, data_format=layout)(y, train)

        return jax.nn.relu(x + layer(jax.nn.relu(layer(x, 3)), 1))

    x = X if layout == "NHWC" else X.transpose(0, 3, 1, 2)
    params, state = perturbed(jax.jit(model.init, static_argnums=2)(jax.random.key(0), x, True))

    def fn(params):
        y, new = model.apply(params, state, x, train)
        return y, [entry["average"] for entry in new.values()]

    check_block(fn, params, train)


@MODES
@pytest.mark.parametrize("mode", ["batch", "ema"])
@pytest.mark.slow
def test_equinox(train, mode):
    eqx = framework("equinox")

    class Block(eqx.Module):
        convs: list
        norms: list

        def __init__(self, key):
            self.convs = [eqx.nn.Conv2d(4, 4, side, padding="SAME", key=key) for side in (3, 1)]
            self.norms = [eqx.nn.BatchNorm(4, "batch", mode=mode) for _ in range(2)]

        def __call__(self, x, state):
            y, state = self.norms[0](self.convs[0](x), state)
            y, state = self.norms[1](self.convs[1](jax.nn.relu(y)), state)
            return jax.nn.relu(x + y), state

    model, state = eqx.nn.make_with_state(Block)(jax.random.key(0))
    params, rest = eqx.partition(eqx.nn.inference_mode(model, not train), eqx.is_inexact_array)

    def fn(params):
        batched = jax.vmap(eqx.combine(params, rest), (0, None), (0, None), axis_name="batch")
        with jax.default_matmul_precision("highest"):
            y, new = batched(X.transpose(0, 3, 1, 2), perturbed(state))
        return y, eqx.filter(jax.tree.leaves(new), eqx.is_inexact_array)

    check_block(fn, perturbed(params), train)


@MODES
@pytest.mark.slow
def test_keras(train, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = framework("keras")
    layers, x = keras.layers, keras.Input(X.shape[1:])
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    y = layers.BatchNormalization()(layers.Conv2D(4, 1, use_bias=False)(y))
    model = keras.Model(x, layers.Activation("relu")(layers.Add()([x, y])))
    groups = model.trainable_variables, model.non_trainable_variables
    params, state = perturbed([[variable.value for variable in group] for group in groups])

    def fn(params):
        with jax.default_matmul_precision("highest"):
            return model.stateless_call(params, state, X, training=train)

    check_block(fn, params, train)
