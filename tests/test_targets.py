"""Kernels are chosen for the GPU that a program is compiled for, and fail safely."""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import kernel_families
import pytest
from support import HAS_KERNELS, lowered_for_cuda
from targets import absent, needs_cuda_compiler, placed_on

import jbn
from jbn._src import dispatch
from jbn._src.dispatch import assuming
from jbn._src.mosaic import disk_cache, lowering, modules, workers
from jbn._src.mosaic.target import Target, Unsupported, target_of

pytestmark = pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
X = jax.ShapeDtypeStruct((16, 4, 64), jnp.bfloat16)


def layer(x, **options):
    return jbn.batch_norm_train(x, **{"activation": "relu"} | options)[0]


@pytest.fixture
def nothing_lowered(tmp_path):
    """Empty caches, of which JAX's persistent one lies in the folder that this gives."""
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    forget()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


def forget():
    lowering._kept.clear()
    jax.clear_caches()


@pytest.mark.slow
@needs_cuda_compiler
@pytest.mark.parametrize("family", kernel_families.FAMILIES)
def test_every_family_compiles_for_an_h100(family):
    program, _ = kernel_families.lowered(family, place=partial(placed_on, "H100"))
    assert "mosaic_gpu" in program.compile().as_text()


@needs_cuda_compiler
def test_an_a100_gets_xla_from_any_host():
    x = placed_on("A100", X)
    assert "mosaic_gpu" not in jax.jit(layer).lower(x).compile().as_text()
    assert "got A100" in jbn.explain(layer, x)[0].reason
    with pytest.raises(ValueError, match="Hopper GPU or newer, got A100"):
        jax.jit(partial(layer, implementation="mosaic")).lower(x)


@needs_cuda_compiler
def test_the_limits_come_from_the_target():
    assert target_of(absent("H100").client) == Target()
    part = target_of(absent("MIG").client)
    assert (part.sms, part.largest_cluster, part.cached_bytes >> 20) == (16, 8, 8)
    assert target_of(absent("A100").client).shared_bytes == 166912


def test_gpus_of_two_kinds_get_no_kernels():
    gpus = [
        SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
        for kind, capability in (("H100", "9.0"), ("A100", "8.0"))
    ]
    with pytest.raises(Unsupported, match="any of A100 and H100"):
        target_of(SimpleNamespace(devices=lambda: gpus))


def test_an_unknown_gpu_gets_xla():
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(layer).trace(X).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" not in lowered.as_text()


def test_a_newer_gpu_gets_batch_norm_on_request_and_no_convolution():
    stem = partial(jbn.conv, kernel=jnp.ones((3, 3, 3, 8)), stride=2)
    with assuming(Target("B200", generation=10)):
        (norm,) = jbn.explain(layer, X, platform="cuda")
        (asked,) = jbn.explain(partial(layer, implementation="mosaic"), X, platform="cuda")
        (conv,) = jbn.explain(stem, X.update(shape=(8, 32, 32, 3)), platform="cuda")
    assert (norm.path, asked.path, conv.path) == ("xla", "mosaic", "xla")
    assert "convolution kernels need a Hopper GPU, got B200" in conv.reason


def test_a_kernel_that_fails_to_lower_leaves_its_step_to_xla(nothing_lowered, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def two_layers(x, **options):
        return layer(layer(x, **options)[:8], **options)

    monkeypatch.delattr(plgpu, "layout_cast")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", jbn.KernelWarning)
        assert "mosaic_gpu" not in lowered_for_cuda(two_layers, X)
    assert [warning.category for warning in seen] == [jbn.KernelWarning]
    with pytest.warns(jbn.KernelWarning):
        steps = jbn.explain(two_layers, X, platform="cuda")
    assert [step.path for step in steps] == ["xla"] * 2
    assert "failed to lower: AttributeError" in steps[0].reason
    with pytest.raises(AttributeError, match="layout_cast"):
        lowered_for_cuda(partial(two_layers, implementation="mosaic"), X)
    with pytest.raises(jbn.KernelWarning):  # As it does in every other test.
        lowered_for_cuda(partial(two_layers, epsilon=0.1), X)


def test_a_program_does_not_depend_on_what_was_lowered_before(nothing_lowered):
    jax.config.update("jax_compilation_cache_dir", None)
    first = lowered_for_cuda(layer, X)
    forget()
    jbn.explain(layer, X.update(shape=(8, 32)), platform="cuda")
    assert lowered_for_cuda(layer, X) == first
    assert "mosaic_gpu" in first
    assert Path(jbn.__file__).parent.as_posix() not in first
    assert list(nothing_lowered.iterdir()) == []


def test_lowered_kernels_are_kept_with_jaxs_cache(nothing_lowered, monkeypatch):
    first = lowered_for_cuda(layer, X)
    (kept,) = (nothing_lowered / "jbn-kernels").iterdir()
    forget()
    with monkeypatch.context() as patch:
        patch.delattr(modules, "lowered")
        assert lowered_for_cuda(layer, X) == first

    kept.write_bytes(kept.read_bytes()[:-100])  # As if a process had died while writing it.
    forget()
    assert lowered_for_cuda(layer, X) == first
    monkeypatch.setattr(disk_cache, "_source_digest", lambda: "another release")
    forget()
    lowered_for_cuda(layer, X)
    assert len(list(kept.parent.iterdir())) == 2


@pytest.mark.slow
@needs_cuda_compiler
@pytest.mark.parametrize("python", [sys.executable, "no such program"])
def test_other_processes_lower_the_same_program(nothing_lowered, monkeypatch, python):
    def lowered():
        forget()
        network = jax.jit(lambda x: [layer(x[:rows]) for rows in (2, 4, 8, 16)])
        return network.lower(placed_on("H100", X)).as_text()

    jax.config.update("jax_compilation_cache_dir", None)
    expected, here, lower = lowered(), [], modules.lowered
    dispatch._recent.clear()
    monkeypatch.setattr(workers, "_JOBS_PER_WORKER", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(modules, "lowered", lambda *args: here.append(args) or lower(*args))
    assert lowered() == expected
    assert len(here) == (0 if Path(python).exists() else 4)


def test_a_users_activation_is_never_kept(nothing_lowered):
    class Mine(jbn.activations.Relu):
        pass

    assert "mosaic_gpu" in lowered_for_cuda(partial(layer, activation=Mine()), X)
    assert not (nothing_lowered / "jbn-kernels").exists()


@pytest.mark.slow
def test_kernels_lower_under_strict_modes_set_for_the_process():
    families = ("planes", "pointwise layer", "repair")
    code = f"import kernel_families; list(map(kernel_families.lowered, {families}))"
    modes = {"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    modes["PYTHONPATH"] = os.pathsep.join(sys.path)
    run = subprocess.run([sys.executable, "-c", code], env=os.environ | modes, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()[-2000:]
