"""A fused layer's kernels against float64, with tiles that overhang every edge."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HAS_KERNELS, lowered_for_cuda, normal

import jbn
from jbn import activations, reference
from jbn._src.dispatch import Caller
from jbn._src.ops.convolution.arguments import GeometryArguments
from jbn._src.ops.fused import layer as rule
from jbn._src.ops.pending import carrier_of
from jbn._src.planning import Layer
from jbn._src.steps.batch_norm import Terms
from jbn._src.steps.moments import Input
from jbn.testing import assert_close, assert_matches_reference, chain_tolerance

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer"),
]
slow, gpu = pytest.mark.slow, pytest.mark.gpu

INPUTS = {
    "array": (("x",), ()),
    "pending": (("x",), ("center", "gain", "offset")),
    "residual": (("x", "residual"), ("center", "gain", "offset")),
    "both pending": (
        ("x", "residual"),
        ("center", "gain", "offset", "residual_center", "residual_gain"),
    ),
}
FORWARD = "normalization + convolution + statistics"


def layer_and_reference(
    shape,
    out,
    kind="pending",
    *,
    window=1,
    stride=1,
    skip=False,
    activation="relu6",
    dtype="float16",
    implementation="mosaic",
):
    """Two functions and their arguments. `out=None` is depthwise."""
    groups = 1 if out else shape[-1]
    kernel_shape = (window, window, shape[-1] // groups, out or groups)
    kernel = normal(kernel_shape, dtype, seed=1, std=math.prod(kernel_shape[:3]) ** -0.5)
    tensors = {name: normal(shape, dtype, seed=2 + n) for n, name in enumerate(INPUTS[kind][0])}
    terms = {name: normal(shape[-1], seed=4 + n) for n, name in enumerate(INPUTS[kind][1])}
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    given = GeometryArguments(**options, dilation=1, layout=None, precision=None)
    geometry, f = given.of_input(shape, kernel_shape), activations.NAMES[activation]

    def results(y, moments, finished):
        # Times the count, the moments weigh as much in the gradient as `y` does.
        return y, moments.mean * moments.count, moments.var * moments.count, finished

    gain = normal(kernel_shape[-1], seed=9, mean=1, std=0.3)  # That of the batch norm to come.

    def fused(tensors, terms, kernel):
        x, residual = tensors["x"], tensors.get("residual")
        carrier = carrier_of(x, geometry.spread(terms["gain"])) if terms else x
        if "residual_gain" in terms:
            carrier += carrier_of(residual, geometry.spread(terms["residual_gain"]))
        elif residual is not None:
            carrier += residual
        caller, wide = Caller("layer", implementation), np.dtype("float32")
        layer = Layer(caller, geometry, x.dtype, wide, f if terms else None, skip)
        inputs = rule.Inputs(carrier, Terms(**terms) if terms else None, kernel)
        _, y, *rest = rule.convolve(layer, inputs, Input(x, residual), lambda _: jnp.asarray(gain))
        return results(y, *rest)

    def exact(tensors, terms, kernel):
        x, residual = tensors["x"], tensors.get("residual", 0)
        if "residual_gain" in terms:
            residual = (residual - terms["residual_center"]) * terms["residual_gain"]
        if terms:
            z = (x - terms["center"]) * terms["gain"] + terms["offset"] + residual
            x = reference.activate(f, z)
        y = reference.conv(x, kernel, **options)
        carrier = jax.lax.stop_gradient(y * (1 - gain)) + y * gain
        return results(carrier, reference.moments(y), x if skip else None)

    return fused, exact, (tensors, terms, kernel.astype("float32"))


def case(steps, *args, marks=slow, **options):
    words = [*map(str, args), *(f"{name}={value}" for name, value in options.items())]
    return pytest.param(steps, args, options, marks=marks, id=" ".join(words))


BOTH = "both gradients + gradient sums"
ALL = f"statistics gradient + {BOTH}"
SUMS = "data gradient + gradient sums"
CASES = [
    case([FORWARD, ALL], (3, 7, 7, 24), 72, marks=()),
    case([FORWARD, ALL], (3, 5, 9, 64), None, window=3, stride=2, marks=()),
    case([FORWARD, BOTH], (2, 8, 8, 128), 16, "both pending", skip=True),
    case([FORWARD, ALL], (5, 6, 11, 40), None, window=3, activation="silu"),
    case(["convolution + statistics", "both gradients"], (1, 9, 9, 16), 8, "array", skip=True),
    case(
        [FORWARD, f"statistics gradient + {SUMS}"],
        (1, 5, 9, 128),
        384,
        "residual",
        skip=True,
    ),
    case([FORWARD, "statistics gradient + data gradient + gradient sums"], (1, 8, 8, 16), 328),
    case(["convolution + statistics", SUMS], (3, 5, 7, 72), 24, window=3, skip=True),
    case(["convolution + statistics"], (2, 9, 16, 3), 16, "array", window=7, stride=2),
    case([FORWARD, ALL], (2, 9, 10, 8), 16),
    case(["convolution + statistics", SUMS], (1, 8, 16, 72), 8, window=3),
    case([FORWARD, SUMS], (1, 9, 9, 1152), 320, "residual"),
]
LARGE = [
    ((33, 56, 56, 64), 64, "pending", {"window": 3}),
    ((64, 28, 28, 128), 128, "pending", {"window": 3}),
    ((127, 14, 14, 256), 256, "residual", {"window": 3, "skip": True}),
    ((128, 7, 7, 512), 512, "pending", {"window": 3}),
    ((31, 29, 30, 256), 512, "array", {"stride": 2}),
    ((32, 28, 28, 128), 128, "pending", {"window": 3, "stride": 2}),
    ((8, 224, 224, 3), 64, "array", {"window": 7, "stride": 2}),
    ((128, 7, 7, 2048), 512, "residual", {"skip": True}),
    ((8, 112, 112, 32), 16, "pending", {}),
    ((33, 56, 56, 64), 256, "pending", {}),
    ((32, 56, 56, 64), 256, "array", {}),
    ((32, 56, 56, 256), 64, "residual", {"skip": True}),
    ((32, 56, 56, 256), 64, "both pending", {"skip": True}),
    ((32, 56, 56, 256), 128, "residual", {"skip": True}),
    ((65, 28, 28, 512), 128, "both pending", {"skip": True}),
    ((64, 28, 28, 128), 512, "pending", {}),
    ((128, 14, 14, 1024), 256, "residual", {"skip": True}),
    ((127, 14, 14, 256), 1024, "pending", {}),
    ((128, 7, 7, 512), 2048, "pending", {}),
    ((9, 112, 112, 16), 96, "pending", {"activation": "identity"}),
    ((32, 56, 56, 24), 144, "residual", {"skip": True, "activation": "identity"}),
    ((31, 56, 56, 144), 24, "pending", {"activation": "hard_swish"}),
    ((64, 14, 14, 576), 96, "pending", {"activation": "gelu"}),
    ((64, 7, 7, 160), 960, "pending", {}),
    ((16, 112, 112, 32), None, "pending", {"window": 3}),
    ((17, 112, 112, 96), None, "pending", {"window": 3, "stride": 2}),
    ((32, 57, 55, 144), None, "pending", {"window": 3, "stride": 2}),
    ((33, 29, 31, 192), None, "array", {"window": 3}),
    ((128, 7, 7, 960), None, "residual", {"window": 3}),
    ((16, 28, 28, 240), None, "pending", {"window": 5, "activation": "silu"}),
    ((16, 28, 28, 64), None, "pending", {"window": 3, "skip": True}),
    ((9, 28, 30, 96), None, "residual", {"window": 3, "dtype": "float32", "activation": "silu"}),
    (
        (9, 28, 30, 64),
        None,
        "residual",
        {"window": 3, "stride": 2, "dtype": "float32", "skip": True},
    ),
]


def integers(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(np.float16) for shape in shapes]


def pulled_back(fused, *args):
    out, pull = jax.vjp(fused, *args)
    return out, pull(out)


def assert_agrees(fused, exact, args):
    dtype = args[0]["x"].dtype
    bound = chain_tolerance(dtype, 1, gradients=True)
    found = assert_matches_reference(fused, exact, *args, tolerance=bound)
    with jax.enable_x64(True):
        assert_close(found, jax.jit(exact)(*args), tolerance=chain_tolerance(dtype, 1))


@pytest.mark.parametrize(("steps", "args", "options"), CASES)
def test_layer_matches_reference(kernels_run, steps, args, options):
    fused, exact, arguments = layer_and_reference(*args, **options)
    explained = jbn.explain(partial(pulled_back, fused), *arguments)
    assert set(steps) <= {step.step for step in explained if step.path == "mosaic"}
    assert_agrees(fused, exact, arguments)


@gpu
@pytest.mark.parametrize(("shape", "out", "kind", "options"), LARGE)
def test_large_layers_match_reference(shape, out, kind, options):
    assert_agrees(*layer_and_reference(shape, out, kind, **options))


@gpu
@pytest.mark.parametrize("seed", range(32))
def test_random_layers_match_reference(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    widths = (8, 24, 64, 72, 128, 200, 256, 384)
    window, out = pick((1, pick(*widths)), (1, pick(*widths)), (3, pick(*widths)), (3, None))
    shape = (pick(1, 3, 8, 20), pick(5, 8, 13, 16), pick(6, 8, 15, 24), pick(*widths))
    fused, exact, (tensors, terms, kernel) = layer_and_reference(
        shape,
        out,
        pick(*INPUTS),
        window=window,
        stride=pick(1, 1, 2),
        skip=pick(False, True),
        activation=pick("relu", "relu6", "silu", "identity", "tanh"),
        dtype=pick("float16", "bfloat16"),
    )
    if pick(False, False, True):
        fused, exact = (jax.vmap(f, (0, None, None)) for f in (fused, exact))
        tensors = {name: np.stack([t, -t[::-1]]) for name, t in tensors.items()}
    assert_agrees(fused, exact, (tensors, terms, kernel))


@pytest.mark.parametrize(
    ("shape", "out", "window"),
    [
        ((3, 7, 7, 72), 136, 1),
        pytest.param((2, 6, 5, 8), 16, 3, marks=slow),
        pytest.param((4, 6, 5, 16), None, 3, marks=slow),
        pytest.param((33, 56, 56, 64), 256, 1, marks=gpu),
        pytest.param((128, 14, 14, 1024), 256, 1, marks=gpu),
        pytest.param((128, 7, 7, 512), 2048, 1, marks=gpu),
        pytest.param((128, 7, 7, 2048), 512, 1, marks=gpu),
    ],
)
def test_inference_is_exact_on_integers(kernels_run, shape, out, window):
    channels, groups = out or shape[-1], 1 if out else shape[-1]
    kernel_shape = (window, window, shape[-1] // groups, channels)
    x, residual, kernel, (mean, scale, bias) = integers(
        shape, (*shape[:-1], channels), kernel_shape, (3, channels)
    )
    args = (x, kernel, mean, np.ones_like(mean), scale, bias)
    options = {"groups": groups, "epsilon": 0, "activation": "abs", "residual": residual}
    y = jbn.conv_batch_norm_infer(*args, **options, implementation="mosaic")
    with jax.enable_x64(True):
        np.testing.assert_array_equal(y, reference.conv_batch_norm_infer(*args, **options))


@pytest.mark.parametrize(
    ("shape", "width", "out", "stride"),
    [
        ((3, 9, 7, 72), 24, 136, 2),
        pytest.param((2, 5, 7, 16), 72, 64, 1, marks=slow),
        pytest.param((33, 56, 56, 64), 64, 256, 1, marks=gpu),
        pytest.param((64, 56, 56, 256), 128, 512, 2, marks=gpu),
        pytest.param((127, 14, 14, 1024), 512, 2048, 2, marks=gpu),
    ],
)
def test_a_deferred_shortcut_shares_the_kernel(kernels_run, shape, width, out, stride):
    def block(infer, x, y, first, second, vectors):
        shortcut = infer(x, first, *vectors[:4], stride=stride, epsilon=0, defer=True)
        return infer(y, second, *vectors[4:], epsilon=0, activation="relu", residual=shortcut)

    inner = (shape[0], *(math.ceil(size / stride) for size in shape[1:3]), width)
    *tensors, vectors = integers(shape, inner, (1, 1, shape[-1], out), (1, 1, width, out), (8, out))
    vectors[1::4] = 1  # The variances.
    fused = partial(block, partial(jbn.conv_batch_norm_infer, implementation="mosaic"))
    steps = [(step.step, step.path) for step in jbn.explain(fused, *tensors, vectors)]
    assert steps == [("convolution + shortcut + normalization", "mosaic")]
    y = jax.jit(fused)(*tensors, vectors)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(y, block(reference.conv_batch_norm_infer, *tensors, vectors))


def test_a_joined_shortcut_keeps_its_gradient_and_its_xla_path():
    def block(ops, x, first, second, vectors):
        shortcut = ops.conv_batch_norm_infer(x, first, *vectors[:4], defer=True)
        return ops.conv_batch_norm_infer(x, second, *vectors[4:], residual=shortcut)

    kernels = normal((2, 1, 1, 16, 8), "float16", seed=1, std=0.25).astype("float32")
    args = (normal((4, 6, 6, 16), "float16"), *kernels, np.exp(normal((8, 8), seed=2, std=0.3)))
    assert "shortcut" in jbn.explain(partial(block, jbn), *args)[0].step
    assert_matches_reference(partial(block, jbn), partial(block, reference), *args, gradients=False)
    assert_matches_reference(partial(block, jbn), partial(block, reference), *args)


@pytest.mark.parametrize(
    "position", [0, 12, 24, *(pytest.param(n, marks=slow) for n in (2, 6, 15, 19, 25))]
)
def test_large_layers_lower_for_a_gpu(position):
    shape, out, kind, options = LARGE[position]
    fused, _, arguments = layer_and_reference(shape, out, kind, **options)
    assert "mosaic_gpu" in lowered_for_cuda(partial(pulled_back, fused), *arguments)
