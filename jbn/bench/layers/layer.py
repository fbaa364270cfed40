"""The description of a layer that is timed, and the shapes and name that follow from it."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

Norm = Literal["training", "inference"]
Arrays = dict[str, jax.Array]
"""A layer's inputs or outputs, by name. Functions take their inputs as keyword arguments."""


@dataclass(frozen=True)
class Conv:
    """A convolution padded by half its window. A transposed one has one group."""

    out_channels: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.window - 1) + 1

    @property
    def padding(self) -> int:
        # Rounded down when transposed, so that an even window exactly doubles the size.
        return (self.span - self.transposed) // 2

    def output_side(self, side: int) -> int:
        if self.transposed:
            return (side - 1) * self.stride + self.span - 2 * self.padding
        return (side + 2 * self.padding - self.span) // self.stride + 1

    def divides(self, in_channels: int) -> bool:
        return in_channels % self.groups == self.out_channels % self.groups == 0


@dataclass(frozen=True)
class Layer:
    """A convolution, a batch norm, a residual and an activation, in that order; each is optional.

    Attributes:
        axis: The feature axes. A convolution has one, the second or the last.
        dtype: Of every array but batch norm's parameters, which are float32 or wider.
        residual: Whether one is added. A convolution without a norm then has a bias too.
        gradients: The inputs that are differentiated. With a norm in training, all are.
        with_output: Whether `y` is a result, beside the gradients.
        route: Whether jbn is called by its functions, under `vmap`, or by its modules.
        copies: How many layers `vmap` maps over.
        shares_parameters: Whether `vmap` maps over the data alone.
        prefix: What the name starts with.
    """

    shape: tuple[int, ...]
    conv: Conv | None = None
    norm: Norm | None = None
    axis: tuple[int, ...] = (-1,)
    dtype: str = "bfloat16"
    activation: str | None = None
    residual: bool = False
    masked: bool = False
    gradients: tuple[str, ...] = ()
    with_output: bool = True
    route: Literal["function", "vmap", "linen", "nnx"] = "function"
    copies: int = 1
    shares_parameters: bool = False
    prefix: str = ""

    def __post_init__(self) -> None:
        if len(self.shape) < 2 or min(self.shape) < 1:
            raise ValueError(f"--shape is {self.shape}; expected two or more positive sizes")

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def feature_axes(self) -> tuple[int, ...]:
        return tuple(sorted(axis % len(self.shape) for axis in self.axis))

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.feature_axes)

    @property
    def channels_first(self) -> bool:
        return self.feature_axes == (1,)

    @property
    def space(self) -> str:
        return "DHW"[3 - self.rank :]

    @property
    def layout(self) -> str:
        if self.rank > 3 or self.feature_axes not in ((1,), (self.rank + 1,)):
            return "axis " + ",".join(map(str, self.feature_axes))
        return f"NC{self.space}" if self.channels_first else f"N{self.space}C"

    @property
    def precision(self) -> str | None:
        return "highest" if self.dtype == "float32" else None

    @property
    def in_channels(self) -> int:
        return self.shape[self.axis[0]]

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        if not (conv := self.conv):
            return ()
        channels = (self.in_channels // conv.groups, conv.out_channels)
        inputs, outputs = channels[::-1] if conv.transposed else channels
        window = (conv.window,) * self.rank
        return (outputs, inputs, *window) if self.channels_first else (*window, inputs, outputs)

    @property
    def fan_in(self) -> int:
        return math.prod(self.kernel_shape) // self.conv.out_channels if self.conv else 1

    @property
    def output_shape(self) -> tuple[int, ...]:
        if not (conv := self.conv):
            return self.shape
        kept = {"N": self.shape[0], "C": conv.out_channels}
        sizes = zip(self.layout, self.shape, strict=True)
        return tuple(kept.get(letter) or conv.output_side(size) for letter, size in sizes)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.output_shape[axis] for axis in self.feature_axes)

    @property
    def differentiated(self) -> tuple[str, ...]:
        if self.norm != "training":
            return self.gradients
        return ("x", *["kernel"] * bool(self.conv), "scale", "bias", *["residual"] * self.residual)

    @property
    def bytes_moved(self) -> int:
        """The memory traffic that a call is credited with, in its share of copy speed."""
        x, y = math.prod(self.shape), math.prod(self.output_shape)
        if self.conv:
            results = self.with_output + len({"x", "kernel"} & {*self.differentiated})
            values = results * x + (min(results, 2) + (self.residual and not self.norm)) * y
        elif self.norm == "training":
            values = (8 + 2 * self.residual) * x
        else:
            values = (2 + self.residual + len(self.gradients)) * x
        return self.copies * values * jnp.dtype(self.dtype).itemsize

    @property
    def name(self) -> str:
        words = ["x".join(map(str, self.shape))]
        if self.layout != "NHWC" if self.conv else self.norm:
            words.insert(0, self.layout)
        if self.route == "vmap":
            words.insert(
                0, f"{self.copies} {'batches through' if self.shares_parameters else 'of'}"
            )
        if conv := self.conv:
            window = "x".join([str(conv.window)] * self.rank) + "-tap" * (self.rank == 1)
            sizes = {"stride": conv.stride, "dilation": conv.dilation, "groups": conv.groups}
            words += [f"to {conv.out_channels} {window}"]
            words += [f"{option} {size}" for option, size in sizes.items() if size > 1]
            words += ["transposed"] * conv.transposed
        if self.norm:
            words += ["+res"] * self.residual + ["masked"] * self.masked
            words += [self.dtype, str(self.activation)]
        elif self.conv:
            results = ["y"] * self.with_output + [f"d{name}" for name in self.gradients]
            words += [f"+bias +res {self.activation}"] * self.residual
            words += [self.dtype, ",".join(results)]
        else:
            words += [self.dtype, str(self.activation), "gradient" if self.gradients else "value"]
        return self.prefix + " ".join(words)
