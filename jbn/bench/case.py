"""What a benchmark is made of: suites of cases, each run by several contenders."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax

Arrays = dict[str, jax.Array]
"""A case's inputs or outputs, by name. Functions take their inputs as keyword arguments."""

Specs = Mapping[str, jax.ShapeDtypeStruct]


class Runner(NamedTuple):
    """A contender that is bound to its inputs."""

    calls: Sequence[Callable[[], Any]]
    """One for each set of inputs. A call may return before the device has finished."""
    wait: Callable[[Any], object]
    """Blocks until a call's result is ready."""
    outputs: Callable[[Any], Mapping[str, Any]]
    """Turns a call's result into arrays like the reference's. Never timed."""
    compile_seconds: float | None = None
    """From tracing to the end of the first call."""
    temporary_bytes: int | None = None


Bind = Callable[[Sequence[Arrays]], Runner]


class Contender(Protocol):
    """One way to compute a case."""

    def prepare(self, inputs: Specs, pool: Executor) -> Bind:
        """Starts in `pool` whatever can be compiled ahead; the result binds sets of inputs."""


@dataclass(frozen=True)
class Jitted:
    """A contender that is one jitted JAX function."""

    function: Callable[..., Arrays]

    def prepare(self, inputs: Specs, pool: Executor) -> Bind:
        compiled = compile_ahead(pool, jax.jit(self.function).lower(**inputs))
        return lambda input_sets: runner_of(compiled.result(), input_sets)


@dataclass(frozen=True)
class Eager:
    """A JAX function that is called as it is, one operation at a time."""

    function: Callable[..., Arrays]

    def prepare(self, inputs: Specs, pool: Executor) -> Bind:
        return partial(runner_of, self.function)


def runner_of(function: Callable[..., Arrays], input_sets: Sequence[Arrays]) -> Runner:
    calls = [partial(function, **arrays) for arrays in input_sets]
    return Runner(calls, jax.block_until_ready, dict)


def compile_ahead(
    pool: Executor, lowered: jax.stages.Lowered, *, timed: bool = True
) -> Future[jax.stages.Compiled]:
    # CUDA graphs change no kernel, but can hide kernels from a profiler.
    options: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}
    if not timed:  # Autotuning float64 products takes longer than the whole benchmark.
        options["xla_gpu_autotune_level"] = 0
    return pool.submit(lowered.compile, options)


@dataclass(frozen=True)
class Case:
    """One computation on one shape: a row of the report."""

    name: str
    draw: Callable[[jax.Array], Arrays]
    """Makes a set of inputs from a random key."""
    reference: Callable[..., Arrays]
    """The right outputs. It is traced in 64-bit mode."""
    tolerance: float
    """The relative error that jbn may have in each output."""
    bytes_moved: int
    """The memory traffic that a call is credited with, in its share of copy speed."""
    contender: Callable[[str], Contender]
    """Builds a contender from its name."""
    x64: bool = False
    """Whether the inputs and the contenders need 64-bit mode too."""


@dataclass(frozen=True)
class NetworkCase:
    """A whole network. It is too large for the float64 reference, so a peer stands in."""

    name: str
    inputs: Callable[[], dict[str, Any]]
    """Makes the one set of inputs, in NumPy."""
    baseline: str
    """The contender whose outputs count as right."""
    tolerances: Mapping[str, float]
    """The relative error that any contender may have, by output."""
    contender: Callable[[str], Contender]


@dataclass(frozen=True)
class Suite:
    """Cases of one kind. The names of jbn's own contenders start with "jbn"; the rest are peers."""

    title: str
    traffic: str | None
    """How `Case.bytes_moved` is counted, in words. None for networks."""
    peers: tuple[str, ...]
    """The peers that run by default, where installed. Ratios are to the first."""
    optional_peers: tuple[str, ...]
    own: tuple[str, ...]
    """jbn's contenders. The first runs by default."""
    cases: Callable[[Namespace], Sequence[Case | NetworkCase]]
    """Builds the cases from the command line's options; raises `ValueError` for bad ones."""
    torch_packages: tuple[str, ...] = ("torch",)
    """What the PyTorch peers import."""


def is_peer(contender: str) -> bool:
    return not contender.startswith("jbn")


def is_stable(peer: str) -> bool:
    """Whether a peer's `BatchNorm` has `use_fast_variance=False`."""
    return peer.endswith("-stable")
