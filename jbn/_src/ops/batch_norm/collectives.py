"""Per-channel values across a mapped axis: one all-reduce each, differentiated by plain JAX."""

import jax.numpy as jnp
from jax import Array, lax

from jbn._src.ops.batch_norm.arguments import Devices
from jbn._src.results import Moments
from jbn._src.steps.moments import MomentSums, PivotedSums
from jbn._src.steps.reduce_map import along


def _gather_group(values: Array, devices: Devices) -> Array:
    """Stacks every device's `values`, with zeros for those outside this device's group."""
    index, group_of = lax.axis_index(devices.axis_name), jnp.array(devices.group_of)

    def only(chosen: Array, stacked: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * values.ndim), stacked, 0.0)

    # Unlike all_gather's, a psum's result is known to be the same on every device.
    stacked = lax.psum(only(jnp.arange(len(group_of)) == index, values), devices.axis_name)
    return only(group_of == group_of[index], stacked) if any(devices.group_of) else stacked


def sum_across(values: Array, devices: Devices) -> Array:
    """Sums `values` over this device's group."""
    if any(devices.group_of):
        return _gather_group(values, devices).sum(0)
    return lax.psum(values, devices.axis_name)


def merge_across(local: Moments, devices: Devices) -> Moments:
    """Merges the moments of this device's group, weighted by count."""
    everyone = Moments(*jnp.unstack(_gather_group(jnp.stack(local), devices), axis=1))
    return MomentSums().merge([PivotedSums.of(everyone)], along((0,))).moments()
