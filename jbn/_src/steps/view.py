"""A tensor seen as channels: `[outer, channels, inner]` where its feature axes are adjacent."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

BITS = 8  # Rows of a boolean tensor that share a byte.
_WIDE_ROW = 64  # Elements that fill a 128-byte line in half precision.
_LONG_ROW = 1024  # Elements beside which one partly used line costs little.


def is_small(size: int, row_length: int) -> bool:
    """Whether launches cost more than reading a tensor in the narrow strips that fit its rows."""
    return size <= max(2**18, 2**13 * math.gcd(row_length, _WIDE_ROW) ** 2)


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor's shape and its feature axes, non-negative and ascending."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def is_static(self) -> bool:
        """False for the symbolic shapes of `jax.export`."""
        return all(isinstance(size, int) for size in self.shape)

    @property
    def is_adjacent(self) -> bool:
        return self.axes[-1] - self.axes[0] + 1 == len(self.axes)

    @property
    def outer(self) -> int:
        return math.prod(self.shape[: self.axes[0]])

    @property
    def channels(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def inner(self) -> int:
        return math.prod(self.shape[self.axes[-1] + 1 :])

    @property
    def fold(self) -> int:
        """How many outer indices make one row, so that rows of few channels span whole lines."""
        if self.inner > 1 or self.channels in (4, 8, 16, 32) or self.channels >= _LONG_ROW:
            return 1
        if is_small(self.outer * self.channels, self.channels):  # Folding takes more launches.
            return 1
        return math.gcd(self.outer, _WIDE_ROW // math.gcd(self.channels, _WIDE_ROW))

    @property
    def rows(self) -> int:
        return self.outer // self.fold

    @property
    def row_length(self) -> int:
        return self.fold * self.channels * self.inner

    @property
    def can_pack(self) -> bool:
        return self.is_static and self.is_adjacent and 0 not in self.shape and self.rows % BITS == 0

    def spread(self, vector: Array) -> Array:
        """Makes per-channel values broadcast against the tensor."""
        return jnp.expand_dims(vector, self.reduced_axes)

    def pack(self, flags: Array) -> Array:
        """Packs a boolean tensor into bytes: row `8 * i + j` becomes bit `j` of row `i`."""
        bits = flags.reshape(-1, BITS, self.row_length).astype(jnp.uint8) << _bit_numbers()
        return bits.sum(1, dtype=jnp.uint8)

    def unpack(self, packed: Array) -> Array:
        """The inverse of `pack`."""
        return ((packed[:, None] >> _bit_numbers()) & 1 != 0).reshape(self.shape)


def _bit_numbers() -> Array:
    return lax.broadcasted_iota(jnp.uint8, (1, BITS, 1), 1)
