"""Shares a GEMM out among blocks, by an estimate of each configuration's time.

Sizes are in chunks of channels, and memory in buffers that hold one chunk of a tile.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jbn._src.mosaic.conv.boxes import MMA_ROWS, SWIZZLE_BYTES
from jbn._src.mosaic.target import Target
from jbn._src.steps.geometry import ceil_div

_SPARE_BYTES = 3072  # Of shared memory, for barriers and flags.
_REGISTERS = {2: 255, 3: 168, 4: 128}  # A thread's, by the number of warpgroups.
_WIDEST_SPAN = 4
_DEEPEST_RING = 4
HALO_BOX = (1, 8, 8)  # Its rows start on a swizzle pattern, so a product can begin at any.


class Cycles(NamedTuple):
    """What an SM spends on one buffer. `tools/fit_gemm_costs.py` fits these."""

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
        phases: Tiles of the product that a turn gives. A strided data gradient has several.
        chunks: Of the source, over all taps.
        shortcut: How many of those, the last, are a shortcut's.
        columns: Chunks of the product.
        sources: How many tensors make the source, and `others` how many the epilogue reads.
        traffic: Buffers that a tile of pixels moves to and from memory.
        fields: Of the totals.
        is_diagonal: Whether each chunk of the product reads only that chunk of the source.
        exchanges: Whether the product passes through a buffer, into the layout of the sums.
    """

    fold: int
    halo: int
    tiles: int
    phases: int
    chunks: int
    shortcut: int
    columns: int
    sources: int
    others: int
    traffic: float
    fields: int
    is_diagonal: bool
    has_prologue: bool
    exchanges: bool
    has_both_gradients: bool

    @property
    def steps(self) -> int:
        """Copies of the source for each tile."""
        return self.chunks // self.halo

    @property
    def step_buffers(self) -> float:
        return self.sources * (1 + (self.halo - 1) / HALO_BOX[1])


@dataclasses.dataclass(frozen=True)
class Config:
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
        return self.work.chunks if self.work.has_both_gradients else int(self.work.has_prologue)

    @property
    def buffers(self) -> float:
        work = self.work
        rings = self.source_depth * work.step_buffers + self.others_depth * work.others
        own = rings + self.held + work.exchanges + 1
        return self.span * (self.weights_depth or work.chunks) + self.warpgroups * own

    def has_registers(self, *, with_totals: bool) -> bool:
        work = self.work
        accumulators = 1 + bool(work.shortcut) + work.chunks * work.has_both_gradients
        sums = self.span * (32 * accumulators + 4 * work.fields * with_totals)
        is_bare = not (work.others or work.shortcut or (with_totals and work.fields))
        working = 40 if self.weights_depth and is_bare else 63
        return sums + working <= _REGISTERS[self.warpgroups]

    @property
    def carries(self) -> bool:
        """Whether the totals stay in registers from tile to tile. If not, each stores its own."""
        return self.has_registers(with_totals=True)

    def parts(self, sms: int) -> int:
        """The blocks that share a slice's tiles."""
        return min(max(sms // self.slices, 1), ceil_div(self.work.tiles, self.warpgroups))

    def cycles(self, sms: int, each: Cycles) -> float:
        """A turn lasts about as long as its slowest resource, or its longest wait."""
        work, span, parts = self.work, self.span, self.parts(sms)
        weights = work.chunks * span
        cached = work.steps * work.step_buffers + span * work.others * work.phases
        cached += weights * bool(self.weights_depth) / self.warpgroups
        passes = work.phases * (1 + work.others + work.exchanges + bool(work.shortcut))
        ending = each.output * span * passes
        ending += (each.totals + each.merging * (not self.carries)) * span * work.fields
        elementwise = each.source * work.chunks * bool(self.held) * (1 + work.sources) + ending
        products = each.product * (1 + work.has_both_gradients) * work.chunks * (span + 0.3)
        memory = each.memory * work.traffic * parts / sms
        shared = [self.warpgroups * t for t in (memory, each.cache * cached, products, elementwise)]
        alone = products + 2 * elementwise
        items = (work.steps, span, work.chunks)
        depths = (self.source_depth, self.others_depth, self.weights_depth)
        waits = [each.latency * n / depth for n, depth in zip(items, depths, strict=True) if depth]
        once = each.cache * weights * (not self.weights_depth)
        once += each.partials * weights * self.warpgroups * work.has_both_gradients
        turns = ceil_div(work.tiles, parts * self.warpgroups)
        waves = ceil_div(parts * self.slices, sms)
        return waves * (once + turns * math.hypot(*shared, alone, *waits))


def configs(work: Work, target: Target) -> Iterator[Config]:
    """Those that fit an SM."""
    # Without a prologue, a chunk leaves its ring only once the next one has arrived.
    source_depths = range(
        1 if work.has_prologue or work.has_both_gradients else 2, _DEEPEST_RING + 1
    )
    widest = 1 if work.is_diagonal else _WIDEST_SPAN
    buffers = (target.shared_bytes - _SPARE_BYTES) // (MMA_ROWS * SWIZZLE_BYTES)
    for choice in itertools.product(
        (span for span in range(1, widest + 1) if work.columns % span == 0),
        _REGISTERS,
        (0,) if work.has_both_gradients or work.halo > 1 else (0, *range(2, _DEEPEST_RING + 1)),
        source_depths,
        range(1, _DEEPEST_RING + 1) if work.others else (0,),
    ):
        config = Config(work, *choice)
        # Narrow slices of a deep weight gradient are slower than its own kernel.
        is_thin = work.has_both_gradients and config.slices > 1 and work.chunks > 2
        has_registers = config.has_registers(with_totals=not config.weights_depth)
        if config.buffers <= buffers and has_registers and not is_thin:
            yield config


@functools.cache
def fastest(works: tuple[Work, ...], target: Target) -> Config | None:
    found = (config for work in works for config in configs(work, target))
    return min(found, key=lambda config: config.cycles(target.sms, Cycles()), default=None)
