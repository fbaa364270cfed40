"""How long a call takes: the sum of its kernels on a GPU, wall time anywhere else."""

import itertools
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jbn.bench.case import Runner

CALLS = 16
TRACE_ATTEMPTS = 3
TRACE_MARGIN_SECONDS = 0.02
STRAY_SHARE = 0.005
"""The share of a trace's time that missing or extra launches may have, among thousands."""
LOOPS = 3


class Launch(NamedTuple):
    """A kernel, memory copy or memset on the GPU. Times are in microseconds."""

    start: float
    name: str
    duration: float


class Timing(NamedTuple):
    microseconds: float
    kernels: Sequence[tuple[str, float]] = ()
    """The name and mean microseconds of each launch of a call, in order."""


class Timer(NamedTuple):
    description: str
    time: Callable[[Runner], Timing]


class IncompleteTraceError(RuntimeError):
    """A profiler missed launches, so their sum would flatter the contender."""


def rotation(runner: Runner) -> Iterator[Callable[[], Any]]:
    return itertools.islice(itertools.cycle(runner.calls), CALLS)


def run_all(runner: Runner) -> None:
    for call in rotation(runner):
        result = call()
    runner.wait(result)


def wall_time(runner: Runner) -> Timing:
    runner.wait(runner.calls[-1]())
    seconds = []
    for call in rotation(runner):
        start = time.perf_counter()
        runner.wait(call())
        seconds.append(time.perf_counter() - start)
    return Timing(1e6 * statistics.median(seconds))


def loop_time(runner: Runner) -> float:
    """Wall microseconds a call when none waits for the one before, as in a training loop."""
    run_all(runner)
    seconds = timeit.repeat(partial(run_all, runner), repeat=LOOPS, number=1)
    return 1e6 * statistics.median(seconds) / CALLS


def kernel_time(trace: Callable[[Callable[[], None]], list[Launch]], runner: Runner) -> Timing:
    def run_with_margins() -> None:
        # Profilers drop what seems to lie outside their window, and the GPU's clock drifts.
        time.sleep(TRACE_MARGIN_SECONDS)
        run_all(runner)
        time.sleep(TRACE_MARGIN_SECONDS)

    run_all(runner)
    for _ in range(TRACE_ATTEMPTS - 1):
        try:
            return mean_call(trace(run_with_margins))
        except IncompleteTraceError:
            continue
    return mean_call(trace(run_with_margins))


def mean_call(launches: Sequence[Launch]) -> Timing:
    """Averages the launches of `CALLS` equal calls. A call may launch one kernel several times."""
    if not launches:
        raise IncompleteTraceError("the profiler saw no GPU kernels; try another --timer")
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


def jax_trace(run: Callable[[], None]) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run()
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


def torch_trace(run: Callable[[], None]) -> list[Launch]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    return [
        Launch(event.time_range.start, event.name, event.time_range.elapsed_us())
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]


_KERNEL_TIME = f"GPU time of all kernels and copies, mean of {CALLS} calls"

# Both profilers read CUPTI, which sees the whole process but allows one reader: a run uses one.
TIMERS = {
    "wall": Timer(f"wall time, median of {CALLS} calls, repeated in turns if short", wall_time),
    "jax": Timer(f"{_KERNEL_TIME} (jax.profiler)", partial(kernel_time, jax_trace)),
    "torch": Timer(f"{_KERNEL_TIME} (torch.profiler)", partial(kernel_time, torch_trace)),
}
