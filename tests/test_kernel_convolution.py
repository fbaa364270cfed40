"""The convolution kernels, exact on small integers, with tiles that overhang every edge."""

from functools import partial

import jax
import numpy as np
import pytest
from support import HAS_KERNELS, check, normal, operations

import jbn

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer"),
]
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def integers(shape, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def layer(convolve, inputs, dy, **options):
    y, pull = jax.vjp(lambda inputs: convolve(**inputs, **options), inputs)
    (gradients,) = pull(dy)
    return y, gradients["x"], gradients["kernel"]


def assert_exact(shape, window, out, dtype, fused=False, mapped=False, **options):
    """Every sum is exact in float32, so the kernels must match it after one rounding."""
    kernel_shape = (*window, shape[-1] // options.get("groups", 1), out)
    inputs = {"x": integers(shape, 0), "kernel": integers(kernel_shape, 1)}
    dy = integers(jax.eval_shape(partial(jbn.conv, **options), **inputs).shape, 2)
    if fused:
        inputs |= {"bias": integers(out, 3), "residual": integers(dy.shape, 4)}
        options["activation"] = "relu"
    args = (inputs, dy)
    if mapped:
        args = jax.tree.map(lambda a: np.stack([a, -a[::-1]]), args)

    def run(convolve, dtype, device):
        fn = partial(layer, convolve, **options)
        placed = jax.device_put(jax.tree.map(lambda a: a.astype(dtype), args), device)
        return jax.jit(jax.vmap(fn) if mapped else fn)(*placed)

    results = run(partial(jbn.conv, implementation="mosaic"), dtype, jax.devices()[0])
    with jax.enable_x64(True):
        expected = run(jbn.reference.conv, "float64", jax.devices("cpu")[0])
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, np.asarray(wanted).astype(dtype))


def case(*args, marks=slow, **options):
    name = "-".join(map(str, (*args, *options.items()))).replace(" ", "").replace("'", "")
    return pytest.param(args, options, marks=marks, id=name)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        case((3, 6, 5, 24), (3, 3), 24, "bfloat16", groups=24, marks=()),
        case((5, 7, 9, 72), (3, 3), 72, "float32", groups=72, stride=2, fused=True),
        case(
            (2, 6, 7, 8), (5, 3), 8, "float16", groups=8, dilation=(1, 2), padding=((1, 3), (2, 0))
        ),
        case(
            (1, 9, 8, 16),
            (4, 2),
            16,
            "bfloat16",
            groups=16,
            stride=(2, 1),
            padding="VALID",
            mapped=True,
        ),
        case((2, 5, 6, 24), (3, 3), 40, "bfloat16", fused=True, marks=()),
        case((3, 7, 6, 72), (3, 3), 128, "float16", stride=2),
        case((64, 2, 2, 64), (3, 3), 128, "bfloat16", padding=1),
        case((2, 8, 8, 136), (1, 1), 128, "bfloat16"),
        case((2, 6, 6, 64), (1, 1), 64, "bfloat16", stride=2, mapped=True),
        case((1, 9, 9, 8), (3, 2), 8, "bfloat16", stride=2, dilation=2, padding=3),
        case((2, 5, 5, 96), (3, 3), 96, "bfloat16", groups=24),
        case((2, 14, 13, 3), (7, 7), 8, "bfloat16", stride=2, padding=3, fused=True),
        case((1, 9, 20, 1), (3, 4), 6, "float16", stride=2, padding="VALID"),
        case((3, 37, 24), (5,), 72, "bfloat16", stride=2, dilation=3, fused=True),
        case((2, 4, 5, 6, 8), (2, 3, 2), 16, "float16", dilation=(2, 1, 2)),
        case((1, 8, 16, 72), (3, 3), 72, "bfloat16", groups=9, fused=True),
        case((64, 9, 10, 11, 64), (3, 3, 3), 128, "bfloat16", marks=gpu),
        case((32, 56, 56, 128), (3, 3), 128, "bfloat16", groups=32, marks=gpu),
        case((32, 28, 28, 256), (1, 1), 512, "bfloat16", stride=2, marks=gpu),
        case((64, 64, 48, 3), (7, 7), 64, "bfloat16", stride=2, padding=3, marks=gpu),
        case(
            (3, 40, 33, 64),
            (3, 3),
            64,
            "float32",
            groups=64,
            stride=2,
            dilation=12,
            fused=True,
            marks=gpu,
        ),
        case((5, 23, 37, 96), (7, 7), 96, "bfloat16", groups=96, marks=gpu),
        case((9, 14, 14, 672), (5, 5), 672, "bfloat16", groups=672, stride=2, marks=gpu),
        case((64, 7, 7, 2048), (1, 1), 512, "bfloat16", fused=True, marks=gpu),
        # Unrolled, this weight gradient's first copies were miscompiled.
        case((32, 28, 28, 128), (3, 3), 128, "float16", stride=2, padding=1, marks=gpu),
        case((64, 14, 14, 256), (3, 3), 256, "bfloat16", stride=2, padding=1, marks=gpu),
    ],
)
def test_exact_on_integers(kernels_run, args, options):
    assert_exact(*args, **options)


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices, size=None):
        return np.array(choices)[rng.integers(len(choices), size=size)].tolist()

    channels = pick(8, 24, 64, 72, 96, 128, 144, 200, 264)
    groups = (channels, 1, channels, 1, channels // pick(2, 4, 8))[seed % 5]
    window = tuple(pick(1, 2, 3, 3, 5, size=2))
    options = {
        "groups": groups,
        "stride": tuple(pick(1, 1, 2, size=2)),
        "dilation": tuple(pick(1, 1, 2, size=2)),
        "padding": tuple(map(tuple, pick(0, 1, 2, size=(2, 2)))),
        "fused": bool(seed % 2),
        "mapped": seed % 7 == 0,
    }
    shape = (pick(1, 2, 5, 17), *pick(11, 12, 14, 19, 33, size=2), channels)
    out = channels if groups > 1 else pick(8, 40, 64, 128, 136)
    return (shape, window, out, pick("bfloat16", "float16")), options


@gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_is_exact(seed):
    args, options = random_case(seed)
    assert_exact(*args, **options)


@slow
@pytest.mark.parametrize(("groups", "dtype"), [(1, "bfloat16"), (16, "float32")])
def test_real_values_match_reference(kernels_run, groups, dtype):
    def convolve(ops, x, kernel, bias):
        return ops.conv(x, kernel, bias, groups=groups, activation="silu")

    x, kernel = (
        normal((2, 6, 5, 16), dtype),
        normal((3, 3, 16 // groups, 16), dtype, seed=1, std=0.2),
    )
    check(operations("mosaic"), convolve, x, kernel, normal(16, dtype, seed=2))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=slow) for n in range(2, 10))])
