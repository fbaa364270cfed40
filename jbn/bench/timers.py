"""How long a call takes, in microseconds: by the wall clock, or as the sum of its GPU kernels."""

import contextlib
import itertools
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

CALLS = 16
LOOPS = 3
TRACE_ATTEMPTS = 3
TRACE_MARGIN_SECONDS = 0.02
STRAY_SHARE = 0.005
"""The share of a trace's time that missing or extra launches may have, among thousands."""


class Runner(NamedTuple):
    """A contender that is bound to its inputs."""

    calls: Sequence[Callable[[], Any]]
    """One for each set of inputs. A call may return before the device has finished."""
    wait: Callable[[Any], object] = jax.block_until_ready
    outputs: Callable[[Any], Mapping[str, Any]] = dict
    """Turns a call's result into arrays like the reference's. Never timed."""
    compile_seconds: float | None = None
    """From tracing to the end of the first call."""
    temporary_bytes: int | None = None


class Launch(NamedTuple):
    """A kernel, memory copy or memset on the GPU."""

    start: float
    name: str
    duration: float


class Timing(NamedTuple):
    microseconds: float
    kernels: Sequence[tuple[str, float]] = ()
    """The name and mean microseconds of each launch of a call, in order."""


Timer = Callable[[Runner], Timing]


class IncompleteTraceError(RuntimeError):
    """A profiler missed launches, so their sum would flatter the contender."""


def run(runner: Runner, calls: Iterator[Callable[[], Any]], count: int = CALLS) -> None:
    for call in itertools.islice(calls, count):
        result = call()
    runner.wait(result)


def wall_time(runner: Runner, calls_per_wait: int = 1, repeats: int = CALLS) -> Timing:
    sample = partial(run, runner, itertools.cycle(runner.calls), calls_per_wait)
    sample()
    seconds = timeit.repeat(sample, repeat=repeats, number=1)
    return Timing(1e6 * statistics.median(seconds) / calls_per_wait)


loop_time = partial(wall_time, calls_per_wait=CALLS, repeats=LOOPS)
"""As in a training loop, where no call waits for the one before."""


def gpu_time(runner: Runner) -> Timing:
    """Runs the profiler, after which this process launches kernels more slowly."""
    run(runner, itertools.cycle(runner.calls))
    for _ in range(TRACE_ATTEMPTS - 1):
        with contextlib.suppress(IncompleteTraceError):
            return mean_call(trace(runner))
    return mean_call(trace(runner))


def mean_call(launches: Sequence[Launch]) -> Timing:
    """Averages the launches of `CALLS` equal calls. A call may launch one kernel several times."""
    if not launches:
        raise IncompleteTraceError("the profiler saw no GPU kernels; try --wall")
    by_name = defaultdict(list)
    for launch in sorted(launches):
        by_name[launch.name].append(launch)
    means = []
    allowance = STRAY_SHARE * sum(launch.duration for launch in launches)
    for name, seen in by_name.items():
        per_call = round(len(seen) / CALLS)
        if stray := abs(len(seen) - per_call * CALLS):
            duration = statistics.fmean(launch.duration for launch in seen)
            allowance -= stray * duration
            if allowance < 0:
                raise IncompleteTraceError(f"{len(seen)} launches of {name} in {CALLS} calls")
            # Which launch of a call is which can no longer be told.
            means += [Launch(it.start, f"(pooled) {name}", duration) for it in seen[:per_call]]
            continue
        for index, first in enumerate(seen[:per_call]):
            duration = statistics.fmean(launch.duration for launch in seen[index::per_call])
            means.append(first._replace(duration=duration))
    kernels = [(launch.name, launch.duration) for launch in sorted(means)]
    return Timing(sum(duration for _, duration in kernels), kernels)


def trace(runner: Runner) -> list[Launch]:
    """Reads CUPTI, which sees the whole process, and so PyTorch's launches too."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            # Profilers drop what seems to lie outside their window, and the GPU's clock drifts.
            time.sleep(TRACE_MARGIN_SECONDS)
            run(runner, itertools.cycle(runner.calls))
            time.sleep(TRACE_MARGIN_SECONDS)
        (path,) = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
        return [
            Launch(event.start_ns / 1e3, event.name, event.duration_ns / 1e3)
            for plane in profile.planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")  # Other lines summarize the streams.
            for event in line.events
        ]


def copy_speed(timer: Timer) -> float:
    """Bytes read and written per second by a copy on the device."""
    # Far beyond a GPU's cache. On a CPU, the cases' own size: more would time page faults.
    source = jnp.arange(2**20 if jax.default_backend() == "cpu" else 2**27, dtype=jnp.uint32)
    runner = Runner([partial(jax.jit(jnp.copy), source)])
    return 2 * source.nbytes / (timer(runner).microseconds * 1e-6)


DESCRIPTIONS: dict[Timer, str] = {
    wall_time: f"wall time, median of {CALLS} calls, repeated in turns if short",
    loop_time: f"wall time of a call, in the median of {LOOPS} loops of {CALLS}",
    gpu_time: f"GPU time of all kernels and copies, mean of {CALLS} calls",
}
