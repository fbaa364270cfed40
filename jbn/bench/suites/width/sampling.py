"""Draws the sweep's layers from a seed, within limits on their size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from jbn.bench.conv_layers import ConvLayer
from jbn.bench.layers import Layer
from jbn.bench.suites.width.fused import FusedLayer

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
ACTIVATIONS = (
    "relu",
    "relu",
    "relu",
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
"""In a channel's statistics. With fewer the gradient cancels, and cannot be checked."""


class Limits(NamedTuple):
    elements: int
    """In any one array."""
    products: int
    """Multiplications in a convolution's forward pass."""


GPU_LIMITS = Limits(2**26, 2**34)
CPU_LIMITS = Limits(2**19, 2**25)


class Traits(NamedTuple):
    """What a case is, apart from its sizes. These are the same on every device."""

    kind: str
    route: str
    copies: int
    """How many layers `vmap` maps over; otherwise 1."""
    shares_parameters: bool
    """Whether `vmap` maps over the data alone."""
    dtype: str
    activation: str
    rank: int
    """The number of spatial axes."""
    style: str
    """One of `FILTERS`, or for a norm "per-activation" or "per-channel"."""
    channels_first: bool
    residual: bool
    masked: bool


AnyLayer = Layer | ConvLayer | FusedLayer


def sample(seed: int, limits: Limits) -> Iterator[tuple[Traits, AnyLayer]]:
    for index, traits in enumerate(draw_traits(Random(seed))):
        # A stream for each case, so that one's rejected sizes do not change the next.
        random = Random(f"{seed} {index}")
        while not fits(layer := draw_layer(traits, random), traits.copies, limits):
            continue
        yield traits, layer


def draw_traits(random: Random) -> Iterator[Traits]:
    def deck(cards: Sequence[Any]) -> Iterator[Any]:
        """Deals every card before any comes again, so that no seed misses one."""
        return itertools.chain.from_iterable(
            random.sample(cards, len(cards)) for _ in itertools.count()
        )

    sharing = itertools.cycle((False, True))
    for kind, count in COUNTS.items():
        is_norm = kind.startswith("norm")
        # jbn has no transposed layer.
        routes = deck(("function", "function", "vmap") if kind == "conv transpose" else ROUTES)
        dtypes, activations, filters = deck(DTYPES), deck(ACTIVATIONS), deck(FILTERS)
        ranks = deck((0, 1, 2, 2, 2, 3) if is_norm else (1, 2, 2, 2, 3, 3))
        layouts, per_activation = deck((True, False)), deck((True, False, False, False, False))
        residuals, masks = deck((True, False, False)), deck((True, False, False, False))
        for route in itertools.islice(routes, count):
            rank = next(ranks)
            if is_norm:  # NNX's BatchNorm has one feature axis.
                spread = rank > 0 and route != "nnx" and next(per_activation)
                style = "per-activation" if spread else "per-channel"
            else:
                style = "dense" if kind == "conv transpose" else next(filters)
            yield Traits(
                kind,
                route,
                copies=random.choice((2, 4, 5)) if route == "vmap" else 1,
                shares_parameters=route == "vmap" and next(sharing),
                dtype=next(dtypes),
                activation=next(activations),
                rank=rank,
                style=style,
                # Flax's Conv is channels-last.
                channels_first=(is_norm or route in ("function", "vmap")) and next(layouts),
                residual=next(residuals),
                masked=kind.endswith("training") and next(masks),
            )


def draw_layer(traits: Traits, random: Random) -> AnyLayer:
    batch, channels = random.choice(BATCHES), random.choice(CHANNELS)
    space = [random.choice(SIDES[traits.rank])] * traits.rank if traits.rank else []
    if traits.rank > 1 and random.random() < 1 / 3:
        space[0] = random.choice(SIDES[traits.rank])
    shape = (batch, channels, *space) if traits.channels_first else (batch, *space, channels)
    if traits.kind.startswith("norm"):
        return norm_of(traits, shape)
    conv = draw_conv(traits, shape, channels, random)
    if traits.kind.startswith("conv"):
        return conv
    return FusedLayer(conv, norm_of(traits, conv.output_shape), traits.kind.endswith("training"))


def norm_of(traits: Traits, shape: tuple[int, ...]) -> Layer:
    axis: tuple[int, ...] = (1,) if traits.channels_first else (-1,)
    if traits.style == "per-activation":
        axis = tuple(range(1, len(shape)))
    return Layer(shape, axis, traits.dtype, traits.activation, traits.residual, traits.masked)


def draw_conv(traits: Traits, shape: tuple[int, ...], channels: int, random: Random) -> ConvLayer:
    out, stride = random.choice(CHANNELS), random.choice((1, 1, 2))
    window = random.choice({1: (3, 5, 9, 15), 2: (3, 3, 3, 5, 7), 3: (3,)}[traits.rank])
    groups = dilation = 1
    if transposed := traits.kind == "conv transpose":
        window, stride = random.choice((2, 3, 4)), 2
    elif traits.style == "pointwise":
        window = 1
    elif traits.style == "dilated":
        dilation, stride = random.choice((2, 3, 4)), 1
    elif traits.style == "grouped":
        groups = random.choice((2, 4, 8, 32))
    elif traits.style == "depthwise":
        groups = out = channels
    # As in the convolution suite, one with a bias, a residual and an activation runs forward only.
    finished = traits.kind == "conv" and traits.residual
    return ConvLayer(
        shape,
        out,
        window,
        stride,
        groups,
        gradients=() if finished else ("x", "kernel"),
        activation=traits.activation if finished else None,
        dtype=traits.dtype,
        dilation=dilation,
        channels_first=traits.channels_first,
        transposed=transposed,
    )


def fits(layer: AnyLayer, copies: int, limits: Limits) -> bool:
    """Whether `layer` is valid, and `copies` of it are within `limits`."""
    if isinstance(layer, FusedLayer):
        return fits(layer.conv, copies, limits) and fits(layer.norm, copies, limits)
    if isinstance(layer, Layer):
        values = math.prod(layer.shape[axis] for axis in layer.batch_axes)
        return values >= FEWEST_VALUES and copies * math.prod(layer.shape) <= limits.elements
    if layer.shape[layer.channel_axis] % layer.groups or layer.out_channels % layer.groups:
        return False
    x, kernel, y = map(math.prod, (layer.shape, layer.kernel_shape, layer.output_shape))
    products = y * layer.fan_in
    return copies * max(x, kernel, y) <= limits.elements and copies * products <= limits.products