def test_random_geometry_lowers_to_three_kernels(seed):
    (shape, window, out, dtype), options = random_case(seed)
    del options["fused"], options["mapped"]
    x = jax.ShapeDtypeStruct(shape, dtype)
    inputs = {"x": x, "kernel": x.update(shape=(*window, shape[-1] // options["groups"], out))}
    dy = jax.eval_shape(partial(jbn.conv, **options), **inputs)
    fn = partial(layer, partial(jbn.conv, implementation="mosaic"), **options)
    text = jax.jit(fn).trace(inputs, dy).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 3
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "options", "paths"),
    [
        ((64, 28, 28, 96), (3, 3, 1, 96), {"groups": 96}, "kkk"),
        ((1, 28, 28, 32), (3, 3, 1, 32), {"groups": 32}, "xxk"),
        ((64, 28, 28, 128), (3, 3, 4, 128), {"groups": 32}, "kkk"),
        ((64, 64, 64, 3), (7, 7, 3, 64), {"stride": 2}, "kkk"),
        ((64, 28, 28, 128), (1, 1, 128, 256), {}, "xxx"),
        ((64, 28, 28, 128), (3, 3, 128, 128), {"stride": 2}, "xkk"),
    ],
)
def test_default_paths_of_forward_data_and_weights(shape, kernel_shape, options, paths):
    inputs = {"x": jax.ShapeDtypeStruct(shape, "bfloat16")}
    inputs["kernel"] = inputs["x"].update(shape=kernel_shape)
    dy = jax.eval_shape(partial(jbn.conv, **options), **inputs)
    steps = jbn.explain(partial(layer, jbn.conv, **options), inputs, dy, platform="cuda")
    assert "".join("k" if step.path == "mosaic" else "x" for step in steps) == paths


@pytest.mark.parametrize(
    ("shape", "kernel_shape", "dtype", "options", "reason"),
    [
        ((2, 9, 8), (3, 1, 8), "bfloat16", {"groups": 8}, "NHWC"),
        ((2, 8, 9, 9), (8, 8, 3, 3), "bfloat16", {"layout": "NCHW"}, "channels last"),
        ((2, 32, 32, 3), (7, 7, 3, 8), "float32", {"stride": 2}, "got float32"),
        ((2, 9, 9, 8), (3, 3, 8, 8), "bfloat16", {"stride": 3}, "strides 1 and 2"),
        ((2, 9, 9, 9, 8), (3, 3, 3, 8, 8), "bfloat16", {"stride": 2}, "more axes than TMA"),
        ((2, 9, 9, 12), (3, 3, 12, 8), "bfloat16", {}, "multiples of 8"),
        ((2, 1, 9, 8), (3, 3, 1, 8), "bfloat16", {"groups": 8}, "two or more rows"),
        ((2, 9, 9, 8), (9, 9, 1, 8), "bfloat16", {"groups": 8}, "too large"),
        ((2, 9, 9, 8), (3, 3, 8, 8), "float32", {}, "float16 and bfloat16"),
        ((2**20, 64, 64, 8), (1, 1, 8, 8), "bfloat16", {}, "up to 1073741824 pixels"),
        ((1, 8192, 8192, 64), (3, 3, 64, 64), "bfloat16", {}, "values in an image"),
        ((2, 9, 9, 24), (3, 3, 3, 24), "bfloat16", {"groups": 8}, "divide 64"),
    ],
)
def test_what_kernels_refuse_goes_to_xla(shape, kernel_shape, dtype, options, reason):
    args = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(kernel_shape, dtype)
    (step,) = jbn.explain(partial(jbn.conv, **options), *args, platform="cuda")
    assert step.path == "xla"
    assert reason in step.reason
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(partial(jbn.conv, **options, implementation="mosaic"), *args)
