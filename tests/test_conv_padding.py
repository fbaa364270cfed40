"""Any padding and any size, exact on integers: XLA's own convolution fails on some."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import small_integers

import jbn
from jbn._src.steps import products
from jbn._src.steps.geometry import Geometry

slow = partial(pytest.param, marks=pytest.mark.slow)


def selections(size, window, stride, pads, lhs_dilation, dilation):
    """Ones at each (output, tap, input) that meet, along one dimension."""
    padded = (size - 1) * lhs_dilation + 1 + sum(pads)
    outputs = (padded - (window - 1) * dilation - 1) // stride + 1
    y, tap, x = np.ogrid[: max(outputs, 0), :window, :size]
    return np.float32(y * stride + tap * dilation - pads[0] == x * lhs_dilation)


def by_matrices(x, kernel, stride, padding, lhs_dilation, dilation, groups):
    """The channels-last convolution, with no convolution, padding or slice."""
    sizes = zip(x.shape[1:-1], kernel.shape, stride, padding, lhs_dilation, dilation, strict=False)
    each = [selections(*dimension) for dimension in sizes]
    meets = reduce(np.kron, each)
    seen = jnp.einsum(
        "ytx,nxc->nytc", meets, x.reshape(len(x), -1, x.shape[-1]), precision="highest"
    )
    seen = seen.reshape(*seen.shape[:-1], groups, -1)
    kernel = kernel.reshape(meets.shape[1], kernel.shape[-2], groups, -1)
    y = jnp.einsum("nytgi,tigo->nygo", seen, kernel, precision="highest")
    return y.reshape(len(x), *map(len, each), -1)


def drawn(seed, general):
    """`x`, the kernel, and the other arguments of `by_matrices`."""
    rng = np.random.default_rng(seed)
    count, groups = int(rng.choice([1, 2, 2, 2, 3])), int(rng.choice([1, 1, 2, 8]))

    def draw(*values):
        return tuple(rng.choice(values, count).tolist())

    while True:
        space, window, stride, dilation = (
            draw(1, 2, 5, 6),
            draw(1, 2, 3),
            draw(1, 1, 2, 3),
            draw(1, 1, 1, 2),
        )
        pads = range(-2 if general else 0, 5)
        padding = tuple(zip(draw(*pads), draw(*pads), strict=True))
        lhs_dilation = draw(1, 1, 2) if general else (1,) * count
        sizes = zip(space, window, stride, padding, lhs_dilation, dilation, strict=True)
        if all(len(selections(*dimension)) for dimension in sizes):
            x, kernel = (
                small_integers((2, *space, 8)),
                small_integers((*window, 8 // groups, 8), seed=1),
            )
            return x, kernel, (stride, padding, lhs_dilation, dilation, groups)


def through_conv(x, kernel, stride, padding, _, dilation, groups, **options):
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return jbn.conv(x, kernel, precision="highest", **geometry, **options)


def through_general(x, kernel, stride, padding, lhs_dilation, dilation, groups, **options):
    space = "DHW"[-len(stride) :]
    numbers = (f"N{space}C", f"{space}IO", f"N{space}C")
    arguments = (stride, padding, lhs_dilation, dilation, numbers, groups)
    return jbn.conv_general_dilated(x, kernel, *arguments, precision="highest", **options)


def with_gradients(fn):
    def both(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(jax.tree.map(lambda y: np.sign(small_integers(y.shape, seed=2)), y))

    return both


def forward_mode(fn):
    return lambda x, kernel: jax.jvp(fn, (x, kernel), (x[::-1], kernel[::-1]))


def mapped(fn):
    return with_gradients(lambda x, k: jax.vmap(fn)(jnp.stack([x, -x]), jnp.stack([k, k[::-1]])))


def second_order(fn):
    return with_gradients(with_gradients(fn))


def assert_exact(transform, convolve, x, kernel, geometry, **options):
    actual = jax.jit(transform(lambda x, k: convolve(x, k, *geometry, **options)))(x, kernel)
    expected = jax.jit(transform(lambda x, k: by_matrices(x, k, *geometry)))(x, kernel)
    jax.tree.map(partial(np.testing.assert_array_equal, err_msg=str(geometry)), actual, expected)


@pytest.mark.parametrize(
    ("convolve", "size", "window", "pads"),
    [
        (through_conv, 6, 3, (3, 1)),
        (through_general, 6, 3, (-1, 1)),
        slow(through_conv, 1, 3, (1, 1)),  # Only second derivatives have negative padding.
    ],
)
def test_padding_outside_the_window(convolve, size, window, pads):
    x, kernel = small_integers((2, size, size, 8)), small_integers((window, window, 8, 8), seed=1)
    geometry = ((1, 1), (pads, pads), (1, 1), (1, 1), 1)
    assert_exact(second_order if size == 1 else with_gradients, convolve, x, kernel, geometry)


def test_transpose_with_padding_as_large_as_the_window():
    dy, kernel = small_integers((2, 8, 8, 8)), small_integers((3, 3, 8, 8), seed=1)
    flipped = np.flip(kernel, (0, 1)).swapaxes(2, 3)
    geometry = ((1, 1), ((-1, 1),) * 2, (1, 1), (1, 1), 1)
    expected = jax.jit(lambda: by_matrices(dy, flipped, *geometry))()
    options = {"padding": [(3, 1)] * 2, "precision": "highest"}
    np.testing.assert_array_equal(jbn.conv_transpose(dy, kernel, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_drawn_geometries(seed):
    general = seed % 3 > 0
    transform = [with_gradients, second_order, forward_mode, mapped][seed % 4]
    convolve = through_general if general else through_conv
    implementation = "xla" if seed % 5 < 2 else None
    assert_exact(transform, convolve, *drawn(seed, general), implementation=implementation)


def each_function(x, kernel, **options):
    y = jbn.conv(x, kernel, **options)
    groups, stride = options["groups"], (options["stride"],) * 2
    arguments = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}
    return (
        y,
        jbn.conv_backward_data(y, kernel, x.shape, **options),
        jbn.conv_backward_weights(y, x, kernel.shape, **options),
        jbn.conv_transpose(y, kernel, **options),
        jbn.conv_general_dilated(x, kernel, stride, options["padding"], **arguments),
        jbn.conv_general_dilated(x, kernel, stride, [(2, 1)] * 2, (2, 2), **arguments),
        jax.grad(lambda *args: jbn.conv(*args, **options).sum(), (0, 1))(x, kernel),
    )


@pytest.mark.parametrize(
    ("sizes", "stride", "padding", "groups"),
    [
        ("b, h, w, 4", 2, "SAME", 1),
        slow("b, h, w, 4", 3, "SAME_LOWER", 4),
        slow("b, h + 2, w + 2, 4", 2, "VALID", 2),
    ],
)
def test_symbolic_sizes(sizes, stride, padding, groups):
    fn = jax.jit(partial(each_function, stride=stride, padding=padding, groups=groups))
    x, kernel = np.sign(small_integers((2, 7, 6, 4))), small_integers((3, 3, 4 // groups, 4))
    specs = jax.export.symbolic_args_specs((x, kernel), (sizes, "..."))
    actual = jax.export.export(fn)(*specs).call(x, kernel)
    jax.tree.map(np.testing.assert_array_equal, actual, fn(x, kernel))


@pytest.mark.parametrize("channels_last", [True, slow(False)])
@pytest.mark.parametrize(("window", "groups"), [(1, 1), (3, 1), slow(1, 2)])
def test_float16_products_reach_float32_without_overflow(window, groups, channels_last):
    order = (0, 1, 2, 3) if channels_last else (0, 3, 1, 2)
    x, dy = (256 * small_integers((2, 5, 4, n), seed=n).transpose(order) for n in (4, 6))
    kernel = 256 * small_integers((window, window, 4 // groups, 6))
    kernel = kernel if channels_last else kernel.transpose(3, 2, 0, 1)
    padding = ((window // 2,) * 2,) * 2
    sizes = (x.shape, kernel.shape, channels_last, (1, 1), padding, (1, 1), groups, "highest")

    @partial(jax.jit, static_argnums=0)
    def results(dtype):
        pairs = {"forward": (x, kernel), "data": (dy, kernel), "weights": (x, dy)}
        return [
            products.by_lax(way, Geometry(*sizes), a.astype(dtype), b.astype(dtype), jnp.float32)
            for way, (a, b) in pairs.items()
        ]

    for actual, expected in zip(results("float16"), results("float32"), strict=True):
        assert np.abs(expected).max() > 65504
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_what_goes_to_lax_has_the_checkpoint_name(implementation):
    arguments = {"window_strides": (1,), "padding": [(1, 1)], "lhs_dilation": (2,)}
    fn = partial(jbn.conv_general_dilated, **arguments, implementation=implementation)
    x, kernel = small_integers((2, 4, 5)), small_integers((6, 4, 2))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("device",))):
        traced = jax.make_jaxpr(fn)(x, kernel)
    assert traced.eqns[-1].params == {"name": "conv"}
    assert implementation is None or "jbn" not in str(traced)
    np.testing.assert_array_equal(fn(x, kernel), lax.conv_general_dilated(x, kernel, **arguments))
