"""Laws of convolution on generated geometries, and `conv_general_dilated` beside lax's."""

import inspect
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support import normal, small_integers

import jbn
from jbn.testing import assert_close

each_effort = pytest.mark.parametrize("examples", [4, pytest.param(20, marks=pytest.mark.slow)])
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@st.composite
def convolutions(draw):
    """Integer `x` and `kernel`, and the options of `conv`."""
    count = draw(st.integers(1, 3))

    def sizes(low, high, length=count):
        return draw(st.tuples(*[st.integers(low, high)] * length))

    window, stride, dilation = sizes(1, 4), sizes(1, 3), sizes(1, 2)
    space = ((np.array(window) - 1) * dilation + sizes(1, 4)).tolist()
    batch, groups, inputs, outputs = sizes(1, 3, 4)
    pairs = tuple(zip(sizes(0, 3), sizes(0, 3), strict=True))
    padding = draw(st.sampled_from([pairs, "SAME", "SAME_LOWER", "VALID"]))
    letters = "DHW"[-count:]
    if draw(st.booleans()):
        layout, shapes = (
            f"N{letters}C",
            [(batch, *space, groups * inputs), (*window, inputs, groups * outputs)],
        )
    else:
        layout, shapes = (
            f"NC{letters}",
            [(batch, groups * inputs, *space), (groups * outputs, inputs, *window)],
        )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"layout": layout, "precision": "highest"}
    return small_integers(shapes[0]), small_integers(shapes[1], seed=1), options


def assert_same_as_lax(x, kernel, *args, through_jbn, gradients=True, **options):
    def run(convolve, x, kernel):
        bound = lambda x, kernel: convolve(x, kernel, *args, **options)  # noqa: E731
        if not gradients:
            return bound(x, kernel)
        y, pull_back = jax.vjp(bound, x, kernel)
        return y, pull_back(small_integers(y.shape, y.dtype, seed=2))

    ours, theirs = (partial(run, ops.conv_general_dilated) for ops in (jbn, lax))
    traced = jax.jit(lambda *arrays: (ours(*arrays), theirs(*arrays))).trace(x, kernel)
    assert ("jbn_step" in str(traced.jaxpr)) == through_jbn
    actual, expected = traced.lower().compile()(x, kernel)
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


@each_effort
def test_the_three_directions_are_adjoint(examples):
    @seeded(examples)
    @given(convolutions())
    def holds(case):
        x, kernel, options = case

        @jax.jit
        def pairings(x, kernel):
            y = jbn.conv(x, kernel, **options)
            dy = small_integers(y.shape, seed=2)
            dx = jbn.conv_backward_data(dy, kernel, x.shape, **options)
            return (
                (y, dy),
                (x, dx),
                (kernel, jbn.conv_backward_weights(dy, x, kernel.shape, **options)),
            )

        forward, data, weights = (np.vdot(*map(np.float64, pair)) for pair in pairings(x, kernel))
        assert forward == data == weights

    holds()


@each_effort
def test_conv_general_dilated_equals_laxs(examples):
    @seeded(examples)
    @given(convolutions())
    def holds(case):
        x, kernel, options = case
        layout = options["layout"]
        kernel_layout = "OI" + layout[2:] if layout[1] == "C" else layout[1:-1] + "IO"
        assert_same_as_lax(
            x,
            kernel,
            options["stride"],
            options["padding"],
            rhs_dilation=options["dilation"],
            dimension_numbers=(layout, kernel_layout, layout),
            feature_group_count=options["groups"],
            precision="highest",
            through_jbn=True,
        )

    holds()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"lhs_dilation": (2, 1)}),
        ("float32", {"batch_group_count": 2}),
        ("float32", {"padding": [(-1, 0), (0, 2)]}),
        ("float32", {"rhs_dilation": (4, 1)}),  # No output is left.
        ("float32", {"dimension_numbers": ("NCHW", "HWIO", "NHWC")}),
        ("bfloat16", {"preferred_element_type": "float32"}),
        ("complex64", {}),
    ],
)
def test_what_conv_cannot_express_goes_to_lax(dtype, options):
    x, kernel = small_integers((2, 4, 4, 4), dtype), small_integers((2, 2, 4, 6), dtype)
    options = {"padding": [(0, 0)] * 2, "dimension_numbers": CHANNELS_LAST} | options
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same_as_lax(x, kernel, (1, 1), **options, through_jbn=False, gradients=False)
    with pytest.raises(ValueError, match='"mosaic" cannot run conv_general_dilated'):
        jbn.conv_general_dilated(x, kernel, (1, 1), **options, implementation="mosaic")


def test_out_sharding():
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("d",), axis_types=(AxisType.Explicit,))
    x, kernel = small_integers((2, 4, 5)), small_integers((6, 4, 2))
    with jax.set_mesh(mesh):
        y = jbn.conv_general_dilated(x, kernel, (1,), "SAME", out_sharding=P(None, "d"))
    assert y.sharding.spec[1] == "d"
    np.testing.assert_array_equal(y, lax.conv_general_dilated(x, kernel, (1,), "SAME"))


def test_conv_general_dilated_has_laxs_signature_and_errors():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
        for f in (jbn.conv_general_dilated, lax.conv_general_dilated)
    )
    assert ours[:-1] == theirs
    with pytest.raises(TypeError, match="same dtypes"):
        jbn.conv_general_dilated(normal((1, 2, 5)), normal((3, 2, 2), "float16"), (1,), "SAME")


def test_it_fits_flaxs_hook():
    plain = nn.Conv(6, (3, 2), strides=2, feature_group_count=2, precision="highest")
    hooked, x = plain.clone(conv_general_dilated=jbn.conv_general_dilated), normal((2, 7, 6, 4))
    variables = {"params": {"kernel": normal((3, 2, 2, 6)), "bias": normal(6)}}
    assert_close(jax.jit(hooked.apply)(variables, x), jax.jit(plain.apply)(variables, x))
    (step,) = jbn.explain(hooked.apply, variables, x)
    assert step.operation == "conv_general_dilated"
