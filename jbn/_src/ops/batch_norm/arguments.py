"""Checks batch normalization's arguments and brings them to one form."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn._src import checks, dispatch
from jbn._src.results import Moments
from jbn._src.steps.batch_norm import Parameters
from jbn._src.steps.moments import Input
from jbn._src.steps.view import View
from jbn.activations import Activation, Identity

Axis = int | Sequence[int]
Groups = Sequence[Sequence[int]] | None


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mapped axis, and for each index along it the group that it shares statistics with."""

    axis_name: Hashable
    group_of: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything static about a call. `unfused` tells that a callable is applied afterwards."""

    caller: dispatch.Caller
    view: View
    epsilon: float = 0.0
    activation: Activation = Identity()  # noqa: RUF009  # It is frozen.
    unfused: bool = False
    devices: Devices | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", checks.number("epsilon", self.epsilon, low=0.0))


def view_of(x: Array, axis: Any) -> View:
    if x.ndim < 2:
        raise ValueError(f"x must have rank 2 or more, got shape {x.shape}")
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    if not all(map(checks.is_integer, axes)):
        raise TypeError(f"axis must be an int or a sequence of ints, got {axis!r}")
    if not all(-x.ndim <= a < x.ndim for a in axes):
        raise ValueError(f"axis must be in [{-x.ndim}, {x.ndim}) for x of {x.shape}, got {axis}")
    distinct = sorted({int(a) % x.ndim for a in axes})
    if len(distinct) != len(axes) or not 0 < len(axes) < x.ndim:
        raise ValueError(
            f"axis must name distinct axes of x {x.shape}, at least one and not all, got {axis}"
        )
    return View(x.shape, tuple(distinct))


def tensors_of(x: Array, residual: Any = None, mask: Any = None) -> Input:
    if residual is not None:
        residual = checks.shaped_like("residual", residual, "x", x)
    if mask is not None:
        mask = checks.array("mask", mask)
        if mask.dtype != bool:
            raise TypeError(f"mask must be boolean, got {mask.dtype}")
        sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
        if mask.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
            raise ValueError(f"mask must broadcast to x's shape {x.shape}, got {mask.shape}")
        mask = jnp.expand_dims(mask, range(x.ndim - mask.ndim))
    return Input(x, residual, mask)


def per_channel(view: View, name: str, value: Any) -> Array:
    """Returns a float array of the feature shape or its broadcast form."""
    return checks.per_channel(name, value, f"axes {view.axes} of x", view.shape, view.axes)


def parameters_of(view: View, scale: Any, bias: Any) -> Parameters:
    given = zip(Parameters._fields, (scale, bias), strict=True)
    return Parameters(*(None if v is None else per_channel(view, name, v) for name, v in given))


def moments_of(name: str, moments: Any, shape: tuple[int, ...] | None = None) -> Moments:
    """Returns `moments` with every field an array of one shape. Counts may come as scalars."""
    if not isinstance(moments, Moments):
        raise TypeError(f"{name} must be a jbn.Moments, got {type(moments).__name__}")
    shape = jnp.shape(moments.mean) if shape is None else shape
    fields = []
    for field, value in moments._asdict().items():
        label, optional = f"{name}.{field}", field in ("count", "mean_low")
        array = checks.array(label, value) if optional else checks.float_array(label, value)
        if array.shape != shape and not (optional and array.ndim == 0):
            raise ValueError(f"{label} must have shape {shape}, got {array.shape}")
        fields.append(array)
    dtype = checks.working_type(fields[0].dtype, fields[1].dtype)
    return Moments(*(jnp.broadcast_to(field.astype(dtype), shape) for field in fields))


def devices_of(axis_name: Any, groups: Any) -> Devices | None:
    if axis_name is None:
        if groups is not None:
            raise ValueError(f"axis_index_groups needs an axis_name, got {groups} without one")
        return None
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        size = lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"axis_name must name an axis of an enclosing vmap or shard_map, got {axis_name!r}"
        ) from error
    if groups is None:
        return Devices(axis_name, (0,) * size)
    try:
        members = sorted((index, number) for number, group in enumerate(groups) for index in group)
    except TypeError as error:
        raise TypeError(f"axis_index_groups must be lists of ints, got {groups!r}") from error
    if [index for index, _ in members] != list(range(size)):
        raise ValueError(f"axis_index_groups must hold each of 0..{size - 1} once, got {groups}")
    return Devices(axis_name, tuple(number for _, number in members))
