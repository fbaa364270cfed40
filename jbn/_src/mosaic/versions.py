"""What differs between the Pallas of jax 0.11 and that of later releases."""

from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion

# Unless told otherwise, 0.12 takes inline code to write its refs, and refuses that of an input.
_read_only: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_ONLY = plgpu.RefType(**_read_only)


def store(ref: Any, value: Array) -> None:
    """Stores in any layout. From 0.12, an assignment refuses those that write part of a line."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
