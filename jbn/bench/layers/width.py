"""Layers that nobody tuned for, drawn from a seed, through the functions, vmap, linen and NNX."""

import importlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import jax

from jbn.bench.layers.layer import Conv, Layer

COUNTS = {
    "norm training": 24,
    "norm inference": 6,
    "conv": 18,
    "conv transpose": 6,
    "fused training": 12,
    "fused inference": 6,
}
"""Multiples of the six `ROUTES`, so that every seed has as many cases on each."""
ROUTES = ("function", "function", "vmap", "linen", "linen", "nnx")
DTYPES = ("bfloat16", "bfloat16", "bfloat16", "float16", "float32", "float32", "float64")
ACTIVATIONS = ("relu",) * 3 + (
    "relu6",
    "leaky_relu",
    "silu",
    "gelu",
    "hard_swish",
    "tanh",
    "identity",
)
FILTERS = ("dense", "dense", "pointwise", "dilated", "grouped", "depthwise")

BATCHES = (1, 2, 3, 8, 16, 24, 32, 50, 64, 128, 256, 512)
CHANNELS = (3, 8, 17, 24, 32, 48, 64, 80, 96, 128, 200, 256, 384, 512, 1000, 1024, 2048, 4096)
SIDES = {
    1: (49, 100, 251, 1000, 3001, 16000),
    2: (7, 13, 14, 19, 28, 37, 56, 75, 112, 149, 224, 299),
    3: (5, 8, 15, 16, 27, 32, 64),
}
FEWEST_VALUES = 16
"""In a channel's statistics. With fewer the gradient cancels, and its check is weaker."""


class Limits(NamedTuple):
    elements: int
    """In any one array."""
    products: int
    """Multiplications in a convolution's forward pass."""


GPU_LIMITS = Limits(2**26, 2**34)
CPU_LIMITS = Limits(2**19, 2**25)


def cases(seed: int = 0) -> list[Layer]:
    layers = list(sample(seed, CPU_LIMITS if jax.default_backend() == "cpu" else GPU_LIMITS))
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        print(f"The NNX cases are left out, since flax.nnx does not load: {error}", file=sys.stderr)
        return [layer for layer in layers if layer.route != "nnx"]
    return layers


def sample(seed: int, limits: Limits) -> Iterator[Layer]:
    for index, (kind, style, template) in enumerate(draw_templates(Random(seed))):
        # A stream for each case, so that one's rejected sizes do not change the next.
        random = Random(f"{seed} {index}")
        while not fits(layer := draw_sizes(template, style, random), limits):
            continue
        yield replace(layer, prefix=f"{index + 1:02}: {kind}, {layer.route}, ")


def draw_templates(random: Random) -> Iterator[tuple[str, str | None, Layer]]:
    """Each case's kind, its style of filter, and all but its sizes: the same on every device."""

    def deck(cards: Sequence[Any]) -> Iterator[Any]:
        """Deals every card before any comes again, so that no seed misses one."""
        return itertools.chain.from_iterable(
            random.sample(cards, len(cards)) for _ in itertools.count()
        )

    sharing = itertools.cycle((False, True))
    for kind, count in COUNTS.items():
        is_norm, transposed = kind.startswith("norm"), kind == "conv transpose"
        norm: Any = None if kind.startswith("conv") else kind.split()[1]
        # jbn has no transposed layer.
        routes = deck(("function", "function", "vmap") if transposed else ROUTES)
        dtypes, activations, filters = deck(DTYPES), deck(ACTIVATIONS), deck(FILTERS)
        ranks = deck((0, 1, 2, 2, 2, 3) if is_norm else (1, 2, 2, 2, 3, 3))
        layouts, per_activation = deck((True, False)), deck((True, False, False, False, False))
        residuals, masks = deck((True, False, False)), deck((True, False, False, False))
        for route in itertools.islice(routes, count):
            rank = next(ranks)
            # NNX's BatchNorm has one feature axis, and Flax's Conv is channels-last.
            spread = is_norm and rank > 0 and route != "nnx" and next(per_activation)
            style = None if is_norm else "transposed" if transposed else next(filters)
            copies = random.choice((2, 4, 5)) if route == "vmap" else 1
            dtype, activation = next(dtypes), next(activations)
            first = (is_norm or route in ("function", "vmap")) and next(layouts)
            residual = next(residuals) and not transposed
            template = Layer(
                (1,) * (rank + 2),
                norm=norm,
                axis=(1,) if first else (-1,),
                dtype=dtype,
                activation=activation if norm or residual else None,
                residual=residual,
                masked=norm == "training" and next(masks),
                # As in the convolution suite, one with a residual runs forward only.
                gradients=() if norm or residual else ("x", "kernel"),
                route=route,
                copies=copies,
                shares_parameters=route == "vmap" and next(sharing),
            )
            yield kind, "per-activation" if spread else style, template


def draw_sizes(template: Layer, style: str | None, random: Random) -> Layer:
    rank, batch, channels = template.rank, random.choice(BATCHES), random.choice(CHANNELS)
    space = [random.choice(SIDES[rank])] * rank if rank else []
    if rank > 1 and random.random() < 1 / 3:
        space[0] = random.choice(SIDES[rank])
    shape = (batch, channels, *space) if template.channels_first else (batch, *space, channels)
    if style == "per-activation":
        return replace(template, shape=shape, axis=tuple(range(1, len(shape))))
    conv = draw_conv(style, rank, channels, random) if style else None
    return replace(template, shape=shape, conv=conv)


def draw_conv(style: str, rank: int, channels: int, random: Random) -> Conv:
    out, stride = random.choice(CHANNELS), random.choice((1, 1, 2))
    window = random.choice({1: (3, 5, 9, 15), 2: (3, 3, 3, 5, 7), 3: (3,)}[rank])
    match style:
        case "transposed":
            return Conv(out, random.choice((2, 3, 4)), 2, transposed=True)
        case "pointwise":
            return Conv(out, 1, stride)
        case "dilated":
            return Conv(out, window, dilation=random.choice((2, 3, 4)))
        case "grouped":
            return Conv(out, window, stride, groups=random.choice((2, 4, 8, 32)))
        case "depthwise":
            return Conv(channels, window, stride, groups=channels)
    return Conv(out, window, stride)


def fits(layer: Layer, limits: Limits) -> bool:
    """Whether `layer` is valid, and within `limits`."""
    x, kernel, y = map(math.prod, (layer.shape, layer.kernel_shape, layer.output_shape))
    if layer.norm and y < FEWEST_VALUES * math.prod(layer.feature_shape):
        return False
    if layer.conv and not layer.conv.divides(layer.in_channels):
        return False
    if layer.copies * y * layer.fan_in > limits.products:
        return False
    return layer.copies * max(x, kernel, y) <= limits.elements
