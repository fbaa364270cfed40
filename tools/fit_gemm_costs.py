"""Fits `Cycles`, the costs by which the GEMM chooses its configuration, on a Hopper GPU.

It times some configurations of every GEMM in ResNet-50 and MobileNetV2, and minimizes the squared
logarithmic error of their estimates. Copy the result to `jbn/_src/mosaic/conv/gemm/config.py` if it
lowers the time of the chosen configurations.
"""

import argparse
import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

import jbn
from jbn._src import explanation
from jbn._src.mosaic import plan
from jbn._src.mosaic.conv.gemm.config import Config, Cycles, configs
from jbn._src.mosaic.conv.gemm.kernel import Gemm
from jbn._src.mosaic.conv.gemm.plan import works
from jbn._src.mosaic.program import Program
from jbn._src.mosaic.target import H100
from jbn.bench import timers
from jbn.bench.networks.workload import Workload

CYCLES_PER_MICROSECOND = 1750


class Sample(NamedTuple):
    config: Config
    microseconds: float


def gemms() -> Iterator[tuple[Program, Gemm]]:
    """The networks' distinct steps that the GEMM takes, fused or not."""
    programs = {}
    for network, training in itertools.product(("ResNet-50", "MobileNetV2"), (True, False)):
        workload = Workload(network, training)
        for contender in ("jbn", "jbn-import") if training and network == "ResNet-50" else ("jbn",):
            with jbn.default_implementation("mosaic"):
                traced = jax.jit(functools.partial(workload.step, contender)).trace(
                    **workload.inputs()
                )
            for equation in explanation.step_equations(traced.jaxpr.jaxpr):
                programs[equation.params["call"].program] = None
    for program in programs:
        if isinstance(kernel := plan(program.step, program.operands, H100).kernel, Gemm):
            yield program, kernel


def candidates(program: Program, count: int, draw: random.Random) -> list[Config]:
    """The estimated best, and other good ones that differ in more than their rings."""
    every = [c for work in works(program.step, program.operands) for c in configs(work, H100)]
    kinds: dict[Any, Config] = {}
    for config in sorted(every, key=lambda config: config.cycles(H100.sms, Cycles())):
        kinds.setdefault(
            (config.work, config.span, config.warpgroups, not config.weights_depth), config
        )
    best, *others = list(kinds.values())[: 2 * count]
    return [best, *draw.sample(others, min(count - 1, len(others)))]


@functools.partial(jax.jit, static_argnums=1)
def _drawn(key: jax.Array, dtype: Any) -> jax.Array:
    return jax.random.uniform(key, (2**28,), dtype, 0.5, 1.5) * (
        1 - 2 * (jax.numpy.arange(2**28) % 2)
    )


def time_all(programs: list[tuple[Program, Config, Any]]) -> list[float]:
    """The microseconds of each program's GEMM."""
    pools = functools.cache(lambda dtype: _drawn(jax.random.key(0), dtype))
    times = []
    for program, group in itertools.groupby(programs, lambda entry: entry[0]):
        arrays = [pools(t.dtype)[: t.size].reshape(t.shape) for t in program.types]
        calls = [functools.partial(compiled.result(), *arrays) for *_, compiled in group]
        runner = timers.Runner([lambda calls=calls: [call() for call in calls]])
        times += [time for name, time in timers.gpu_time(runner).kernels if "jbn_gemm" in name]
    return times


def chosen_time(steps: list[list[Sample]], costs: Cycles) -> float:
    return sum(min(s, key=lambda x: x.config.cycles(H100.sms, costs)).microseconds for s in steps)


def fit(steps: list[list[Sample]]) -> Cycles:
    def errors(logarithms: np.ndarray) -> np.ndarray:
        costs, samples = Cycles(*np.exp(logarithms)), itertools.chain(*steps)
        ratios = [s.config.cycles(H100.sms, costs) / s.microseconds for s in samples]
        return np.log(np.array(ratios) / CYCLES_PER_MICROSECOND)

    return Cycles(*(round(cost) for cost in np.exp(least_squares(errors, np.log(Cycles())).x)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=4, help="timed for each step; default: 4")
    count, draw, programs = parser.parse_args().configs, random.Random(0), []
    with ThreadPoolExecutor() as pool:
        for program, kernel in gemms():
            for config in candidates(program, count, draw):
                run = jax.jit(program.flat(dataclasses.replace(kernel, config=config)))
                programs.append((program, config, pool.submit(run.lower(*program.types).compile)))
    by_step: dict[Program, list[Sample]] = {}
    for (program, config, _), time in zip(programs, time_all(programs), strict=True):
        by_step.setdefault(program, []).append(Sample(config, time))
    steps = list(by_step.values())
    fastest = sum(min(sample.microseconds for sample in step) for step in steps)
    print(f"{len(steps)} steps; their fastest configurations take {fastest:.0f} us in all")
    for name, costs in (("present", Cycles()), ("fitted", fit(steps))):
        print(f"The {name} costs choose {chosen_time(steps, costs):.0f} us: {costs}")


if __name__ == "__main__":
    main()
