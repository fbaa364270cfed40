"""The copy pipeline: TMA fills a ring of shared-memory slots ahead of their use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Copy = Callable[[Any, Any], None]


def fetch(source: Any, destination: Any, barrier: Any) -> None:
    """Starts a copy to shared memory. What lies outside the tensor arrives as zeros."""
    plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def repeat(action: Callable[[Array], None], count: Any) -> None:
    """Calls `action(index)` in a loop, which a bound that the compiler cannot see keeps rolled.

    Unrolled, a long run of copies spills uniform registers, and with ptxas 13 has then faulted.
    """
    zero = lax.axis_index("warpgroup") >> 8
    pl.loop(jnp.int32(0), count + zero)(action)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Passes `items` through `depth` slots, which begin at `first_slot`.

    Attributes:
        barriers: One for each slot, which counts an item's copies.
        copies: `copies(item, slot, copy)` calls `copy(source, destination)` for each.
    """

    barriers: Any
    depth: int
    items: Any
    copies: Callable[[Array, Array, Copy], None]
    first_slot: Any = 0

    def slot(self, item: Array) -> Array:
        return self.first_slot + lax.rem(item, jnp.int32(self.depth))

    def _start(self, item: Array) -> None:
        @pl.when(item < self.items)
        def _() -> None:
            slot = self.slot(item)
            self.copies(item, slot, functools.partial(fetch, barrier=self.barriers.at[slot]))

    def fill(self) -> None:
        repeat(self._start, self.depth)

    def wait(self, item: Array) -> Array:
        """Returns the item's slot, once it has arrived."""
        slot = self.slot(item)
        plgpu.barrier_wait(self.barriers.at[slot])
        return slot

    def release(self, item: Array) -> None:
        """Refills the item's slot. It follows a barrier, by which every thread has read that."""
        self._start(item + self.depth)
