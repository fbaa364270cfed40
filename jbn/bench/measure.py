"""Compiles every case, then checks and times one contender at a time."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from rich.progress import Progress

from jbn.bench.case import Arrays, Bind, Case, NetworkCase, Runner, Specs, compile_ahead, is_peer
from jbn.bench.timers import CALLS, Timer, loop_time, wall_time
from jbn.testing import relative_error

PEER_TOLERANCE = 5e-2
"""Loose enough for any rounding: it only shows that a peer computes the same thing."""

GPU_ROTATION_BYTES = 200e6
"""Inputs rotate through this much memory, so that no call finds its own in the L2 cache."""

MOST_TURNS = 15
TURNS_SECONDS = 1.0


@dataclass
class Result:
    """One contender on one case. It has a time, or else a failure."""

    microseconds: float | None = None
    failure: str | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    """The relative L2 error of each output; None where it is not finite."""
    kernels: Sequence[tuple[str, float]] = ()
    """The name and microseconds of each launch, in order."""
    wall_microseconds: float | None = None
    """This and the rest are measured for networks only."""
    temporary_bytes: int | None = None
    compile_seconds: float | None = None


@dataclass
class Row:
    case: str
    bytes_moved: int | None
    results: dict[str, Result]


class Trial(NamedTuple):
    """What a case's contenders run on, and are held to."""

    input_sets: Sequence[Arrays]
    errors: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """Compares the outputs for the first set of inputs with the right ones."""


def measure(
    cases: Sequence[Case | NetworkCase],
    contenders: Sequence[str],
    timer: Timer,
    jobs: int,
    progress: Progress,
) -> Iterator[Row]:
    """Yields a row for each case, in order."""
    binds: list[dict[str, Bind]] = [{} for _ in cases]
    with ThreadPoolExecutor(jobs) as pool:
        prepared = [
            prepare_layer(case, pool) if isinstance(case, Case) else prepare_network(case, bound)
            for case, bound in zip(cases, binds, strict=True)
        ]
        baselines = [case.baseline for case in cases if isinstance(case, NetworkCase)]
        # Peers first: they lower quickly, and then compile while jbn's kernels are lowered.
        names = sorted(dict.fromkeys([*contenders, *baselines]), key=is_peer, reverse=True)
        programs = list(itertools.product(names, range(len(cases))))
        for name, i in progress.track(programs, description="Compiling"):
            binds[i][name] = prepare_contender(cases[i], name, prepared[i].inputs, pool)
    for i in progress.track(range(len(cases)), description="Timing"):
        chosen = {name: binds[i][name] for name in contenders}
        with float_mode(cases[i]):
            row = measure_case(cases[i], prepared[i].trial(), chosen, timer)
        yield row


def float_mode(case: Case | NetworkCase) -> AbstractContextManager[Any]:
    return jax.enable_x64(isinstance(case, Case) and case.x64)


class Prepared(NamedTuple):
    inputs: Specs
    trial: Callable[[], Trial]
    """To be called when everything has compiled."""


def prepare_layer(case: Case, pool: Executor) -> Prepared:
    with float_mode(case):
        lowered_draw = jax.jit(lambda seed: case.draw(jax.random.key(seed))).lower(0)
    inputs = specs(lowered_draw)
    with jax.enable_x64(True):
        exact = jax.jit(partial(exact_outputs, case)).lower(**inputs)
        lowered_errors = relative_errors.lower(specs(exact), specs(exact))
    draw, reference, compare = (
        compile_ahead(pool, lowered, timed=False)
        for lowered in (lowered_draw, exact, lowered_errors)
    )

    def trial() -> Trial:
        rotated = 0 if jax.default_backend() == "cpu" else GPU_ROTATION_BYTES
        input_bytes = sum(spec.size * spec.dtype.itemsize for spec in inputs.values())
        set_count = min(CALLS, max(2, math.ceil(rotated / input_bytes)))
        input_sets = [draw.result()(seed) for seed in range(set_count)]
        expected = reference.result()(**input_sets[0])
        jax.block_until_ready((input_sets, expected))

        def errors(outputs: Mapping[str, Any]) -> Mapping[str, Any]:
            actual = {name: y.astype(expected[name].dtype) for name, y in outputs.items()}
            return jax.device_get(compare.result()(actual, expected))

        return Trial(input_sets, errors)

    return Prepared(inputs, trial)


