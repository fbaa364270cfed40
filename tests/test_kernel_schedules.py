"""Every way of launching the kernels, held to the reference on tiles that overhang."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    HAS_HOPPER,
    HAS_KERNELS,
    check,
    lowered_for_cuda,
    normal,
    operations,
    train,
    train_inputs,
    with_gradient,
)

import jbn
from jbn._src.steps import view
from jbn.testing import interpret_kernels

if not HAS_KERNELS:
    pytest.skip("kernels need jax 0.11.2 or newer", allow_module_level=True)

from jbn._src.mosaic import disk_cache, lowering, substitutes
from jbn._src.mosaic.norm import launches, schedule, tile_choice
from jbn._src.mosaic.tiles import Span

pytestmark = pytest.mark.kernels
slow, gpu = pytest.mark.slow, pytest.mark.gpu
spare = [slow, pytest.mark.spare]
mosaic = operations("mosaic")


def kind(plan):
    by = "plane" if plan.matrix.by_plane else "column"
    if plan.reduce.bundles:
        return "bundles"
    if plan.reduce.stashes:
        return "cluster" if plan.reduce.clustered else "stash"
    return f"{1 + bool(plan.finish) + bool(plan.map)} by {by}"


@pytest.fixture
def planned(monkeypatch):
    """Runs kernels as if on a tiny GPU, so that small inputs reach every schedule."""
    kinds, choose, run = [], schedule.choose, launches.Launches.__call__

    def choose_for(changes, step, operands, packs, target):
        return choose(step, operands, packs, dataclasses.replace(target, **changes))

    def recording(kernels, operands):
        kinds.append(kind(kernels.schedule))
        return run(kernels, operands)

    # Steps are also planned that never run, and a module that was kept is not traced again.
    monkeypatch.setattr(launches.Launches, "__call__", recording)
    monkeypatch.setattr(lowering, "_kept", {})
    monkeypatch.setattr(disk_cache, "_path", lambda _: None)

    def start(small=False, **changes):
        if not small:  # Rows are then folded, and strips overlap, as in a large tensor.
            for module in (tile_choice, view):
                monkeypatch.setattr(module, "is_small", lambda *_: False)
        monkeypatch.setattr(schedule, "choose", partial(choose_for, changes))
        return kinds

    jax.clear_caches()
    with contextlib.nullcontext() if HAS_HOPPER else interpret_kernels():
        yield start
    jax.clear_caches()


def case(expected, shape, axis, dtype="float32", *, marks=slow, **options):
    name = f"{expected}-{'x'.join(map(str, shape))}-{dtype}-{'-'.join(options)}"
    return pytest.param(expected, shape, axis, dtype, options, marks=marks, id=name)


@pytest.mark.parametrize(
    ("expected", "shape", "axis", "dtype", "options"),
    [
        case("1 by column", (5, 1), -1),
        case("1 by column", (3, 1030), -1, "float16", marks=spare),
        case("1 by column", (41, 37), -1, residual=True),
        case("1 by column", (70, 3), -1, mask=(70, 1), small=True),
        case("2 by column", (2101, 24), -1, "bfloat16", residual=True, small=True, sms=8),
        case("1 by plane", (9, 3, 7, 7), 1, "bfloat16"),
        case("1 by plane", (16, 2, 14, 14), 1, "float16", residual=True, marks=spare),
        case("2 by column", (701, 64), -1),
        case("2 by column", (1048, 64), -1, "bfloat16", residual=True, marks=spare),
        case("2 by column", (589, 200), -1, mask=(589, 1), sms=8, marks=spare),
        case("2 by plane", (13, 1, 45, 45), 1, "bfloat16", mask=(13, 1, 45, 45)),
        case("2 by column", (1048, 64), -1, "float64", residual=True, marks=gpu),
        case("3 by plane", (37, 1, 45, 45), 1, "float64", cached_bytes=0, marks=gpu),
        case("2 by plane", (1, 2, 190, 70), 1, marks=spare),
        case("3 by column", (701, 64), -1, cached_bytes=0),
        case("3 by column", (4, 50, 24), -1, "bfloat16", residual=True, marks=()),
        case("3 by column", (32, 144), -1, mask=(32, 1)),
        case("3 by column", (20, 5, 3, 3), 1, mask=(20, 5, 3, 3), marks=spare),
        case("3 by plane", (37, 1, 45, 45), 1, cached_bytes=0),
        case("bundles", (3, 16, 7, 14), 1, "bfloat16", mask=(3, 1, 7, 14), marks=()),
        case("bundles", (16, 16, 40), 1, residual=True, mask=(16, 16, 40)),
        case("bundles", (13, 20, 33), 1, "float16", marks=spare),
        case("bundles", (3, 1024, 7, 28), 1, "float64", marks=gpu),
        case("stash", (15, 4, 12, 12), 1, "bfloat16", marks=()),
        case("stash", (64, 4, 8, 10), 1, residual=True, mask=(64, 1, 8, 10)),
        case("cluster", (43, 5, 28, 28), 1, "bfloat16", marks=gpu),
        case("cluster", (72, 3, 20, 20), 1, residual=True, mask=(72, 3, 20, 20), marks=gpu),
    ],
)
def test_schedule_matches_reference(planned, expected, shape, axis, dtype, options):
    options = {"sms": 1 if expected in ("stash", "cluster") else 4} | options
    kinds = planned(**{k: options[k] for k in ("sms", "cached_bytes", "small") if k in options})
    inputs = train_inputs(shape, dtype, axis=axis, residual="residual" in options)
    mask = normal(options["mask"], seed=8) > -0.5 if "mask" in options else None
    check(mosaic, train, inputs, axis=axis, activation="leaky_relu", mask=mask)
    assert set(kinds) == {expected}


def random_case(seed):
    rng = np.random.default_rng(seed)
    batch = int(rng.choice([1, 2, 3, 8, 13, 32, 64]))
    channels = int(rng.choice([1, 3, 8, 17, 24, 32, 48, 64, 100, 128, 144, 200, 1000, 1028]))
    plane = tuple(int(n) for n in rng.choice([1, 4, 7, 8, 14, 28, 45], 2))
    shape, axis = [
        ((batch, *plane, channels), -1),
        ((batch, channels, *plane), 1),
        ((batch + 3, min(channels, 48), *plane), (1, 2, 3)),
    ][rng.choice(3, p=[0.45, 0.45, 0.1])]
    mask = normal((shape[0], 1, 1, 1)) < 1.5 if rng.random() < 0.2 else None
    inputs = train_inputs(
        shape, rng.choice(["float32", "bfloat16"]).item(), axis=axis, residual=seed % 2
    )
    return inputs, {"axis": axis, "mask": mask}


@gpu
@pytest.mark.parametrize("seed", range(48))
def test_random_shapes_match_reference(seed):
    inputs, options = random_case(seed)
    # Among millions of values some round to the other side of a kink, so this one has none.
    check(mosaic, train, inputs, activation="silu", **options)


def step(inputs, **options):
    return with_gradient(lambda inputs: jbn.batch_norm_train(**inputs, **options)[0])(inputs)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=spare) for n in range(8, 24))])
@pytest.mark.quick(0, 1)
def test_random_shapes_lower_without_padding(seed):
    inputs, options = random_case(seed)
    text = lowered_for_cuda(partial(step, activation="relu", **options), inputs)
    assert text.count("@mosaic_gpu") >= 2
    assert "stablehlo.pad" not in text


@pytest.mark.parametrize("axis", [-1, pytest.param(1, marks=slow)])
def test_float64_lowers_to_kernels(axis):
    with jax.enable_x64(True):
        inputs = {"x": jax.ShapeDtypeStruct((16, 400, 12, 12), "float64")}
        text = lowered_for_cuda(partial(step, axis=axis, activation="gelu"), inputs)
    assert text.count("@mosaic_gpu") >= 2


@pytest.mark.parametrize(
    ("name", "points"),
    [("erfc", (-6, 26)), ("expm1", (-40, 0)), ("log1p", (0, 1)), ("logistic", (-700, 40))],
)
def test_substitutes_keep_float64_and_its_tails(name, points):
    x, exact = np.append(np.linspace(*points, 2001), [1e-300, 1e-9]), getattr(jax.lax, name)
    with jax.enable_x64(True):
        substitute = jax.jit(partial(substitutes.call, exact))
        assert f" {name} " not in str(substitute.trace(x).jaxpr)
        np.testing.assert_allclose(substitute(x), exact(x), rtol=1e-13)


@pytest.mark.parametrize(
    ("shape", "axis", "launches"),
    [((128, 256, 56, 56), 1, 2), ((128, 14, 14, 256), -1, 4), ((128, 112, 112, 64), -1, 6)],
)
@pytest.mark.quick(0)
def test_real_layers_lower_to_few_launches(shape, axis, launches):
    inputs = {"x": jax.ShapeDtypeStruct(shape, jnp.bfloat16)}
    text = lowered_for_cuda(partial(step, axis=axis, activation="relu"), inputs)
    assert text.count("@mosaic_gpu") == launches


@gpu
def test_clusters_under_vmap():
    inputs = train_inputs((64, 8, 32, 32), axis=1)
    batched = jax.tree.map(lambda x: np.stack([x, x[::-1] + 1]), inputs)

    def mapped(ops, inputs):
        return jax.vmap(partial(train, ops, axis=1, activation="silu"))(inputs)

    check(mosaic, mapped, batched)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 200), st.sampled_from([1, 4, 32]), st.integers(1, 16))
def test_a_span_counts_each_index_once_and_overlaps_only_within_a_step(extra, tile, unroll):
    span = Span.of(tile + extra, tile, unroll)
    counted, stored_by = [], {}
    for number in range(span.steps):
        for start in span.tiles(np.int32(number)):
            first = int(start.base) + start.offset
            covered = 0 if start.covered is None else max(int(start.covered), 0)
            counted += range(first + covered, first + tile)
            assert all(stored_by.setdefault(first + n, number) == number for n in range(tile))
    assert counted == list(range(span.size))


@slow
def test_the_interpreter_reports_a_race(monkeypatch):
    # With one tile a step, the overlapping last tile falls to another block.
    monkeypatch.setattr(
        Span, "of", classmethod(lambda cls, size, tile, *_, **__: cls(size, tile, 1))
    )
    x, ones = normal((13, 64)), np.ones(64, np.float32)
    with interpret_kernels(), pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(mosaic.batch_norm_infer(x, ones, ones))
