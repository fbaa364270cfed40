"""Runs kernels on the CPU, in Pallas's interpreter, to test them where there is no GPU."""

import concurrent.futures
import contextlib
import io
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jbn._src.mosaic.modules import standard_modes

Kernels = Callable[..., Sequence[jax.Array]]

# The interpreter has one global state, and must not see its caller's mesh or other context.
_THREAD = concurrent.futures.ThreadPoolExecutor(1)
_XLA_THREADS = 16


def require_threads() -> None:
    """A warpgroup that waits at a barrier holds one of XLA's threads, so too few deadlock."""
    if int(os.environ.get("PJRT_NPROC", 0)) < _XLA_THREADS:
        raise RuntimeError(
            f"interpreting kernels needs PJRT_NPROC={_XLA_THREADS} or more in the environment, "
            "set before JAX starts"
        )


def _interpret(kernels: Kernels, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    mode = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with mode, standard_modes(args), contextlib.redirect_stdout(io.StringIO()) as log:
        results = [np.asarray(result) for result in kernels(*args)]
    if "RACE DETECTED" in log.getvalue():  # jax 0.11.2 prints a race and goes on.
        raise RuntimeError(log.getvalue().split("\n\n")[0])
    return results


def as_callback(kernels: Kernels, result_types: Sequence[Any]) -> Kernels:
    """`kernels` as a host callback: the interpreter's effects cannot be lowered in place."""
    compiled = jax.jit(kernels)

    def callback(*args: jax.Array) -> list[np.ndarray]:
        return _THREAD.submit(_interpret, compiled, [np.asarray(a) for a in args]).result()

    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in result_types]
    return lambda *args: jax.pure_callback(callback, shapes, *args)
