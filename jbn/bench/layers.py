"""The batch norm layers that are timed: the standard eighteen, or one of the user's own."""

import math
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jbn._src.dispatch import Implementation
from jbn.bench.case import Arrays

CPU_BATCH_DIVISOR = 32

IMPLEMENTATIONS: dict[str, Implementation] = {"jbn": None, "jbn-xla": "xla", "jbn-mosaic": "mosaic"}

LAYOUTS: dict[tuple[int, tuple[int, ...]], str] = {
    (4, (3,)): "NHWC",
    (4, (1,)): "NCHW",
    (2, (1,)): "NC",
    (3, (2,)): "NWC",
    (3, (1,)): "NCW",
    (5, (4,)): "NDHWC",
    (5, (1,)): "NCDHW",
}
"""The usual names, by rank and feature axes."""


@dataclass(frozen=True)
class Layer:
    """A batch norm with its activation. Parameters are float32, or float64 in 64-bit mode."""

    shape: tuple[int, ...]
    axis: tuple[int, ...] = (-1,)
    dtype: str = "bfloat16"
    activation: str = "relu"
    residual: bool = False
    masked: bool = False

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if rank < 2 or min(self.shape) < 1:
            raise ValueError(f"--shape is {self.shape}; expected two or more positive sizes")
        if not all(-rank <= axis < rank for axis in self.axis):
            raise ValueError(f"--axis is {self.axis}; expected axes from {-rank} to {rank - 1}")
        if len(set(self.feature_axes)) < len(self.axis) or not self.batch_axes:
            raise ValueError(f"--axis is {self.axis}; expected distinct axes, and not all {rank}")

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis % len(self.shape) for axis in self.axis))

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.feature_axes)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.feature_axes)

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def name(self) -> str:
        axes = "axis " + ",".join(map(str, self.feature_axes))
        layout = LAYOUTS.get((len(self.shape), self.feature_axes), axes)
        sizes = "x".join(map(str, self.shape))
        return f"{layout} {sizes} {self.options_name}"

    @property
    def options_name(self) -> str:
        return f"{'+res ' * self.residual}{'masked ' * self.masked}{self.dtype} {self.activation}"

    def initial_statistics(self) -> Arrays:
        """For a module in training. Their update is dropped: no contender keeps them."""
        return {"mean": jnp.zeros(self.feature_shape), "var": jnp.ones(self.feature_shape)}

    def draw_tensor(self, key: jax.Array) -> jax.Array:
        # Rounded from float32, since a half-precision sampler has few distinct values.
        return jax.random.normal(key, self.shape).astype(self.dtype)

    def draw(self, key: jax.Array) -> Arrays:
        """Random `x`, `scale`, `bias` and, if the layer has them, `residual` and `mask`."""
        x_key, parameters_key, residual_key, mask_key = jax.random.split(key, 4)
        scale, bias = jax.random.uniform(parameters_key, (2, *self.feature_shape))
        inputs = {"x": self.draw_tensor(x_key), "scale": scale + 0.5, "bias": bias - 0.5}
        if self.residual:
            inputs["residual"] = self.draw_tensor(residual_key)
        if self.masked:
            kept = jax.random.bernoulli(mask_key, 0.75, [self.shape[i] for i in self.batch_axes])
            inputs["mask"] = jnp.expand_dims(kept, self.feature_axes)
        return inputs


RESNET50 = (
    Layer((128, 112, 112, 64)),
    Layer((128, 56, 56, 64)),
    Layer((128, 56, 56, 256), residual=True),
    Layer((128, 56, 56, 128)),
    Layer((128, 28, 28, 128)),
    Layer((128, 28, 28, 512), residual=True),
    Layer((128, 28, 28, 256)),
    Layer((128, 14, 14, 256)),
    Layer((128, 14, 14, 1024), residual=True),
    Layer((128, 14, 14, 512)),
    Layer((128, 7, 7, 512)),
    Layer((128, 7, 7, 2048), residual=True),
)

STANDARD = (
    *RESNET50,
    Layer((128, 256, 56, 56), axis=(1,)),
    Layer((128, 256, 14, 14), axis=(1,)),
    Layer((128, 64, 56, 56), axis=(1,), dtype="float32"),
    Layer((128, 56, 56, 64), dtype="float32"),
    Layer((128, 28, 28, 144)),
    Layer((4096, 1024), dtype="float32"),
)


def sized_for_device(layers: Iterable[Any]) -> list[Any]:
    """Dataclasses with a `shape`, with their batch cut down on a CPU."""
    divisor = CPU_BATCH_DIVISOR if jax.default_backend() == "cpu" else 1
    return [replace(it, shape=(it.shape[0] // divisor, *it.shape[1:])) for it in layers]


def chosen_layers(options: Namespace, standard: tuple[Layer, ...] = STANDARD) -> list[Layer]:
    """The layer that the command line describes, or else `standard`, cut down on a CPU."""
    if options.shape:
        layers = [Layer(options.shape, options.axis or (-1,), residual=options.residual)]
    elif options.axis or options.residual:
        raise ValueError("--axis and --residual describe a layer of your own, so need --shape")
    else:
        layers = sized_for_device(standard)
    changes = {name: value for name in ("dtype", "activation") if (value := getattr(options, name))}
    return list(dict.fromkeys(replace(layer, **changes) for layer in layers))
