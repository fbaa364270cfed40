"""Which input positions and taps feed each output position, along one dimension.

The data gradient of a strided convolution has the same form as the forward one, with the stride on
the output's side. So one kernel serves both.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jbn._src.mosaic.hardware import Hardware
from jbn._src.steps.geometry import Direction, Geometry, ceil_div


class Link(NamedTuple):
    """Output `i * out_step + phase` takes `tap` times input `i * in_step + offset`, for every i."""

    phase: int
    tap: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Stencil:
    links: tuple[Link, ...]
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
        return min(link.offset for link in self.links)

    @property
    def spread(self) -> int:
        """From the first offset to the last."""
        return max(link.offset for link in self.links) - self.first

    def taps_per_phase(self) -> list[int]:
        return [sum(link.phase == phase for link in self.links) for phase in range(self.out_step)]

    @property
    def spacing(self) -> tuple[int, int]:
        """How the tap and the offset change from one link of a phase to the next."""
        first, *later = (link for link in self.links if link.phase == self.links[0].phase)
        return (later[0].tap - first.tap, later[0].offset - first.offset) if later else (0, 0)

    def shifted(self, pad: int) -> "Stencil":
        """The same over an input that has `pad` more positions in front."""
        links = tuple(link._replace(offset=link.offset + pad) for link in self.links)
        return dataclasses.replace(self, links=links, in_range=(pad, self.in_range[1] + pad))

    def inputs_for(self, cells: int) -> int:
        return (cells - 1) * self.in_step + self.spread + 1


def _stencils(direction: Direction, geometry: Geometry) -> list[Stencil]:
    found = []
    for axis, (stride, gap) in enumerate(zip(geometry.stride, geometry.dilation, strict=True)):
        reads = [tap * gap - geometry.padding[axis][0] for tap in range(geometry.window[axis])]
        in_size, out_size = geometry.input_space[axis], geometry.output_space[axis]
        if direction == "data":
            links = tuple(Link(at % stride, tap, -(at // stride)) for tap, at in enumerate(reads))
            found.append(Stencil(links, 1, stride, in_size, (0, out_size)))
        else:
            links = tuple(Link(0, tap, at) for tap, at in enumerate(reads))
            found.append(Stencil(links, stride, 1, out_size, (0, in_size)))
    return found


def stencils_over(
    source: Any, direction: Direction, geometry: Geometry, hardware: Hardware
) -> tuple[Any, list[Stencil]]:
    """Returns `source`, a pytree of tensors, and a stencil for each of its spatial dimensions.

    The weight gradient has the forward direction's. For the interpreter, `source` is padded so that
    no offset is negative.
    """
    stencils = _stencils(direction, geometry)
    if not hardware.interpreted:
        return source, stencils
    pads = [max(-stencil.first, 0) for stencil in stencils]
    shifted = [stencil.shifted(pad) for stencil, pad in zip(stencils, pads, strict=True)]
    widths = [(0, 0), *((pad, 0) for pad in pads), (0, 0)]
    return jax.tree.map(lambda tensor: jnp.pad(tensor, widths), source), shifted
