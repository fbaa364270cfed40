"""One program for each kind of kernel, on shapes whose tiles overhang.

As a script it runs each once, for `compute-sanitizer` to watch.
"""

import sys
from functools import partial

import jax
from support import fused_inputs, normal, train_inputs, with_statistics

import jbn


def with_gradient(fn, inputs):
    y, pull = jax.vjp(fn, inputs)
    return y, pull(y)


def norm(shape, axis, dtype="bfloat16", mask=None):
    def fn(inputs):
        options = {"axis": axis, "activation": "relu", "mask": mask, "implementation": "mosaic"}
        return jbn.batch_norm_train(**inputs, **options)[0]

    return partial(with_gradient, fn), train_inputs(shape, dtype, axis=axis, residual=True)


def conv(shape, kernel_shape, **options):
    def fn(inputs):
        return jbn.conv(**inputs, **options, activation="relu", implementation="mosaic")

    inputs = {"x": normal(shape, "bfloat16"), "kernel": normal(kernel_shape, seed=1, std=0.1)}
    return partial(with_gradient, fn), inputs | {"bias": normal(kernel_shape[-1])}


def chain(shape, kernel_shape, **options):
    """A 1x1 layer, deferred into one with this kernel."""

    def fn(inputs):
        layer = partial(jbn.conv_batch_norm_train, activation="relu", implementation="mosaic")
        return layer(layer(**inputs[0], defer=True)[0], **inputs[1], **options)[0]

    first = fused_inputs((*shape[:-1], 24), (1, 1, 24, shape[-1]), "bfloat16")
    second = fused_inputs((1,), kernel_shape, seed=10)
    del second["x"]
    return partial(with_gradient, fn), (first, second)


def shortcut(shape, out):
    def fn(inputs):
        layer = partial(jbn.conv_batch_norm_infer, **inputs, implementation="mosaic")
        return layer(residual=layer(defer=True), activation="relu")

    return fn, with_statistics(fused_inputs(shape, (1, 1, shape[-1], out), "bfloat16"))


# The kernel that each must launch, and how to make its function and input.
FAMILIES = {
    "one launch": ("reduce_finish_map", partial(norm, (41, 1030), -1)),
    "two launches": ("reduce", partial(norm, (24, 27, 29, 192), -1)),
    "three launches": ("reduce_finish", partial(norm, (32, 14, 15, 24), -1)),
    "planes": ("reduce", partial(norm, (13, 5, 45, 47), 1, mask=normal((13, 1, 45, 47)) < 1)),
    "stash": ("reduce_finish_map", partial(norm, (11, 400, 12, 14), 1)),
    "cluster": ("reduce_finish_map", partial(norm, (43, 100, 28, 30), 1)),
    "float64": ("reduce", partial(norm, (1031, 100), -1, "float64")),
    "dense": ("dense", partial(conv, (9, 27, 29, 72), (3, 3, 72, 136), stride=2)),
    "wide weights": ("dense_weights", partial(conv, (64, 7, 5, 72), (3, 3, 72, 128))),
    "groups": ("dense", partial(conv, (5, 19, 21, 96), (3, 3, 4, 96), groups=24)),
    "stem": ("dense", partial(conv, (5, 75, 69, 3), (7, 7, 3, 24), stride=2)),
    "depthwise": ("depthwise_correlate", partial(conv, (9, 23, 37, 72), (5, 5, 1, 72), groups=72)),
    "depthwise link": (
        "depthwise_pull_back",
        partial(chain, (9, 29, 31, 144), (3, 3, 1, 144), groups=144, stride=2),
    ),
    "pointwise link": ("persistent", partial(chain, (33, 37, 39, 72), (1, 1, 72, 200))),
    "halo link": ("persistent", partial(chain, (25, 40, 40, 64), (3, 3, 64, 56))),
    "streamed link": ("persistent", partial(chain, (31, 13, 15, 264), (3, 3, 264, 256))),
    "shortcut": ("persistent", partial(shortcut, (33, 37, 39, 72), 136)),
}


def compiled(name):
    """The family's program, as a function of nothing."""
    kernel, build = FAMILIES[name]
    fn, inputs = build()
    with jax.enable_x64(name == "float64"):
        inputs = jax.device_put(inputs)
        lowered = jax.jit(fn).lower(inputs)
    assert f"jbn_{kernel}_mosaic_gpu" in lowered.as_text(), f"{name} lacks jbn_{kernel}"
    return partial(lowered.compile(), inputs)


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        jax.block_until_ready(compiled(name)())
        print("ran", name)
