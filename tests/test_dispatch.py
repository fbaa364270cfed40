"""Which path runs, and what `jbn.explain` and the errors say about it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import P
from support import HAS_HOPPER, HAS_KERNELS, lowered_for_cuda

import jbn

needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
X = jax.ShapeDtypeStruct((16, 4, 64), jnp.bfloat16)


def layer(x, **options):
    return jbn.batch_norm_train(x, **{"activation": "relu"} | options)[0]


def gradient(fn):
    return jax.grad(lambda x: jnp.sum(fn(x).astype(jnp.float32) ** 2))


def on_cuda(fn, *args):
    return [(step.step, step.path) for step in jbn.explain(fn, *args, platform="cuda")]


def cpu_mesh():
    return jax.sharding.Mesh(jax.devices("cpu"), ("data",))


@needs_kernels
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.vmap,
        jax.checkpoint,
        lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
        lambda f: jax.shard_map(f, mesh=cpu_mesh(), in_specs=P("data"), out_specs=P("data")),
    ],
    ids=["jit", "vmap", "checkpoint", "scan", "shard_map"],
)
@pytest.mark.quick(0, 4)
def test_kernels_stay_in_use(transform):
    fn = gradient(transform(layer))
    assert set(on_cuda(fn, X)) == {
        ("statistics + normalization", "mosaic"),
        ("gradient sums + input gradient", "mosaic"),
    }
    text = lowered_for_cuda(fn, X)
    assert text.count("@mosaic_gpu") >= 2


@needs_kernels
def test_xla_keeps_the_elementwise_work_when_there_is_no_activation():
    assert on_cuda(gradient(partial(layer, activation=None)), X) == [
        ("statistics", "mosaic"),
        ("normalization", "xla"),
        ("gradient sums", "mosaic"),
        ("input gradient", "xla"),
    ]


@needs_kernels
@pytest.mark.parametrize(("implementation", "path"), [(None, "xla"), ("mosaic", "mosaic")])
def test_inference_is_left_to_xla_unless_asked(implementation, path):
    def infer(x, ones):
        return jbn.batch_norm_infer(x, ones, ones, implementation=implementation)

    assert on_cuda(infer, X, jnp.ones(64)) == [("normalization", path)]


def test_explain_lists_each_layer_with_its_shapes_as_a_table():
    report = jbn.explain(lambda x: layer(layer(x)), X, platform="cpu")
    assert [(s.operation, s.shapes, s.path) for s in report] == [
        ("batch_norm_train", "bfloat16[16, 4, 64]", "xla")
    ] * 2
    assert "runs on cpu" in report[0].reason
    assert str(report).splitlines()[0].split() == ["operation", "step", "shapes", "path", "reason"]
    assert jbn.explain(jnp.sin, X) == ()


def test_explain_reports_an_unfused_activation():
    steps = [s.step for s in jbn.explain(partial(layer, activation=jnp.sin), X, platform="cpu")]
    assert steps == ["statistics", "normalization (activation unfused)"]


def test_asking_for_xla_keeps_kernels_out():
    fn = gradient(partial(layer, implementation="xla"))
    assert {step.reason for step in jbn.explain(fn, X, platform="cuda")} == {'implementation="xla"'}
    assert "mosaic_gpu" not in lowered_for_cuda(fn, X)


def assert_refused(fn, x, reason):
    (step,) = jbn.explain(fn, x, platform="cuda")
    assert step.path == "xla"
    assert reason in step.reason
    with pytest.raises(ValueError, match=reason):
        jbn.explain(partial(fn, implementation="mosaic"), x, platform="cuda")


@needs_kernels
@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "reason"),
    [
        ((0, 8), "float32", -1, "empty"),
        ((4, 5, 6), "float32", (0, 2), "adjacent"),
        ((2, 2**30 + 1), "float32", -1, "kernels take up to"),
    ],
)
def test_inputs_that_kernels_refuse(shape, dtype, axis, reason):
    assert_refused(partial(layer, axis=axis), jax.ShapeDtypeStruct(shape, dtype), reason)


@needs_kernels
@pytest.mark.parametrize("copies", [(2**16,), (300, 300)])
def test_a_vmap_beyond_a_grid_gets_xla(copies):
    def mapped(x, **options):
        return jnp.vectorize(partial(layer, **options), signature="(n,c)->(n,c)")(x)

    assert_refused(mapped, jax.ShapeDtypeStruct((*copies, 4, 8), "float32"), "65535 copies")


def test_an_old_jax_gets_xla(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert_refused(layer, jax.ShapeDtypeStruct((3, 11), "float32"), "jax 0.11.2 or newer")


@needs_kernels
def test_a_jit_over_several_devices_gets_xla():
    sharded = X.update(sharding=jax.NamedSharding(cpu_mesh(), P("data")))
    assert_refused(layer, sharded, "several devices")


@needs_kernels
def test_an_exported_program_holds_no_kernel():
    exported = jax.export.export(jax.jit(layer), platforms=("cuda", "cpu"))(X)
    assert "mosaic_gpu" not in exported.mlir_module()


@needs_kernels
def test_kernels_on_a_cpu_are_an_error():
    x = jax.device_put(jnp.ones((4, 8)), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="need an NVIDIA GPU"):
        layer(x, implementation="mosaic")


def test_explain_follows_the_default_device():
    assert [step.path for step in jbn.explain(layer, X)] == ["mosaic" if HAS_HOPPER else "xla"]


def test_interpreting_with_too_few_threads_is_an_error(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    with pytest.raises(RuntimeError, match="PJRT_NPROC"), jbn.testing.interpret_kernels():
        pass


def test_explain_shows_what_a_gradient_penalty_leaves_to_xla():
    penalty = gradient(gradient(layer))
    steps = jbn.explain(penalty, X, platform="cuda")
    assert {step.path for step in steps} == {"xla"}
    assert "higher derivatives" in steps[0].reason


def test_explain_counts_a_frozen_blocks_convolutions_once():
    def block(x, kernels, ones):
        infer = partial(jbn.conv_batch_norm_infer, x, mean=ones, var=ones, scale=ones)
        return infer(kernels[0], residual=infer(kernels[1], defer=True)).astype("float32").sum()

    args = X.update(shape=(4, 6, 6, 64)), X.update(shape=(2, 1, 1, 64, 64)), jnp.ones(64)
    steps = jbn.explain(jax.value_and_grad(block, (1, 2)), *args, platform="cpu")
    assert [step.step for step in steps].count("convolution") == 2
