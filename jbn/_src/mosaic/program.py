"""A step as a function of a flat list of arrays, and a kernel family's plan for one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jbn._src.autodiff import FlatFunction
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.reduce_map import ReduceMap

Step = ReduceMap | Convolution
Kernel = Callable[[Any], Any]
"""From a step's operands to its results. It is a frozen dataclass that holds all that it depends
on, since it is the key under which its lowering is kept."""


class Plan(NamedTuple):
    """A configured kernel, and perhaps why XLA is still the better default."""

    kernel: Kernel
    slower: str | None = None


class Mapped(NamedTuple):
    """One `vmap` around a step."""

    size: int
    mesh_axes: Any
    dims: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """A step, its operands' structure and `types`, and the maps around it, inmost first."""

    step: Step
    structure: Any
    types: tuple[jax.ShapeDtypeStruct, ...]
    maps: tuple[Mapped, ...] = ()

    @property
    def operands(self) -> Any:
        """Their types alone."""
        return self.structure.unflatten(self.types)

    @property
    def shapes(self) -> str:
        return self.step.describe(self.operands)

    @property
    def copies(self) -> int:
        return math.prod(mapped.size for mapped in self.maps)

    def bound(self, path: Kernel) -> Callable[..., Any]:
        """`path` under the maps, as a function of the operands' leaves."""

        def call(*leaves: jax.Array) -> Any:
            return path(self.structure.unflatten(leaves))

        def under(function: Any, mapped: Mapped) -> Any:
            size, mesh_axes, dims = mapped
            return jax.vmap(function, dims, axis_size=size, spmd_axis_name=mesh_axes)

        return functools.reduce(under, self.maps, call)

    def flat(self, path: Kernel) -> FlatFunction:
        return lambda *leaves: jax.tree.leaves(self.bound(path)(*leaves))

    @property
    def with_xla(self) -> FlatFunction:
        return self.flat(self.step.run_with_xla)
