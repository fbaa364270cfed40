"""An epilogue's per-channel totals, from a thread's running sums to the step's result."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.norm import launches
from jbn._src.mosaic.tiles import Tile, store
from jbn._src.steps.moments import MomentSums
from jbn._src.steps.reduce_map import Reduction, State


def partial_types(reduction: Reduction | None, parts: int, channels: int) -> list[Any]:
    """The arrays in which `parts` workers each store their state."""
    fields = reduction.fields if reduction else 0
    return [jax.ShapeDtypeStruct((parts, channels), jnp.float32)] * fields


def add(
    reduction: Reduction | None, state: State, tiles: Sequence[tuple[Any, Any]], vectors: Any
) -> State:
    return list(substitutes.call(reduction.add, state, tiles, vectors)) if reduction else state


def store_partial(
    reduction: Reduction | None, state: State, tile: Tile, refs: Sequence[Any]
) -> None:
    """Merges `state` down the rows of its tile."""
    if reduction:
        merged = substitutes.call(
            functools.partial(reduction.merge, across=tile.across(0)), [state]
        )
        for ref, total in zip(refs, merged, strict=True):
            store(ref, total)


def result(reduction: Reduction | None, partials: Sequence[Array], channels: int) -> Any:
    """The step's totals, in one more launch."""
    if isinstance(reduction, MomentSums):
        return jax.tree.map(lambda v: v[:channels], launches.merged(reduction, partials))
    # For plain sums XLA needs one launch too, and compiles it sooner.
    return reduction and reduction.result([partial[:, :channels].sum(0) for partial in partials])
