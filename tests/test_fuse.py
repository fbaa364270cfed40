"""`jbn.fuse` never changes what a program means, and says what it leaves."""

import functools
import sys

import fuse_programs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import (
    INFERS,
    TRAINS,
    along,
    assert_same,
    calls,
    conv,
    convolutions,
    count,
    distance,
    equations,
    error,
    layer,
    layer_parameters,
    norm,
    steps,
    with_gradients,
)
from jax import lax
from support import HAS_KERNELS, normal

import jbn

X, FIRST, SECOND = normal((4, 5, 5, 4), mean=0.3), layer_parameters(), layer_parameters(4, 1, 5)


def block(parameters, x, **options):
    y = layer(parameters[0], x, **options)
    return jax.nn.relu(layer(parameters[1], y, lambda z: z, **options) + y)


def frozen(parameters, x, activation=jax.nn.relu):
    kernel, scale, bias = parameters
    return activation(conv(x, kernel) * scale + bias)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick(0)
def test_random_programs_keep_their_values_and_gradients(seed):
    assert_same(fuse_programs.program(seed), *fuse_programs.arguments(seed))


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.quick(1)
def test_hand_written_layers_in_either_layout(axis):
    fn, x = functools.partial(block, axis=axis), np.moveaxis(X, -1, axis)
    assert convolutions(jbn.fuse(fn), (FIRST, SECOND), x) == [TRAINS] * 2
    assert_same(fn, (FIRST, SECOND), x)