def prepare_network(case: NetworkCase, binds: Mapping[str, Bind]) -> Prepared:
    """`binds` will hold the case's contenders by the time of its trial."""
    inputs = case.inputs()

    @cache
    def expected() -> Mapping[str, Any]:
        return first_outputs(binds[case.baseline]([inputs]))

    def errors(outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: relative_error(outputs[name], right) for name, right in expected().items()}

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    return Prepared(shapes, lambda: Trial([inputs], errors))


def prepare_contender(case: Case | NetworkCase, name: str, inputs: Specs, pool: Executor) -> Bind:
    try:
        with float_mode(case):
            return case.contender(name).prepare(inputs, pool)
    except Exception as error:
        return partial(fail_when_bound, error)


def fail_when_bound(error: Exception, input_sets: Sequence[Arrays]) -> Runner:
    raise error


def specs(lowered: jax.stages.Lowered) -> Specs:
    outputs = lowered.out_info.items()
    return {name: jax.ShapeDtypeStruct(out.shape, out.dtype) for name, out in outputs}


def exact_outputs(case: Case, **inputs: jax.Array) -> Arrays:
    """The reference's outputs, computed in float64 and kept in float32 where that is enough."""
    wide = {name: x if x.dtype == bool else x.astype(jnp.float64) for name, x in inputs.items()}
    kept = jnp.float64 if case.x64 else jnp.float32
    return {name: output.astype(kept) for name, output in case.reference(**wide).items()}


@jax.jit
def relative_errors(actual: Arrays, expected: Arrays) -> Arrays:
    """Relative L2 errors, taken on the device since the tensors are large."""

    def error(got: jax.Array, wanted: jax.Array) -> jax.Array:
        size = jnp.maximum(jnp.linalg.vector_norm(wanted), jnp.finfo(wanted.dtype).tiny)
        return jnp.linalg.vector_norm(got - wanted) / size

    return jax.tree.map(error, actual, expected)


def measure_case(
    case: Case | NetworkCase, trial: Trial, contenders: Mapping[str, Bind], timer: Timer
) -> Row:
    results, timed = {}, []
    for name, bind in contenders.items():
        result = results[name] = Result()
        try:
            runner = bind(trial.input_sets)
            result.compile_seconds = runner.compile_seconds
            result.temporary_bytes = runner.temporary_bytes
            errors = trial.errors(first_outputs(runner))
            result.errors = {k: float(e) if math.isfinite(e) else None for k, e in errors.items()}
            if isinstance(case, NetworkCase):
                check(result.errors, case.tolerances)
                if timer.time is not wall_time:
                    result.wall_microseconds = loop_time(runner)
            else:
                tolerance = PEER_TOLERANCE if is_peer(name) else case.tolerance
                check(result.errors, dict.fromkeys(errors, tolerance))
            result.microseconds, result.kernels = timer.time(runner)
            timed.append((result, runner))
        except Exception as error:  # One contender's failure should not cost the whole run.
            result.failure = f"{type(error).__name__}: {error}"
    if timed and timer.time is wall_time:
        retime_in_turns(timed)
    return Row(case.name, case.bytes_moved if isinstance(case, Case) else None, results)


def retime_in_turns(timed: Sequence[tuple[Result, Runner]]) -> None:
    """Short calls are timed again, in turns, so that a drift in the host's speed reaches all."""
    turn_seconds = CALLS * 1e-6 * sum(result.microseconds or 0 for result, _ in timed)
    turns = min(MOST_TURNS, int(TURNS_SECONDS / turn_seconds))
    if not turns:
        return
    times = [[wall_time(runner).microseconds for _, runner in timed] for _ in range(turns)]
    for index, (result, _) in enumerate(timed):
        result.microseconds = statistics.median(turn[index] for turn in times)


def first_outputs(runner: Runner) -> Mapping[str, Any]:
    return runner.outputs(runner.calls[0]())


def check(errors: Mapping[str, float | None], tolerances: Mapping[str, float]) -> None:
    for name, error in errors.items():
        if error is None:
            raise ArithmeticError(f"{name} is not finite")
        if error > (tolerance := tolerances[name]):
            raise ArithmeticError(f"{name} has a relative error of {error:.2g}, over {tolerance:g}")


def copy_speed(timer: Timer) -> float:
    """Bytes read and written per second by a copy on the device."""
    # Far beyond a GPU's cache. On a CPU, the cases' own size: more would time page faults.
    source = jnp.arange(2**20 if jax.default_backend() == "cpu" else 2**27, dtype=jnp.uint32)
    runner = Runner([partial(jax.jit(jnp.copy), source)], jax.block_until_ready, dict)
    return 2 * source.nbytes / (timer.time(runner).microseconds * 1e-6)
