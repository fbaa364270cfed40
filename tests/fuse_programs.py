"""Seeded random programs, most of whose parts only look like a batch norm.

Every axis has the same size, so a vector or a reduction along the wrong one still fits.
"""

import functools
import random

import jax
import jax.numpy as jnp
from fuse_support import along, conv, with_gradients
from jax import lax
from support import normal

SIZE, COUNT = 4, 6


@jax.custom_jvp
def relu(x):
    """Has the name and the values of JAX's, and a straight-through derivative."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), tangents[0]))

ACTIVATIONS = [
    *[jax.nn.relu] * 4,
    jax.nn.relu6,
    jax.nn.silu,
    jax.nn.gelu,
    jax.nn.elu,
    jax.nn.hard_swish,
    jnp.tanh,
    relu,
    functools.partial(jax.nn.leaky_relu, negative_slope=-0.3),
    lambda x: jnp.maximum(0, x),
    lambda x: jnp.maximum(x, 0.5),
    lambda x: jnp.where(x >= 0.5, x, 0.2 * x),
    lambda x: x * jax.nn.sigmoid(1.7 * x),
    lambda x: x * jax.nn.sigmoid(lax.stop_gradient(x)),
]


def arguments(seed, dtype="float32"):
    x = normal((SIZE,) * 4, dtype, seed=seed, mean=0.3)
    kernels = normal((COUNT, 3, 3, SIZE, SIZE), seed=seed + 1, std=0.25)
    return x, list(kernels), list(normal((COUNT, SIZE), seed=seed + 2, mean=0.5))


class _Program:
    def __init__(self, seed, x, kernels, vectors):
        self.random, self.dtype = random.Random(seed), x.dtype
        self.pick, self.kernels, self.vectors = self.random.choice, kernels, vectors
        self.tensors, self.results, self.channel = [x], [], self.pick([3, 3, 1])

    def rarely(self, chance=0.12):
        return self.random.random() < chance

    def axis(self):
        return self.random.randrange(4) if self.rarely(0.08) else self.channel

    def earlier(self):
        return self.pick(self.tensors[-6:]).astype(self.dtype)

    def keep(self, x):
        """Lets later parts, or the caller, read an intermediate value too."""
        if self.rarely(0.08):
            (self.tensors if x.shape == (SIZE,) * 4 and self.rarely(0.7) else self.results).append(
                x
            )
        return x

    def vector(self):
        vector = self.pick(self.vectors)
        if self.rarely():  # One that has to wait for an earlier layer.
            vector = vector + jnp.tanh(self.earlier().astype("float32").mean((0, 1, 2)))
        return vector

    def convolve(self, x):
        kernel = self.pick(self.kernels)
        if self.rarely():
            kernel = kernel * jnp.cos(self.vector())
        if self.rarely():
            kernel = 0.2 * (kernel - kernel.mean((0, 1, 2))) / kernel.std((0, 1, 2))
        kernel, groups = self.pick([(kernel, 1), (kernel[:1, :1] * 2, 1), (kernel[:, :, :1], SIZE)])
        y = self.keep(conv(x, kernel, axis=self.axis(), feature_group_count=groups))
        return self.affine(y) if self.rarely(0.3) else y

    def affine(self, x):
        vector = along(self.vector(), self.axis()).astype(x.dtype)
        options = [lambda: x + vector, lambda: vector + x, lambda: x - vector, lambda: vector - x]
        options += [lambda: x * vector, lambda: x / (1 + vector**2), lambda: 0.7 * x, lambda: x + 1]
        return self.keep(self.pick(options)())

    def mean(self, x, axis):
        axes = [i for i in range(4) if i != axis]
        options = [
            lambda: x.mean(axes, keepdims=True),
            lambda: along(x.mean(axes), axis),
            lambda: x.mean(axes[0], keepdims=True).mean(axes[1:], keepdims=True),
            lambda: along(x.sum(axes) * SIZE**-3, axis),
            lambda: along(jnp.stack([x.sum(axes), x.mean(axes)])[1], axis),
        ]
        if self.rarely(0.08):
            options = [
                lambda: x.mean(axes[1:], keepdims=True),
                lambda: along(x.mean(axes), self.random.randrange(4)),
                lambda: along(x.sum(axes) / (SIZE**3 + 3), axis),
                lambda: along(x.mean(axes[1:]).T.mean(self.pick([0, 1])), axis),
                lambda: lax.stop_gradient(x.mean(axes, keepdims=True)),
                lambda: along(x.mean(axes)[::-1], axis),
            ]
        return self.keep(self.pick(options)())

    def normalize(self, x):
        axis, wide = self.axis(), self.keep(x.astype("float32"))
        source = self.earlier().astype("float32") if self.rarely(0.06) else wide
        mean = self.mean(source, axis)
        options = [
            lambda: self.mean(source * source, axis) - mean**2,
            lambda: self.mean(jnp.square(source), axis) - jnp.square(mean),
            lambda: self.mean((source - mean) * (source - mean), axis),
            lambda: source.var([i for i in range(4) if i != axis], ddof=1, keepdims=True),
            lambda: self.mean(source**2, axis),
            lambda: self.mean((source - mean) * (source + 0.1), axis),
        ]
        var = self.keep(jnp.abs(self.pick(options)()) + 0.1)
        if self.rarely(0.2):  # As in inference.
            mean, var = along(self.vector(), axis), along(self.vector() ** 2 + 0.5, axis)
        scale, bias = (along(self.vector(), self.axis()) for _ in range(2))
        options = [
            lambda: self.keep(self.keep(wide - mean) * (lax.rsqrt(var + 1e-3) * scale)) + bias,
            lambda: self.keep((wide - mean) / jnp.sqrt(var)) * scale + bias,
            lambda: wide * (gain := scale * var**-0.5) + (bias - mean * gain),
            lambda: ((wide - mean) * lax.rsqrt(var) + bias) * scale,
        ]
        return self.keep(self.pick(options)().astype(x.dtype))

    def rearrange(self, x):
        axis = self.axis()
        first, second = jnp.split(x, 2, axis)
        window = [1 if i in (0, axis) else 2 for i in range(4)]
        options = [
            lambda: jnp.concatenate([second, jnp.split(self.earlier(), 2, axis)[0]], axis),
            lambda: jnp.concatenate([second, first], axis),
            lambda: x.swapaxes(1, 3),
            lambda: x.reshape(2, 8, 4, 4).reshape(x.shape),
            lambda: x.astype("float16").astype(x.dtype),
            lambda: x * self.earlier(),
            *[lambda: lax.reduce_window(x, -jnp.inf, lax.max, window, (1,) * 4, "SAME")] * 2,
        ]
        return self.pick(options)()

    def add(self, x):
        other = self.earlier()
        other = self.normalize(self.convolve(other)) if self.rarely(0.3) else other
        return self.keep(self.pick([lambda: x + other, lambda: other + x, lambda: x - other])())

    def activate(self, x):
        return self.pick(ACTIVATIONS)(x)

    def run(self):
        parts = [
            self.convolve,
            self.normalize,
            self.add,
            self.activate,
            self.affine,
            self.rearrange,
        ]
        for _ in range(self.random.randint(2, 4)):
            x = self.earlier() if self.rarely(0.2) else self.tensors[-1].astype(self.dtype)
            for part, chance in zip(parts, (0.85, 0.85, 0.4, 0.8, 0.1, 0.3), strict=True):
                x = part(x) if self.rarely(chance) else x
            self.tensors.append(x)
        return [self.tensors[-1], *self.results]


def program(seed):
    """A function of `arguments(seed)`."""
    return lambda *args: _Program(seed, *args).run()


def convolution_with_gradients(seed):
    """A function that holds all three directions of a convolution, and its arguments."""
    pick = random.Random(seed).choice
    layouts = pick([("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("NCHW", "HWIO", "NCHW")])
    groups, window = pick([1, 2, 6]), {"H": pick([1, 2, 3]), "W": pick([2, 3])}
    x_sizes = {"N": 2, "H": pick([7, 8]), "W": 9, "C": 6}
    kernel_sizes = window | {"I": 6 // groups, "O": 12}
    fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=(pick([1, 2, 3]), 2),
        padding=pick(["SAME", "VALID", [(0, 0), (1, 0)]]),
        rhs_dilation=(pick([1, 2]), 1),
        dimension_numbers=layouts,
        feature_group_count=groups,
        precision="highest",
    )
    x = normal([x_sizes[axis] for axis in layouts[0]])
    return with_gradients(fn), x, normal([kernel_sizes[axis] for axis in layouts[1]], seed=1)
