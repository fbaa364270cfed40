"""Mosaic GPU kernels, and what they take. Pallas is imported only when one is lowered."""

from typing import Any

import jax
import numpy as np

from jbn.formulas.sweep import Sweep, Values
from jbn.formulas.view import View
from jbn.kernels import hardware

_OLDEST_JAX = (0, 11, 2)
_LONGEST_AXIS = 2**30  # Leaves room to index past the end in 32 bits.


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


def run_sweep(
    sweep: Sweep, view: View, tensors: Values, channel: Values, *, interpreted: bool
) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors, from kernels."""
    from jbn.kernels import runner

    target = hardware.INTERPRETER if interpreted else hardware.local()
    return runner.run(sweep, view, tensors, channel, target)


def convolution_obstacle(convolution: Any, tensors: Values) -> str | None:
    """Why the kernels cannot run a convolution of these tensors."""
    return "there is no kernel for this convolution"


def convolution_drawback(convolution: Any, tensors: Values) -> str | None:
    """Why XLA is the better default for a convolution that the kernels can run."""
    return None


def run_convolution(
    convolution: Any, tensors: Values, channel: Values, *, interpreted: bool
) -> Values:
    """Returns the output tensors, from kernels."""
    raise NotImplementedError
