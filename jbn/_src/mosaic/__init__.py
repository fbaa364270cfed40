"""Mosaic GPU kernels, and what they take. Pallas is imported only when one is lowered."""

import jax

from jbn._src.mosaic import hardware
from jbn._src.mosaic.conv import support
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.sweep import Sweep, Values
from jbn._src.steps.view import View

_OLDEST_JAX = (0, 11, 2)


def _obstacle(tensors: Values) -> str | None:
    """Why no kernel at all can take these tensors."""
    if jax.__version_info__ < _OLDEST_JAX:
        return f"kernels need jax {'.'.join(map(str, _OLDEST_JAX))} or newer, got {jax.__version__}"
    for tensor in tensors.values():
        if not all(isinstance(size, int) for size in tensor.shape):
            return f"kernels need a fixed shape, got {tensor.shape}"
        if not tensor.size:
            return f"the array is empty, of shape {tensor.shape}"
    return None


def _target(interpreted: bool) -> hardware.Hardware:
    return hardware.INTERPRETER if interpreted else hardware.local()


def sweep_obstacle(view: View, tensors: Values) -> str | None:
    """Why the kernels cannot run a sweep over these tensors."""
    if obstacle := _obstacle(tensors):
        return obstacle
    if not view.is_adjacent:
        return f"kernels need the feature axes to be adjacent, got axes {view.axes}"
    if max(view.rows, view.row_length) > hardware.LONGEST_AXIS:
        return f"kernels take up to 2**30 rows of up to 2**30 elements, got shape {view.shape}"
    return None


def run_sweep(
    sweep: Sweep, view: View, tensors: Values, channel: Values, *, interpreted: bool
) -> tuple[Values, Values]:
    """Returns the per-channel results and the output tensors, from kernels."""
    from jbn._src.mosaic.norm import runner

    return runner.run(sweep, view, tensors, channel, _target(interpreted))


def convolution_obstacle(convolution: Convolution, tensors: Values) -> str | None:
    """Why the kernels cannot run a convolution of these tensors."""
    return _obstacle(tensors) or support.obstacle(convolution, tensors)


def convolution_drawback(convolution: Convolution, tensors: Values) -> str | None:
    """Why XLA is the better default for a convolution that the kernels can run."""
    return support.drawback(convolution, tensors)


def run_convolution(
    convolution: Convolution, tensors: Values, channel: Values, *, interpreted: bool
) -> Values:
    """Returns the output tensors, from kernels."""
    from jbn._src.mosaic.conv import runner

    return runner.run(convolution, tensors, channel, _target(interpreted))