ACTIVATIONS = {
    "relu6": jax.nn.relu6,
    "maximum": lambda x: jnp.maximum(x, 0),
    "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    "hard_swish": jax.nn.hard_swish,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations_join_their_layer(name, dtype):
    parameters = jax.tree.map(lambda array: array.astype(dtype), FIRST)
    fn = jbn.fuse(functools.partial(frozen, activation=ACTIVATIONS[name]))
    (call,) = calls(fn, parameters, X.astype(dtype))
    assert call.program.step.epilogue.activation != jbn.activations.Identity()


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.quick(0)
def test_a_scale_of_zero_keeps_jaxs_derivative_at_each_kink(name):
    parameters = FIRST[0], np.zeros(4, "float32"), np.float32([0, 6, 3, -3])
    assert_same(functools.partial(layer, activation=ACTIVATIONS[name]), parameters, X)


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
@pytest.mark.parametrize("name", ["relu6", "maximum", "leaky_relu", "hard_swish"])
def test_the_kernels_take_jaxs_kinks(name):
    x = jax.ShapeDtypeStruct((8, 16, 16, 64), "bfloat16")
    fn = jbn.fuse(functools.partial(layer, activation=ACTIVATIONS[name]))
    with jbn.default_implementation("mosaic"):
        found = jbn.explain(with_gradients(fn), layer_parameters(64, 1), x, platform="cuda")
    assert {step.path for step in found} == {"mosaic"}


@pytest.mark.slow
def test_a_relu_with_its_own_derivative_keeps_it():
    assert_same(functools.partial(layer, activation=fuse_programs.relu), FIRST, X)


@pytest.mark.slow
def test_pooling_at_a_scale_of_zero():
    def fn(parameters, x):
        y = layer(parameters, x)
        return lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    assert count("reduce_window_max", jbn.fuse(fn), FIRST, X) == 0
    assert_same(fn, (FIRST[0], np.float32([0, 0, -1, 1]), np.float32([1, -1, 1, 1])), X)


@pytest.mark.parametrize(
    "fn", [lambda y, d: y / d + 1, lambda y, d: (y + 1) / d, lambda y, d: (y * 2 + 1) / d]
)
@pytest.mark.quick(2)
def test_a_divisor_of_zero_gives_the_same_infinities(fn):
    def program(x, divisor):
        return fn(conv(x, FIRST[0]), divisor)

    actual, expected = (
        jax.jit(f)(X, np.float32([0, 1, 2, 0])) for f in (jbn.fuse(program), program)
    )
    assert np.isinf(expected[..., 0]).all()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_cast_that_rounds_stays():
    fn = functools.partial(frozen, activation=lambda y: y.astype("float16").astype("float32") + 1)
    types = [
        e.params["new_dtype"] for e in equations(jbn.fuse(fn), FIRST, X) if "new_dtype" in e.params
    ]
    assert np.float16 in types


@pytest.mark.slow
def test_a_kernel_or_a_scale_may_depend_on_what_the_layer_reads():
    def fn(parameters, x):
        y = layer(parameters[0], x)
        (kernel, scale, bias), summary = parameters[1], y.mean((0, 1, 2))
        return layer((kernel * summary, scale, bias), y) + layer((kernel, scale * summary, bias), y)

    assert convolutions(jbn.fuse(fn), (FIRST, SECOND), X) == [TRAINS] * 3
    assert_same(fn, (FIRST, SECOND), X)


@pytest.mark.slow
@pytest.mark.parametrize("convolves", [True, False])
def test_half_precision_gradients_are_rounded_once(convolves):
    """A batch norm's input gradient sums to 0. Rounded in two parts, it would keep a bias."""
    x, (kernel, scale, bias) = normal((32, 32, 32, 4), "bfloat16"), layer_parameters(side=1)
    weights = normal(x.shape, seed=9, mean=0.003)

    def loss(x):
        y = norm(conv(x, kernel) if convolves else x, scale, bias)
        return (y.astype("float32") * weights).sum()

    dx = np.asarray(jax.jit(jax.grad(jbn.fuse(loss)))(x), np.float64).reshape(-1, 4)
    noise = 2**-8 * dx.std(0) / np.sqrt(len(dx))
    assert (np.abs(dx.mean(0)) < 4 * noise).all()


def test_a_convolution_runs_once_in_each_direction():
    found = steps(jax.grad(lambda *a: jbn.fuse(block)(*a).sum(), (0, 1)), (FIRST, SECOND), X)
    names = [name for name, _ in found.elements()]
    totals = [sum(part in name for name in names) for part in ("convolution", "data", "weight")]
    assert totals == [2, 2, 2]


def test_effects_keep_their_order():
    def fn(parameters, x):
        scale = jax.new_ref(jnp.asarray(parameters[1]))
        y = conv(x, parameters[0])
        scale[...] *= 2
        y = norm(y, scale[...], parameters[2])
        scale[...] += y.std()
        return y, scale[...]

    assert error(jax.jit(jbn.fuse(fn))(FIRST, X), jax.jit(fn)(FIRST, X)) < 1e-5


def test_any_arguments_and_results_pass_through():
    @jbn.fuse
    def fn(x, name, *, times):
        """Its docstring."""
        return {"y": x * times if name == "scale" else x, "name": name, "none": None, "x": x}

    x = jnp.ones(2)
    result = fn(x, "scale", times=3)
    assert result.pop("y").tolist() == [3, 3] and result.pop("x") is x
    assert result == {"name": "scale", "none": None}
    assert (fn.__name__, fn.__doc__) == ("fn", "Its docstring.")


def test_a_function_that_cannot_be_traced_runs_unchanged():
    with pytest.warns(UserWarning, match="needs the values of its arrays"):
        assert jbn.fuse(lambda x: 1 if x.sum() > 0 else 2)(jnp.ones(2)) == 1


@pytest.mark.parametrize(
    ("args", "options", "error_type"),
    [
        ((3,), {}, TypeError),
        ((abs,), {"dtype": "int8"}, ValueError),
        ((abs,), {"dtype": 3}, TypeError),
    ],
)
def test_bad_arguments_are_named(args, options, error_type):
    with pytest.raises(error_type, match="dtype must be" if options else "fn must be"):
        jbn.fuse(*args, **options)


def test_the_default_implementation_applies():
    with jbn.default_implementation("xla"):
        explanation = jbn.explain(jbn.fuse(layer), FIRST, X, platform="cuda")
    assert {step.reason for step in explanation} == {'implementation="xla"'}


def test_strict_modes():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        fn = with_gradients(jbn.fuse(block))
        assert convolutions(fn, (FIRST, SECOND), X.astype("bfloat16")) == [TRAINS] * 2


def test_float64_and_symbolic_shapes_run_unchanged():
    (batch,) = jax.export.symbolic_shape("batch")
    symbolic = jax.ShapeDtypeStruct((batch, *X.shape[1:]), X.dtype)
    assert convolutions(jbn.fuse(layer), FIRST, symbolic) == ["lax"]
    with jax.enable_x64(True):
        assert convolutions(jbn.fuse(frozen), FIRST, X.astype("float64")) == ["lax"]


def python_calls(layers):
    def fn(x):
        for _ in range(layers):
            x = jax.nn.silu(conv(x, FIRST[0]) + x)
        return x

    total = 0

    def profile(frame, event, _):
        nonlocal total
        total += "/fuse/" in frame.f_code.co_filename

    sys.setprofile(profile)
    try:
        jax.make_jaxpr(jbn.fuse(fn))(X)
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.slow
def test_work_grows_linearly_and_needs_no_recursion():
    assert python_calls(1000) < 10.5 * python_calls(100)


def network(parameters, x):
    y = lax.reduce_window(layer(FIRST, x), -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME")
    return block(parameters, y).mean((1, 2))


def test_mixed_precision_keeps_the_types_outside():
    fn = with_gradients(jbn.fuse(network, dtype=jnp.bfloat16))
    expected = jax.eval_shape(with_gradients(network), (FIRST, SECOND), X)
    assert jax.eval_shape(fn, (FIRST, SECOND), X) == expected
    assert {call.program.shapes[:8] for call in calls(fn, (FIRST, SECOND), X)} == {"bfloat16"}


def test_mixed_precision_leaves_a_last_sum_and_the_loss_in_float32():
    def fn(x):
        return x + conv(x, np.zeros_like(FIRST[0]))

    np.testing.assert_array_equal(jax.jit(jbn.fuse(fn, dtype=jnp.bfloat16))(X), X)


@pytest.mark.slow
def test_a_mixed_precision_loss_curve_follows_the_float32_one():
    x, targets = normal((32, 6, 6, 4)), np.abs(normal((32, 4), seed=4, std=0.1))

    def loss(parameters):
        return jnp.square(network(parameters, x) - targets).mean()

    def curve(loss):
        def step(parameters, _):
            value, gradients = jax.value_and_grad(loss)(parameters)
            return jax.tree.map(lambda p, g: p - 0.3 * g, parameters, gradients), value

        return lax.scan(step, (FIRST, SECOND), length=30)[1]

    actual, expected = curve(jbn.fuse(loss, dtype=jnp.bfloat16)), curve(loss)
    assert expected[-1] < expected[0] / 5
    np.testing.assert_allclose(actual, expected, rtol=0.03)
    assert distance(actual, expected) > 1e-5


@jax.custom_vjp
def guarded(x):
    return conv(x, FIRST[0])


guarded.defvjp(lambda x: (guarded(x), None), lambda _, dy: (dy,))


def layer_norm(x):
    y = conv(x, FIRST[0])
    return (y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True)


LEFT = {
    "another type than its input": lambda x: conv(
        x.astype("bfloat16"), FIRST[0], preferred_element_type="float32"
    ),
    "inside guarded, which has its own gradient rule": guarded,
    "tanh is not one that fuse knows": lambda x: layer(FIRST, x, jnp.tanh),
    "not straight from a convolution": lambda x: norm(x, *FIRST[1:]),
    "something else reads": lambda x: (y := conv(x, FIRST[0]), jax.nn.relu(y)),
    "not per channel": layer_norm,
    "after the layer's offset": lambda x: 2 * frozen(FIRST, x),
    "another axis": lambda x: conv(x, FIRST[0]) * along(x[0, :, 0, 0], 1),
}


@pytest.mark.parametrize("reason", LEFT)
def test_explain_says_what_is_left_and_why(reason):
    explanation = jbn.explain(jbn.fuse(jax.named_scope("stage")(LEFT[reason])), X, platform="cpu")
    (note,) = explanation.unfused
    assert note.layer == "stage" and reason in note.reason
    assert reason in str(explanation).split("Left unfused")[1]


def test_explain_has_nothing_to_add_for_a_fused_network():
    explanation = jbn.explain(jbn.fuse(frozen), FIRST, X, platform="cpu")
    assert [step.operation for step in explanation] == [INFERS]
    assert explanation.unfused == () and "unfused" not in str(explanation)


@pytest.mark.slow
def test_around_grad_it_is_right_and_says_where_it_belongs():
    gradient = jax.grad(lambda parameters: jnp.sin(block(parameters, X)).sum())
    with pytest.warns(UserWarning, match="belongs inside jax.grad"):
        actual = jax.jit(jbn.fuse(gradient))((FIRST, SECOND))
        notes = jbn.explain(jbn.fuse(gradient), (FIRST, SECOND), platform="cpu").unfused
    assert error(actual, jax.jit(gradient)((FIRST, SECOND))) < 1e-4
    assert sum("belongs inside" in note.reason for note in notes) == 1


@pytest.mark.filterwarnings("ignore:jbn.fuse belongs inside")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick(0)
def test_the_convolutions_of_a_backward_pass_run_on_jbn(seed):
    fn, *args = fuse_programs.convolution_with_gradients(seed)
    assert count("conv_general_dilated", jbn.fuse(fn), *args) == 0
    assert error(jax.jit(jbn.fuse(fn))(*args), jax.jit(fn)(*args)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("side", "padding"), [(2, "SAME"), (3, "VALID")])
def test_transposed_convolutions(side, padding):
    def fn(x, kernel):
        return lax.conv_transpose(x, kernel, (2, 2), padding, precision="highest")

    kernel = normal((side, side, 4, 6))
    assert count("conv_general_dilated", jbn.fuse(fn), X, kernel) == 0
    assert_same(fn, X, kernel)


def test_a_jitted_function_stays_compiled(caplog):
    fn = jbn.fuse(jax.jit(frozen))
    assert convolutions(fn, FIRST, X) == [INFERS]
    first = fn(FIRST, X)
    with jax.log_compiles():
        np.testing.assert_array_equal(fn(FIRST, X), first)
    assert "Compiling" not in caplog.text
    assert [e.primitive.name for e in jax.make_jaxpr(fn)(FIRST, X).eqns] == ["jit"]
