"""Shares a convolution out among blocks, by an estimate of each plan's time.

Sizes are in chunks of 64 channels, and memory in buffers of 64 by 64 values.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from jbn._src.mosaic.hardware import CHUNK, Hardware
from jbn._src.steps.convolution import PREPARED, Convolution
from jbn._src.steps.geometry import ceil_div
from jbn._src.steps.sweep import Values

_BUFFERS = 28  # In a core's shared memory.
_REGISTERS = {2: 255, 3: 168, 4: 128}  # A thread's, by the number of warpgroups.
_WIDEST_SPAN = 4
_DEEPEST_RING = 4
HALO_BOX = (1, 8, 8)  # Its rows start on a swizzle pattern, so a product can begin at any.
_FOLDS = (2, 4)


class Cycles(NamedTuple):
    """What a core spends on one buffer. Fitted to 130 steps of two networks on an H200."""

    memory: float = 480
    cache: float = 100
    product: float = 130
    source: float = 165
    output: float = 130
    totals: float = 36
    merging: float = 100
    latency: float = 1350
    partials: float = 1700


@dataclasses.dataclass(frozen=True)
class Work:
    """The sizes of a convolution, with `fold` adjacent pixels taken as one.

    Attributes:
        halo: How many taps, one above the other, share each copy of the source.
        chunks: Of the source, over all taps.
        shortcut: How many of those, the last, are a shortcut's.
        columns: Chunks of the product.
        sources: How many tensors make the source, and `others` how many the epilogue reads.
        traffic: Buffers that a tile of pixels moves to and from memory.
        fields: Of the totals.
        exchanges: Whether the product passes through a buffer, into the layout of the sums.
    """

    fold: int
    halo: int
    tiles: int
    chunks: int
    shortcut: int
    columns: int
    sources: int
    others: int
    traffic: float
    fields: int
    has_prologue: bool
    exchanges: bool
    with_weights: bool

    @classmethod
    def of(cls, convolution: Convolution, tensors: Values, fold: int, halo: int) -> "Work":
        sources, others = map(len, convolution.split_tensors(tensors))
        *pixels, width = convolution.product_shape
        depth, taps = tensors[convolution.source].shape[-1], math.prod(convolution.geometry.window)
        moved = depth * (sources + (PREPARED in convolution.out_types)) + width * (others + 1)
        beside = convolution.shortcut.in_channels if convolution.shortcut else 0
        return cls(
            fold,
            halo,
            ceil_div(math.prod(pixels), fold * CHUNK),
            taps * ceil_div(fold * depth, CHUNK) + ceil_div(beside, CHUNK),
            ceil_div(beside, CHUNK),
            ceil_div(fold * width, CHUNK),
            sources,
            others,
            (fold * moved + beside) / CHUNK,
            convolution.reduction.fields if convolution.reduction else 0,
            convolution.prologue is not None,
            convolution.is_link and convolution.epilogue is not None,
            convolution.with_weights,
        )

    @property
    def steps(self) -> int:
        """Copies of the source for each tile."""
        return self.chunks // self.halo

    @property
    def step_buffers(self) -> float:
        return self.sources * (1 + (self.halo - 1) / HALO_BOX[1])


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block computes `span` chunks of the product, and each of its `warpgroups` its own tiles.

    A warpgroup has a ring of buffers for the source, and one for the epilogue's tensors.

    Attributes:
        weights_depth: Of the ring through which the block streams its weights. With 0 they all stay
            in shared memory, and the warpgroups never wait for each other.
    """

    work: Work
    span: int
    warpgroups: int
    weights_depth: int
    source_depth: int
    others_depth: int

    @property
    def slices(self) -> int:
        return self.work.columns // self.span

    @property
    def held(self) -> int:
        """Buffers for the source after its prologue. The weight gradient reads all of it again."""
        return self.work.chunks if self.work.with_weights else int(self.work.has_prologue)

    @property
    def buffers(self) -> float:
        work = self.work
        rings = self.source_depth * work.step_buffers + self.others_depth * work.others
        own = rings + self.held + work.exchanges + 1
        return self.span * (self.weights_depth or work.chunks) + self.warpgroups * own

    def has_registers(self, *, with_totals: bool) -> bool:
        work = self.work
        accumulators = 1 + bool(work.shortcut) + work.chunks * work.with_weights
        sums = self.span * (32 * accumulators + 4 * work.fields * with_totals)
        is_bare = not (work.others or work.shortcut or (with_totals and work.fields))
        working = 40 if self.weights_depth and is_bare else 63
        return sums + working <= _REGISTERS[self.warpgroups]

    @property
    def carries(self) -> bool:
        """Whether the totals stay in registers from tile to tile. If not, each stores its own."""
        return self.has_registers(with_totals=True)

    def parts(self, cores: int) -> int:
        """The blocks that share a slice's tiles."""
        return min(max(cores // self.slices, 1), ceil_div(self.work.tiles, self.warpgroups))

    def cycles(self, cores: int, each: Cycles) -> float:
        """A turn lasts about as long as its slowest resource, or its longest wait."""
        work, span, parts = self.work, self.span, self.parts(cores)
        weights = work.chunks * span
        cached = work.steps * work.step_buffers + span * work.others
        cached += weights * bool(self.weights_depth) / self.warpgroups
        ending = each.output * span * (1 + work.others + work.exchanges + bool(work.shortcut))
        ending += (each.totals + each.merging * (not self.carries)) * span * work.fields
        elementwise = each.source * work.chunks * bool(self.held) * (1 + work.sources) + ending
        products = each.product * (1 + work.with_weights) * work.chunks * (span + 0.3)
        memory = each.memory * work.traffic * parts / cores
        shared = [self.warpgroups * t for t in (memory, each.cache * cached, products, elementwise)]
        alone = products + 2 * elementwise
        items = (work.steps, span, work.chunks)
        depths = (self.source_depth, self.others_depth, self.weights_depth)
        waits = [each.latency * n / depth for n, depth in zip(items, depths, strict=True) if depth]
        once = each.cache * weights * (not self.weights_depth)
        once += each.partials * weights * self.warpgroups * work.with_weights
        turns = ceil_div(work.tiles, parts * self.warpgroups)
        waves = ceil_div(parts * self.slices, cores)
        return waves * (once + turns * math.hypot(*shared, alone, *waits))


def plans(work: Work) -> Iterator[Plan]:
    """Those that fit a core."""
    # Without a prologue, a chunk leaves its ring only once the next one has arrived.
    source_depths = range(1 if work.has_prologue or work.with_weights else 2, _DEEPEST_RING + 1)
    for choice in itertools.product(
        (span for span in range(1, _WIDEST_SPAN + 1) if work.columns % span == 0),
        _REGISTERS,
        (0,) if work.with_weights or work.halo > 1 else (0, *range(2, _DEEPEST_RING + 1)),
        source_depths,
        range(1, _DEEPEST_RING + 1) if work.others else (0,),
    ):
        plan = Plan(work, *choice)
        # Narrow slices of a deep weight gradient are slower than its own kernel.
        is_thin = work.with_weights and plan.slices > 1 and work.chunks > 2
        has_registers = plan.has_registers(with_totals=not plan.weights_depth)
        if plan.buffers <= _BUFFERS and has_registers and not is_thin:
            yield plan


def works(convolution: Convolution, tensors: Values) -> tuple[Work, ...]:
    """The ways to take the pixels. Folded, narrow 1x1 layers fill their chunks better."""
    geometry, shape = convolution.geometry, convolution.product_shape
    ways = [(1, 1)]
    is_narrow = min(geometry.in_channels, geometry.out_channels) < CHUNK
    if geometry.is_pointwise and is_narrow and not convolution.shortcut:
        # Never across images: the zeros of a block diagonal spread a NaN.
        ways += [(fold, 1) for fold in _FOLDS if math.prod(shape[1:-1]) % fold == 0]
    fills_boxes = not any(map(operator.mod, shape, HALO_BOX))
    if fills_boxes and geometry.window[0] > 1 and geometry.stride[0] == geometry.dilation[0] == 1:
        ways.append((1, geometry.window[0]))
    return tuple(Work.of(convolution, tensors, *way) for way in ways)


@functools.cache
def _fastest(works: tuple[Work, ...], cores: int) -> Plan | None:
    found = itertools.chain(*map(plans, works))
    return min(found, key=lambda plan: plan.cycles(cores, Cycles()), default=None)


def choose(convolution: Convolution, tensors: Values, cores: int = Hardware.cores) -> Plan | None:
    return _fastest(works(convolution, tensors), cores)
