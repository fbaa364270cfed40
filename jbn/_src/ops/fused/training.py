"""A fused layer in training. The per-channel arithmetic between links is plain JAX.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
from jax import Array, lax

from jbn._src import checks, sharding
from jbn._src.autodiff import vary_at_once
from jbn._src.ops.batch_norm import rules as norms
from jbn._src.ops.batch_norm.arguments import Options, devices_of
from jbn._src.ops.batch_norm.collectives import merge_across
from jbn._src.ops.fused.link import Link
from jbn._src.ops.pending import Pending
from jbn._src.results import Moments
from jbn._src.steps import fusion
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.sweep import Values
from jbn.activations import Identity


def _with_residual(y: Pending, residual: Pending | None) -> Pending:
    if residual is None:
        return y
    is_affine = residual.activation == Identity() and len(residual.tensors) == 1
    if not (residual.terms and is_affine and (residual.axis, residual.dtype) == (y.axis, y.dtype)):
        return dataclasses.replace(y, tensors=y.tensors | {"residual": residual.value()})
    tensors = y.tensors | {"residual": residual.tensors["x"]}
    terms = fusion.with_residual_terms(y.terms, residual.terms)
    return dataclasses.replace(y, tensors=tensors, terms=terms)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(
    options: Options,
    geometry: Geometry,
    returns_input: bool,
    x: Pending,
    kernel: Array,
    parameters: Values,
    residual: Pending | None,
) -> tuple[Pending, Moments, Array | None]:
    """The output, its moments, and the finished input if `returns_input`."""

    def local(axis_name: Hashable, tensors: Values, shared: tuple[Values, Array]) -> Any:
        link = Link(
            options.operation,
            geometry.with_batch(tensors["x"].shape[0]),
            options.implementation,
            x.activation,
            returns_input,
            feeds_residual_sum=residual is not None,
        )
        y, batch, finished = link(tensors, vary_at_once(shared[0], like=tensors), shared[1])
        for devices in filter(None, (devices_of(axis_name, None), options.devices)):
            batch = merge_across(batch, devices)
        return (y, finished), batch

    (y, finished), batch = sharding.over_batch(local, x.tensors, (x.terms, kernel))
    parameters = norms.canonical(options, parameters, checks.working_type(y.dtype))
    terms = norms.only(norms.coefficients(options, batch._asdict() | parameters), *norms.TERMS)
    axis = geometry.channel_axis - y.ndim
    pending = Pending({"x": y}, terms, options.activation, axis, options.implementation)
    return _with_residual(pending, residual), batch, finished


@jax.jit
def shifted(batch: Moments, shift: Array) -> Moments:
    """The moments of the same values plus `shift`."""
    shift = shift.astype(batch.mean.dtype) * (batch.count > 0)
    mean = batch.mean + shift
    added = mean - batch.mean  # Knuth's two-sum: what `mean` lacks is exact.
    lost = lax.stop_gradient((batch.mean - (mean - added)) + (shift - added))
    return batch._replace(mean=mean, mean_low=batch.mean_low + lost)
