"""Mosaic GPU kernels. Pallas is imported only when one is planned."""

from typing import Any

import jax

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.program import Plan, Step
from jbn._src.mosaic.target import HOPPER, Target, require
from jbn._src.steps.reduce_map import ReduceMap

_OLDEST_JAX = (0, 11, 2)


def plan(step: Step, operands: Any, target: Target) -> Plan:
    """The kernel for a step with operands of these types. Raises `Unsupported` if there is none."""
    oldest = ".".join(map(str, _OLDEST_JAX))
    require(
        jax.__version_info__ >= _OLDEST_JAX,
        f"kernels need jax {oldest} or newer, got {jax.__version__}",
    )
    require(target.generation >= HOPPER, f"kernels need a Hopper GPU or newer, got {target.name}")
    for array in jax.tree.leaves(operands):
        is_fixed = all(isinstance(size, int) for size in array.shape)
        require(is_fixed, f"kernels need a fixed shape, got {array.shape}")
        require(array.size, f"the array is empty, of shape {array.shape}")
        is_double = array.dtype == jax.numpy.float64
        require(not (is_double and target.interpreted), "interpreted kernels do not take float64")
    substitutes.require_lowerable(step)
    if isinstance(step, ReduceMap):
        from jbn._src.mosaic.norm import launches

        found = launches.plan(step, operands, target)
    else:
        from jbn._src.mosaic.conv import families

        found = families.plan(step, operands, target)
    if target.generation != HOPPER:
        return found._replace(slower=f"kernels are tested on Hopper GPUs alone, got {target.name}")
    return found
