"""One program for each kind of kernel, on shapes whose tiles overhang.

As a script it runs each once, for `compute-sanitizer` to watch.
"""

import contextlib
import sys
from functools import partial

import jax
from support import fused_inputs, normal, train_inputs, with_gradient, with_statistics

import jbn
from jbn._src.dispatch import assuming
from jbn._src.mosaic.target import Target


def norm(shape, axis=-1, dtype="bfloat16", mask=None):
    def fn(inputs):
        options = {"axis": axis, "activation": "relu", "mask": mask, "implementation": "mosaic"}
        return jbn.batch_norm_train(**inputs, **options)[0]

    return with_gradient(fn), train_inputs(shape, dtype, axis=axis, residual=True)


def kernel_shape_of(shape, window, out, options):
    return (*[window] * (len(shape) - 2), shape[-1] // options.get("groups", 1), out or shape[-1])


def conv(shape, window, out=None, **options):
    kernel_shape = kernel_shape_of(shape, window, out, options)

    def fn(inputs):
        return jbn.conv(**inputs, **options, activation="relu", implementation="mosaic")

    inputs = {"x": normal(shape, "bfloat16"), "kernel": normal(kernel_shape, seed=1, std=0.1)}
    return with_gradient(fn), inputs | {"bias": normal(kernel_shape[-1])}


def poisoned(shape, window, **options):
    """A NaN in one pixel makes the kernel compute its tiles again. It comes back as zeros."""
    fn, inputs = conv(shape, window, **options)
    inputs["x"][0, 2, 3, 0] = float("nan")
    return lambda inputs: jax.tree.map(jax.numpy.nan_to_num, fn(inputs)), inputs


def chain(shape, window, out=None, **options):
    """A 1x1 layer, deferred into one with this kernel."""

    def fn(inputs):
        layer = partial(jbn.conv_batch_norm_train, activation="relu", implementation="mosaic")
        return layer(layer(**inputs[0], defer=True)[0], **inputs[1], **options)[0]

    first = fused_inputs((*shape[:-1], 24), (1, 1, 24, shape[-1]), "bfloat16")
    second = fused_inputs((1,), kernel_shape_of(shape, window, out, options), seed=10)
    del second["x"]
    return with_gradient(fn), (first, second)


def shortcut(shape, out):
    def fn(inputs):
        layer = partial(jbn.conv_batch_norm_infer, **inputs, implementation="mosaic")
        return layer(residual=layer(defer=True), activation="relu")

    return fn, with_statistics(fused_inputs(shape, (1, 1, shape[-1], out), "bfloat16"))


# The kernel that each must launch, and how to make its function and input.
NORMS = {
    "one launch": ("reduce_finish_map", norm, (41, 1030), {}),
    "narrow strips": ("reduce", norm, (9, 19, 21, 17), {}),
    "two launches": ("reduce", norm, (8, 27, 29, 1100), {}),
    "three launches": ("reduce_finish", norm, (32, 27, 29, 24), {}),
    "planes": ("reduce", norm, (13, 5, 45, 47), {"axis": 1, "mask": normal((13, 1, 45, 47)) < 1}),
    "bundles": ("reduce_finish_map", norm, (3, 1000, 7, 14), {"axis": 1}),
    "stash": ("reduce_finish_map", norm, (11, 400, 12, 14), {"axis": 1}),
    "cluster": ("reduce_finish_map", norm, (43, 100, 28, 30), {"axis": 1}),
    "float64": ("reduce", norm, (1031, 100), {"dtype": "float64"}),
}
CONVOLUTIONS = {
    "dense": ("gemm", conv, (1, 9, 11, 72), {"window": 3, "out": 136, "stride": 2}),
    "wide weights": ("weight_gradient", conv, (64, 2, 3, 8), {"window": 2, "out": 128}),
    "groups": ("gemm", conv, (1, 9, 11, 96), {"window": 3, "out": 96, "groups": 24}),
    "stem": ("gemm", conv, (1, 21, 19, 3), {"window": 7, "out": 24, "stride": 2}),
    "folded": ("gemm", conv, (3, 10, 14, 16), {"window": 1, "out": 24}),
    "repair": ("gemm", poisoned, (1, 9, 11, 96), {"window": 3, "groups": 12, "stride": 2}),
    "three dimensions": ("gemm", conv, (2, 5, 6, 7, 24), {"window": 3, "out": 40}),
    "depthwise": ("depthwise_correlate", conv, (3, 9, 11, 40), {"window": 5, "groups": 40}),
    "depthwise layer": (
        "depthwise_pull_back",
        chain,
        (3, 11, 13, 72),
        {"window": 3, "groups": 72, "stride": 2},
    ),
    "pointwise layer": ("gemm", chain, (3, 13, 15, 72), {"window": 1, "out": 200}),
    "halo layer": ("gemm", chain, (3, 16, 16, 64), {"window": 3, "out": 56}),
    "streamed layer": ("gemm", chain, (1, 9, 11, 200), {"window": 3, "out": 64}),
    "shortcut": ("gemm", shortcut, (3, 13, 15, 72), {"out": 136}),
}
FAMILIES = NORMS | CONVOLUTIONS


def lowered(name, times=1, place=jax.device_put):
    """The family's program for a GPU and its input, with `times` the batch."""
    kernel, build, shape, options = FAMILIES[name]
    fn, inputs = build((times * shape[0], *shape[1:]), **options)
    with jax.enable_x64(name == "float64"):
        inputs = place(inputs)
        program = jax.jit(fn).trace(inputs).lower(lowering_platforms=("cuda",))
    assert f"jbn_{kernel}_mosaic_gpu" in program.as_text(), f"{name} lacks jbn_{kernel}"
    return program, inputs


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        # racecheck needs small convolutions, which fill their rings only on a small GPU.
        with assuming(Target(sms=2)) if name in CONVOLUTIONS else contextlib.nullcontext():
            program, inputs = lowered(name)
        jax.block_until_ready(program.compile()(inputs))
        print("ran", name)
