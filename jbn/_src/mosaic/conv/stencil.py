"""Which input positions and taps feed each output position, along one dimension.

The data gradient of a strided convolution has the same form as the forward one, with the stride on
the output's side. So one kernel serves both.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbn._src.mosaic.target import Target
from jbn._src.steps.geometry import Direction, Geometry, ceil_div


class Tap(NamedTuple):
    """Output `i * out_step + phase` takes weight `number` times input `i * in_step + offset`."""

    phase: int
    number: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Stencil:
    taps: tuple[Tap, ...]
    in_step: int
    out_step: int
    out_size: int
    in_range: tuple[int, int]  # The input positions that are not padding.

    @property
    def cells(self) -> int:
        """How many values `i` takes."""
        return ceil_div(self.out_size, self.out_step)

    @property
    def first(self) -> int:
        return min(tap.offset for tap in self.taps)

    @property
    def spread(self) -> int:
        """From the first offset to the last."""
        return max(tap.offset for tap in self.taps) - self.first

    def offset_of(self, number: Any) -> Any:
        """Of a traced tap, where the output has one phase."""
        first, *later = self.taps
        return first.offset + number * (later[0].offset - first.offset if later else 0)

    def shifted(self, pad: int) -> "Stencil":
        """The same over an input that has `pad` more positions in front."""
        taps = tuple(tap._replace(offset=tap.offset + pad) for tap in self.taps)
        return dataclasses.replace(self, taps=taps, in_range=(pad, self.in_range[1] + pad))

    def inputs_for(self, cells: int) -> int:
        return (cells - 1) * self.in_step + self.spread + 1


def stencils_of(direction: Direction, geometry: Geometry, target: Target) -> tuple[Stencil, ...]:
    """One for each spatial dimension. The weight gradient has the forward direction's."""
    found = []
    for axis, (stride, gap) in enumerate(zip(geometry.stride, geometry.dilation, strict=True)):
        reads = [n * gap - geometry.padding[axis][0] for n in range(geometry.window[axis])]
        in_size, out_size = geometry.input_space[axis], geometry.output_space[axis]
        if direction == "data":
            taps = tuple(Tap(at % stride, n, -(at // stride)) for n, at in enumerate(reads))
            found.append(Stencil(taps, 1, stride, in_size, (0, out_size)))
        else:
            taps = tuple(Tap(0, n, at) for n, at in enumerate(reads))
            found.append(Stencil(taps, stride, 1, out_size, (0, in_size)))
    return tuple(s.shifted(max(-s.first, 0)) if target.interpreted else s for s in found)


def padded(source: Any, stencils: Sequence[Stencil]) -> Any:
    """Each tensor with the zeros in front that the interpreter needs. A GPU needs none."""
    widths = [(0, 0), *((stencil.in_range[0], 0) for stencil in stencils), (0, 0)]
    return jax.tree.map(lambda tensor: jnp.pad(tensor, widths), source)
