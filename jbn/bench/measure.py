"""Compiles every case, then checks and times one contender at a time."""

import itertools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

import jax

from jbn.bench.report import LOG, Result, Row, is_peer
from jbn.bench.timers import CALLS, Runner, Timer, wall_time

MOST_TURNS = 15
TURNS_SECONDS = 1.0

Bind = Callable[[Sequence[Any]], Runner]
"""Gives a compiled contender its sets of inputs."""


class Trial(Protocol):
    """A case whose reference has started to compile."""

    row: Row
    x64: bool

    def prepare(self, contender: str) -> Bind:
        """Starts to compile a contender."""

    def start(self) -> tuple[Sequence[Any], Callable[[Any], Mapping[str, Any]]]:
        """Sets of inputs, and what gives the relative errors of the outputs for the first."""

    def tolerance(self, contender: str, output: str) -> float: ...


def measure(
    cases: Sequence[Callable[[Executor], Trial]], contenders: Sequence[str], timers: Sequence[Timer]
) -> Iterator[Row]:
    """Yields each case's row once for each timer. One timer finishes all before the next starts."""
    # The pool is left before any timing: autotuning uses the GPU.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        trials: dict[Trial, dict[str, Bind]] = {start(pool): {} for start in cases}
        for trial, name in itertools.product(trials, contenders):
            trial.row.results[name] = Result()
        # Peers first: they lower quickly, and then compile while jbn's kernels are lowered.
        for name, trial in itertools.product(sorted(contenders, key=is_peer, reverse=True), trials):
            LOG.print(f"{trial.row.case}: compiling {name}")
            with jax.enable_x64(trial.x64), recording_failure(trial.row.results[name]):
                trials[trial][name] = trial.prepare(name)
    for timer, trial in itertools.product(timers, trials):
        with jax.enable_x64(trial.x64):
            check_and_time(trial, trials[trial], timer)
        yield trial.row


def check_and_time(trial: Trial, binds: Mapping[str, Bind], timer: Timer) -> None:
    input_sets, errors = trial.start()
    timed = []
    for name, result in trial.row.results.items():
        if result.failure:
            continue
        with recording_failure(result):
            runner = binds[name](input_sets)
            if result.microseconds:  # An earlier timer has checked it, and given its figure.
                result.gpu_microseconds, result.kernels = timer(runner)
                continue
            result.compile_seconds = runner.compile_seconds
            result.temporary_bytes = runner.temporary_bytes
            for output, error in errors(runner.outputs(runner.calls[0]())).items():
                if not error <= (bound := trial.tolerance(name, output)):  # NaN fails too.
                    raise ValueError(f"{output} has a relative error of {error:.2g} > {bound:g}")
                result.errors[output] = float(error)
            result.microseconds, result.kernels = timer(runner)
            timed.append((result, runner))
    if timed and timer is wall_time:
        retime_in_turns(timed)


@contextmanager
def recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # One contender's failure should not cost the whole run.
        result.failure = f"{type(error).__name__}: {error}"


def retime_in_turns(timed: Sequence[tuple[Result, Runner]]) -> None:
    """Short calls are timed again, in turns, so that a drift in the host's speed reaches all."""
    turn_seconds = CALLS * 1e-6 * sum(result.microseconds or 0 for result, _ in timed)
    if turns := min(MOST_TURNS, int(TURNS_SECONDS / turn_seconds)):
        times = [[wall_time(runner).microseconds for _, runner in timed] for _ in range(turns)]
        for index, (result, _) in enumerate(timed):
            result.microseconds = statistics.median(turn[index] for turn in times)
