"""The suites. The parameters of a suite's function are its options on the command line."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jbn.bench.layers import width
from jbn.bench.layers.layer import Conv, Layer, Norm
from jbn.bench.layers.plain import ACTIVATIONS
from jbn.bench.networks.workload import Workload

CPU_BATCH_DIVISOR = 32

Sizes = tuple[int, ...]


def batch_norm(*shape: int, axis: int = -1, dtype: str = "bfloat16", res: bool = False) -> Layer:
    return Layer(shape, None, "training", (axis,), dtype, "relu", residual=res)


def square(side: int, channels: int, *sizes: Any) -> Layer:
    """A convolution with both gradients. `sizes` are `Conv`'s."""
    return Layer((128, side, side, channels), Conv(*sizes), gradients=("x", "kernel"))


def finished(layer: Layer) -> Layer:
    """A convolution with a bias, a residual and ReLU, forward only."""
    return replace(layer, gradients=(), residual=True, activation="relu")


BATCH_NORMS = (
    batch_norm(128, 112, 112, 64),
    batch_norm(128, 56, 56, 64),
    batch_norm(128, 56, 56, 256, res=True),
    batch_norm(128, 56, 56, 128),
    batch_norm(128, 28, 28, 128),
    batch_norm(128, 28, 28, 512, res=True),
    batch_norm(128, 28, 28, 256),
    batch_norm(128, 14, 14, 256),
    batch_norm(128, 14, 14, 1024, res=True),
    batch_norm(128, 14, 14, 512),
    batch_norm(128, 7, 7, 512),
    batch_norm(128, 7, 7, 2048, res=True),
    batch_norm(128, 256, 56, 56, axis=1),
    batch_norm(128, 256, 14, 14, axis=1),
    batch_norm(128, 64, 56, 56, axis=1, dtype="float32"),
    batch_norm(128, 56, 56, 64, dtype="float32"),
    batch_norm(128, 28, 28, 144),
    batch_norm(4096, 1024, dtype="float32"),
)
"""ResNet-50's twelve, then other layouts, types and widths."""

CONVOLUTIONS = (
    square(56, 64, 64, 3),
    square(56, 64, 256, 1),
    square(56, 256, 64, 1),
    square(28, 128, 128, 3),
    square(28, 128, 512, 1),
    square(14, 256, 256, 3),
    square(14, 256, 1024, 1),
    square(7, 512, 512, 3),
    square(224, 3, 64, 7, 2),
    replace(square(224, 3, 64, 7, 2), gradients=("kernel",)),  # Images need no gradient.
    square(56, 144, 144, 3, 1, 144),
    square(112, 96, 96, 3, 2, 96),
    square(14, 672, 672, 5, 1, 672),
    square(56, 96, 96, 7, 1, 96),
    square(56, 128, 128, 3, 1, 32),
    finished(square(56, 64, 256, 1)),
    finished(square(28, 128, 128, 3)),
)


def sized_for_device(cases: Iterable[Any]) -> list[Any]:
    divisor = CPU_BATCH_DIVISOR if jax.default_backend() == "cpu" else 1
    return [replace(it, shape=(it.shape[0] // divisor, *it.shape[1:])) for it in cases]


def batch_norms(
    norm: Norm, /, shape: Sizes = (), activation: str = "relu", residual: bool = False
) -> list[Layer]:
    layers = [Layer(shape)] if shape else sized_for_device(BATCH_NORMS)
    changed = partial(replace, norm=norm, activation=activation)
    return [changed(layer, residual=residual or layer.residual) for layer in layers]


def activations(shape: Sizes = ()) -> list[Layer]:
    (tensor,) = [Layer(shape)] if shape else sized_for_device([Layer((128, 56, 56, 64))])
    return [
        replace(tensor, activation=name, gradients=wanted, with_output=not wanted)
        for name in ACTIVATIONS
        for wanted in ((), ("x",))
    ]


def convolutions(shape: Sizes = (), filter: Sizes = ()) -> list[Layer]:
    if not (shape or filter):
        return sized_for_device(CONVOLUTIONS)
    if len(shape) != 4 or not 2 <= len(filter) <= 4 or min(*shape, *filter) < 1:
        raise ValueError("expected positive --shape N,H,W,C and --filter OUT,WINDOW[,...]")
    layer = replace(square(1, 1, *filter), shape=shape)
    if layer.conv and not layer.conv.divides(shape[-1]):
        raise ValueError(f"--filter's {filter[3]} groups must divide {shape[-1]} and {filter[0]}")
    return [layer]


def resnet50_convolutions() -> Iterator[Layer]:
    """The layers of each stage's first block, and the two that differ in its later blocks."""
    side, channels = 56, 64
    for inner in (64, 128, 256, 512):
        stride = 1 if inner == 64 else 2
        yield square(side, channels, inner, 1)
        yield square(side, inner, inner, 3, stride)
        yield square(side, channels, 4 * inner, 1, stride)
        side, channels = side // stride, 4 * inner
        yield square(side, inner, channels, 1)
        yield square(side, channels, inner, 1)
        yield square(side, inner, inner, 3)


def resnet_layers() -> list[Layer]:
    return [
        replace(layer, gradients=wanted, with_output=not wanted)
        for wanted in ((), ("x",), ("kernel",))
        for layer in sized_for_device(resnet50_convolutions())
    ]


def networks(shape: Sizes = ()) -> list[Workload]:
    if shape and (len(shape) != 4 or shape[-1] != 3 or min(shape) < 1):
        raise ValueError(f"--shape is {shape}; expected positive sizes N,H,W,3")
    workloads = [Workload(n, mode) for n in ("ResNet-50", "MobileNetV2") for mode in (True, False)]
    return [replace(w, shape=shape) for w in workloads] if shape else sized_for_device(workloads)


class Suite(NamedTuple):
    title: str
    cases: Callable[..., Sequence[Any]]
    """Builds layers or workloads from the suite's options; raises `ValueError` for bad ones."""
    peers: tuple[str, ...]
    """They run beside "jbn" by default, where installed. Ratios are to the first."""
    others: tuple[str, ...] = ("jbn-xla", "jbn-mosaic")
    """The contenders that run on request."""


SUITES = {
    "training": Suite(
        "Batch norm and activation in training, forward and backward",
        partial(batch_norms, "training"),
        ("flax", "torch", "torch-compile"),
        ("jbn-xla", "jbn-mosaic", "flax-stable"),
    ),
    "inference": Suite("Batch norm in inference", partial(batch_norms, "inference"), ("jax",)),
    "activations": Suite("Activations on their own", activations, ("jax",), ()),
    "convolution": Suite("Convolutions, with their gradients", convolutions, ("lax", "torch")),
    "resnet-layers": Suite("ResNet-50's convolutions, by direction", resnet_layers, ("lax",)),
    "width": Suite("Layers drawn at random", width.cases, ("plain",), ("plain-stable",)),
    "networks": Suite(
        "Whole networks: a training step (forward, backward and plain SGD), and inference",
        networks,
        ("flax", "torch-compile"),
        ("jbn-fuse", "jbn-import", "jbn-layers"),
    ),
}
