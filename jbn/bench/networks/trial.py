"""A network's contenders. It is too large for the float64 reference, so plain Flax stands in."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from jbn.bench.measure import Bind
from jbn.bench.networks.workload import Variables, Workload
from jbn.bench.report import Row
from jbn.bench.timers import Runner
from jbn.testing import relative_error

TOLERANCES = {"logits": 0.05, "running_means": 0.05, "update": 0.5}
"""Two right bfloat16 networks differ by about half of these: rounding flips ReLUs, and each flip
changes a gradient outright. An unrelated update is off by 1 or more."""


class NetworkTrial:
    x64 = False

    def __init__(self, workload: Workload, pool: Executor) -> None:
        self.workload, self.pool, self.row = workload, pool, Row(workload.name, None, {})
        self.flax = prepare_jax(workload, "flax", pool)

    def prepare(self, name: str) -> Bind:
        if name == "torch-compile":
            from jbn.bench.networks import pytorch

            return pytorch.prepare(self.workload, self.pool)
        return self.flax if name == "flax" else prepare_jax(self.workload, name, self.pool)

    def start(self) -> tuple[list[Any], Callable[[Any], dict[str, float]]]:
        input_sets = [self.workload.inputs()]
        expected = functools.cache(lambda: self.workload.outputs(self.flax(input_sets).calls[0]()))
        return input_sets, lambda got: {k: relative_error(got[k], v) for k, v in expected().items()}

    def tolerance(self, name: str, output: str) -> float:
        return TOLERANCES[output]


def prepare_jax(workload: Workload, name: str, pool: Executor) -> Bind:
    """A jitted step that donates its variables, compiled as for a user: with CUDA graphs."""
    donated, example = "variables" if workload.training else (), workload.inputs()
    start = time.perf_counter()
    step = jax.jit(functools.partial(workload.step, name), donate_argnames=donated)
    lowered = step.lower(**example)
    lowering_seconds = time.perf_counter() - start

    def build() -> tuple[jax.stages.Compiled, float]:
        start = time.perf_counter()
        compiled = lowered.compile()
        # Kernels are loaded by the first call.
        jax.block_until_ready(compiled(**jax.tree.map(np.ones_like, example)))
        return compiled, lowering_seconds + time.perf_counter() - start

    built = pool.submit(build)

    def bind(input_sets: Sequence[Any]) -> Runner:
        compiled, seconds = built.result()
        # Copied, since a CPU would otherwise update the NumPy arrays that all contenders share.
        inputs = jax.device_put(jax.tree.map(np.copy, input_sets[0]))

        def call() -> tuple[jax.Array, Variables]:
            logits, updated = compiled(**inputs)
            inputs["variables"] = updated or inputs["variables"]
            return logits, updated

        memory = compiled.memory_analysis()
        temporary = memory.temp_size_in_bytes if memory else None
        return Runner([call], jax.block_until_ready, workload.outputs, seconds, temporary)

    return bind
