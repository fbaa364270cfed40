"""The named tuples that jbn's functions return."""

from typing import NamedTuple

import jax
from jax import lax


class Moments(NamedTuple):
    """Per-channel statistics of a batch. Every field has the feature axes' shape.

    Attributes:
        mean: The mean, rounded to the statistics' float type.
        var: The biased variance: squared deviations divided by `count`.
        count: How many values were counted, as a float.
        mean_low: What rounding dropped from `mean`. It matters once |mean| is far above the
            standard deviation.
    """

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # type: ignore[assignment]  # Hides tuple.count.
    mean_low: jax.Array | float = 0

    def inv_std(self, epsilon: float = 1e-5) -> jax.Array:
        """Returns `1 / sqrt(var + epsilon)`."""
        return lax.rsqrt(self.var + epsilon)


class Gradients(NamedTuple):
    """Gradients of batch normalization; `None` where the input was `None`."""

    dx: jax.Array
    dscale: jax.Array | None
    dbias: jax.Array | None
    dresidual: jax.Array | None


class RunningStats(NamedTuple):
    """The averaged statistics that inference normalizes with."""

    mean: jax.Array
    var: jax.Array
