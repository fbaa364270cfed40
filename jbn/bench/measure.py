"""Compiles every case, then checks and times one contender at a time."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax.stages import Compiled
from rich.progress import Progress

from jbn.bench.case import Arrays, Bind, Case, Runner, Specs, compile_ahead, is_peer
from jbn.bench.timers import CALLS, Timer

PEER_TOLERANCE = 5e-2
"""Loose enough for any rounding: it only shows that a peer computes the same thing."""

GPU_ROTATION_BYTES = 200e6
"""Inputs rotate through this much memory, so that no call finds its own in the L2 cache."""


@dataclass
class Result:
    """One contender on one case. It has a time, or else a failure."""

    microseconds: float | None = None
    failure: str | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    """The relative L2 error of each output; None where it is not finite."""
    kernels: Sequence[tuple[str, float]] = ()


@dataclass
class Row:
    case: str
    bytes_moved: int
    results: dict[str, Result]


@dataclass(frozen=True)
class PreparedCase:
    """A case whose programs are compiling."""

    case: Case
    input_bytes: int
    draw: Future[Compiled]
    reference: Future[Compiled]
    errors: Future[Compiled]
    contenders: dict[str, Bind]


def measure(
    cases: Sequence[Case], contenders: Sequence[str], timer: Timer, jobs: int, progress: Progress
) -> Iterator[Row]:
    """Yields a row for each case, in order."""
    with ThreadPoolExecutor(jobs) as pool:
        tracked = progress.track(cases, description="Compiling")
        prepared = [prepare(case, contenders, pool) for case in tracked]
    for ready in progress.track(prepared, description="Timing"):
        yield measure_case(ready, timer)


def prepare(case: Case, contenders: Sequence[str], pool: Executor) -> PreparedCase:
    draw = jax.jit(lambda seed: case.draw(jax.random.key(seed))).lower(0)
    inputs = specs(draw)
    with jax.enable_x64(True):
        reference = jax.jit(partial(exact_outputs, case)).lower(**inputs)
    binds = {name: prepare_contender(case, name, inputs, pool) for name in contenders}
    return PreparedCase(
        case,
        input_bytes=sum(spec.size * spec.dtype.itemsize for spec in inputs.values()),
        draw=compile_ahead(pool, draw, timed=False),
        reference=compile_ahead(pool, reference, timed=False),
        errors=compile_ahead(
            pool, relative_errors.lower(specs(reference), specs(reference)), timed=False
        ),
        contenders=binds,
    )


def prepare_contender(case: Case, name: str, inputs: Specs, pool: Executor) -> Bind:
    try:
        return case.contender(name).prepare(inputs, pool)
    except Exception as error:
        return partial(fail_when_bound, error)


def fail_when_bound(error: Exception, input_sets: Sequence[Arrays]) -> Runner:
    raise error


def specs(lowered: jax.stages.Lowered) -> Specs:
    outputs = lowered.out_info.items()
    return {name: jax.ShapeDtypeStruct(out.shape, out.dtype) for name, out in outputs}


def exact_outputs(case: Case, **inputs: jax.Array) -> Arrays:
    """The reference's outputs, computed in float64 and kept in float32."""
    outputs = case.reference(**{name: x.astype(jnp.float64) for name, x in inputs.items()})
    return {name: output.astype(jnp.float32) for name, output in outputs.items()}


@jax.jit
def relative_errors(actual: Arrays, expected: Arrays) -> Arrays:
    """Relative L2 errors, taken on the device since the tensors are large."""

    def error(got: jax.Array, wanted: jax.Array) -> jax.Array:
        size = jnp.maximum(jnp.linalg.vector_norm(wanted), jnp.finfo(wanted.dtype).tiny)
        return jnp.linalg.vector_norm(got - wanted) / size

    return jax.tree.map(error, actual, expected)


def measure_case(ready: PreparedCase, timer: Timer) -> Row:
    rotated = 0 if jax.default_backend() == "cpu" else GPU_ROTATION_BYTES
    set_count = min(CALLS, max(2, math.ceil(rotated / ready.input_bytes)))
    input_sets = [ready.draw.result()(seed) for seed in range(set_count)]
    expected = ready.reference.result()(**input_sets[0])
    jax.block_until_ready((input_sets, expected))

    results = {}
    for name, bind in ready.contenders.items():
        result = results[name] = Result()
        try:
            runner = bind(input_sets)
            result.errors = errors_of(runner, expected, ready.errors.result())
            check(result.errors, PEER_TOLERANCE if is_peer(name) else ready.case.tolerance)
            result.microseconds, result.kernels = timer.time(runner)
        except Exception as error:  # One contender's failure should not cost the whole run.
            result.failure = f"{type(error).__name__}: {error}"
    return Row(ready.case.name, ready.case.bytes_moved, results)


def errors_of(runner: Runner, expected: Arrays, compare: Compiled) -> dict[str, float | None]:
    outputs = runner.outputs(runner.calls[0]())
    actual = {name: output.astype(jnp.float32) for name, output in outputs.items()}
    errors = jax.device_get(compare(actual, expected))
    return {name: float(e) if math.isfinite(e) else None for name, e in errors.items()}


def check(errors: dict[str, float | None], tolerance: float) -> None:
    for name, error in errors.items():
        if error is None:
            raise ArithmeticError(f"{name} is not finite")
        if error > tolerance:
            raise ArithmeticError(f"{name} has a relative error of {error:.2g}, over {tolerance:g}")


def copy_speed(timer: Timer) -> float:
    """Bytes read and written per second by a copy on the device."""
    # Far beyond a GPU's cache. On a CPU, the cases' own size: more would time page faults.
    source = jnp.arange(2**20 if jax.default_backend() == "cpu" else 2**27, dtype=jnp.uint32)
    runner = Runner([partial(jax.jit(jnp.copy), source)], jax.block_until_ready, dict)
    return 2 * source.nbytes / (timer.time(runner).microseconds * 1e-6)
