"""What only a GPU can show: equal bits, no bad access or race, and tensors past 32-bit indices."""

import math
import os
import shutil
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import kernel_families
import numpy as np
import pytest
from kernel_families import FAMILIES, NORMS
from support import fused_inputs, normal, train_inputs

import jbn
from jbn import reference
from jbn.testing import chain_tolerance, tolerance_for

pytestmark = [pytest.mark.kernels, pytest.mark.gpu]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_thousand_runs_give_the_same_bits(family):
    @jax.jit
    def all_equal(so_far, a, b):
        return so_far & jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()

    program, inputs = kernel_families.lowered(family, 1 if family in NORMS else 100)
    run = partial(program.compile(), inputs)
    with jax.enable_x64(family == "float64"):
        first, same = run(), jnp.array(True)
        for _ in range(1000):
            same = all_equal(same, run(), first)
    assert same


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool, part):
    families = list(FAMILIES)[part::4]
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=jbn_"]
    command += ["--error-exitcode", "1", sys.executable, kernel_families.__file__, *families]
    if tool == "memcheck":  # XLA probes the driver with calls that it expects to fail.
        command[1:1] = ["--report-api-errors", "no"]
    environment = os.environ | {
        "XLA_FLAGS": "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",  # A pool would hide an access past an array.
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[:6000] + result.stderr[-2000:]
    assert result.stdout.count("ran ") == len(families)


def norm(shape, axis):
    def layer(ops, inputs):
        return ops.batch_norm_train(**inputs, axis=axis, activation="silu")[0]

    return layer, train_inputs(shape, "bfloat16", axis=axis), tolerance_for("bfloat16")


def conv(shape, kernel_shape, **options):
    inputs = fused_inputs(shape, kernel_shape, "bfloat16")
    inputs = {name: inputs[name] for name in ("x", "kernel")}
    return lambda ops, inputs: ops.conv(**inputs, **options), inputs, tolerance_for("bfloat16")


def fused(shape, kernel_shape, **options):
    def layer(ops, inputs):
        return ops.conv_batch_norm_train(**inputs, **options, activation="silu")[0]

    inputs = fused_inputs(shape, kernel_shape, "bfloat16")
    return layer, inputs, chain_tolerance("bfloat16", 1, gradients=True)


HUGE = {
    "channels last": partial(norm, (3, 57, 56, 96), -1),
    "channels first": partial(norm, (3, 96, 57, 56), 1),
    "depthwise": partial(conv, (3, 57, 56, 64), (3, 3, 1, 64), groups=64),
    "dense": partial(conv, (3, 58, 56, 64), (3, 3, 64, 64), stride=2),
    "fused": partial(fused, (3, 57, 56, 64), (1, 1, 64, 64)),
}


def step(layer, ops, inputs, dy):
    y, pull = jax.vjp(partial(layer, ops), inputs)
    return pull(dy)[0] | {"y": y}


def repeated(x, copies):
    return jax.jit(lambda x: jnp.tile(x, (copies,) + (1,) * (x.ndim - 1)))(x)


@jax.jit
def worst_error(found, expected):
    """Among the copies of `expected` in `found`."""
    gaps = found.reshape(-1, expected.size) - expected.ravel()
    return jnp.linalg.norm(gaps, axis=1).max() / jnp.linalg.norm(expected.ravel())


@pytest.mark.parametrize("name", HUGE)
def test_more_than_2_to_the_31_elements(name):
    """A batch that repeats a small one has its statistics, and so repeats its results."""
    layer, inputs, tolerance = HUGE[name]()
    dy = normal(jax.eval_shape(partial(layer, jbn), inputs).shape, "bfloat16", seed=7)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(np.float64, (inputs, dy))
        expected = jax.tree.map(np.float32, jax.jit(partial(step, layer, reference))(*wide))

    copies = math.ceil(1.02 * 2**31 / inputs["x"].size)
    args = inputs | {"x": repeated(inputs["x"], copies)}, repeated(dy, copies)
    program = jax.jit(partial(step, layer, jbn)).lower(*args).compile()
    assert "mosaic_gpu" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 3.1 * args[0]["x"].nbytes
    for key, found in program(*args).items():
        summed = 1 if key in ("x", "y") else copies
        assert worst_error(found, summed * expected[key]) < tolerance, key
