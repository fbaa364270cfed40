"""Mosaic GPU kernels, and what they can run on. Pallas is imported only when one is lowered."""

import concurrent.futures
import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jbn.formulas.sweep import Sweep, Values
from jbn.formulas.view import View

_OLDEST_JAX = (0, 11, 2)
_HOPPER = 9
_H100_CORES = 132
_LONGEST_AXIS = 2**30  # Leaves room to index past the end in 32 bits.


def _gpu() -> Any:
    """The local GPU, or `None` when lowering for one that is elsewhere."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _generation() -> int:
    gpu = _gpu()
    return int(gpu.compute_capability.split(".")[0]) if gpu else _HOPPER


def gpu_obstacle() -> str | None:
    """Why this GPU cannot run the kernels."""
    if _generation() < _HOPPER:
        return f"kernels need a Hopper GPU or newer, got {_gpu().device_kind}"
    return None


def gpu_drawback() -> str | None:
    """Why the kernels are not the default on this GPU."""
    if _generation() != _HOPPER:
        return f"kernels are tested on Hopper GPUs alone, got {_gpu().device_kind}"
    return None


def sweep_obstacle(view: View, tensors: Values) -> str | None:
    """Why the kernels cannot run a sweep over these tensors."""
    if jax.__version_info__ < _OLDEST_JAX:
        return f"kernels need jax {'.'.join(map(str, _OLDEST_JAX))} or newer, got {jax.__version__}"
    if any(tensor.dtype == np.float64 for tensor in tensors.values()):
        return "kernels take float16, bfloat16 and float32, got float64"
    if not view.is_static:
        return f"kernels need a fixed shape, got {view.shape}"
    if 0 in view.shape:
        return f"the array is empty, of shape {view.shape}"
    if not view.is_adjacent:
        return f"kernels need the feature axes to be adjacent, got axes {view.axes}"
    if max(view.rows, view.row_length) > _LONGEST_AXIS:
        return f"kernels take up to 2**30 rows of up to 2**30 elements, got shape {view.shape}"
    return None


def run_sweep(sweep: Sweep, view: View, tensors: Values, channel: Values) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors, from kernels."""
    from jbn.kernels import launch  # noqa: PLC0415

    gpu = _gpu()
    return launch.run(sweep, view, tensors, channel, cores=gpu.core_count if gpu else _H100_CORES)


def interpreted(
    kernels: Callable[..., Sequence[jax.Array]], result_types: Sequence[Any]
) -> Callable[..., Sequence[jax.Array]]:
    """`kernels`, run on the host by Pallas's interpreter, which cannot be lowered in place."""
    compiled = jax.jit(kernels)

    def on_host(*args: np.ndarray) -> list[np.ndarray]:
        from jax.experimental.pallas import mosaic_gpu as plgpu  # noqa: PLC0415

        # The one inline operation is a memory fence, and the interpreter's memory needs none.
        params = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore")
        with (
            plgpu.force_gpu_interpret_mode(params),
            contextlib.redirect_stdout(io.StringIO()) as log,
        ):
            results = [np.asarray(result) for result in compiled(*args)]
        if "RACE DETECTED" in log.getvalue():  # jax 0.11.2 prints a race and goes on.
            raise RuntimeError(log.getvalue()[:1000])
        return results

    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in result_types]

    def in_new_thread(*args: jax.Array) -> list[np.ndarray]:
        # The calling thread may hold a mesh or other context that the interpreter must not see.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(on_host, *map(np.asarray, args)).result()

    return lambda *args: jax.pure_callback(in_new_thread, shapes, *args)
