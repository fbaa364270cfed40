"""The convolution step: one of three products, between an elementwise prologue and epilogue.

`x`, the kernel and `dy` are the three sides of one trilinear form, and each direction computes one
side from the other two. Prologues and epilogues are hashable values, whose operands are pytrees of
their own types. They see them widened to float32 or more.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jbn._src import checks
from jbn._src.steps import products
from jbn._src.steps.geometry import Direction, Geometry, Shape
from jbn._src.steps.reduce_map import Reduction
from jbn._src.steps.stem import Stem, is_stem
from jbn._src.steps.view import View


@dataclasses.dataclass(frozen=True)
class Prologue(abc.ABC):
    """Gives the source from tensors and vectors. It is then padded, and may be rounded."""

    @abc.abstractmethod
    def __call__(self, tensors: Any, vectors: Any) -> Array: ...

    def before_rounding(self, tensors: Any, vectors: Any, dtype: np.dtype) -> Array:
        """The source, where it is about to be rounded to `dtype`."""
        return self(tensors, vectors)


class Finished(NamedTuple):
    """What an epilogue makes of the product.

    Attributes:
        stored: The outputs, in the epilogue's `dtype`.
        summed: The tensors of the epilogue's reduction.
        input: In a data gradient, the forward direction's source, for the weight gradient.
    """

    stored: tuple[Array, ...]
    summed: Any = None
    input: Array | None = None


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Stores the product in `dtype`. Subclasses compute more from it."""

    dtype: np.dtype

    stores_product: ClassVar[bool] = True
    is_free_in_cudnn: ClassVar[bool] = True

    @property
    def outputs(self) -> int:
        """How many tensors it stores."""
        return 1

    @property
    def reduction(self) -> Reduction | None:
        return None

    @property
    def product_type(self) -> np.dtype:
        """The narrowest type to which the product may be rounded first."""
        return self.dtype

    @property
    def cudnn_type(self) -> np.dtype:
        """The same, where XLA folds the epilogue into a cuDNN call, which works in float32."""
        return self.product_type

    def __call__(self, product: Array, tensors: Any, vectors: Any) -> Finished:
        return Finished((product.astype(self.dtype),))

    def with_xla(self, product: Array, tensors: Any, vectors: Any) -> Finished:
        """The same, from operands that are not yet widened."""
        return self(*widened((product, tensors, vectors), product.dtype))


def widened(tree: Any, like: Any = np.float32) -> Any:
    """Each array in the working type of the type `like`."""
    return jax.tree.map(lambda array: array.astype(checks.working_type(like)), tree)


class Operands(NamedTuple):
    """A convolution's arrays.

    Attributes:
        source: What the window slides over: `x`, or `dy` for the data gradient. With a prologue,
            that one's tensors.
        other: The kernel, or `dy` for the weight gradient.
        source_vectors: The prologue's.
        tensors: The epilogue's, in the product's shape.
        vectors: The epilogue's.
        shortcut: The input and the kernel of the step's `shortcut`.
    """

    source: Any
    other: Array
    source_vectors: Any = None
    tensors: Any = None
    vectors: Any = None
    shortcut: tuple[Array, Array] | None = None


class Results(NamedTuple):
    """The epilogue's outputs and totals, and what else the step asks for."""

    stored: tuple[Array, ...]
    totals: Any = None
    source: Array | None = None
    dkernel: Array | None = None


@dataclasses.dataclass(frozen=True)
class Convolution:
    """What to compute.

    Attributes:
        dtype: That of both sides of the product.
        stores_source: Whether the prologue's result is an output too.
        dkernel_type: If given, a data gradient also computes the weight gradient, in this type.
        shortcut: A second convolution, whose product the epilogue gets as its `tensors`.
        guarded: Whether the XLA path has a primitive that `partitioning` may need.
    """

    direction: Direction
    geometry: Geometry
    dtype: np.dtype
    epilogue: Epilogue
    prologue: Prologue | None = None
    stores_source: bool = False
    dkernel_type: np.dtype | None = None
    shortcut: Geometry | None = None
    guarded: bool = True

    @property
    def source_shape(self) -> Shape:
        return self.geometry.output_shape if self.direction == "data" else self.geometry.input_shape

    @property
    def product_shape(self) -> Shape:
        """Of the forward direction or the data gradient."""
        return self.geometry.input_shape if self.direction == "data" else self.geometry.output_shape

    @property
    def has_both_gradients(self) -> bool:
        return self.dkernel_type is not None

    @property
    def is_training(self) -> bool:
        """Whether it does part of batch norm's training, where any NaN reaches a whole channel."""
        return bool(self.prologue or self.epilogue.reduction or self.has_both_gradients)

    @property
    def overflows_in_cudnn(self) -> bool:
        """Whether the product needs more range than its operands' type, in which cuDNN gives it."""
        return self.dtype == np.float16 and self.epilogue.cudnn_type != self.dtype

    def describe(self, operands: Operands) -> str:
        return self.geometry.describe(self.dtype)

    def _product(
        self, direction: Direction, geometry: Geometry, *sides: Array, dtype: Any
    ) -> Array:
        def by_lax(geometry: Geometry, source: Array, other: Array) -> Array:
            return products.by_lax(direction, geometry, source, other, dtype, guarded=self.guarded)

        # The zeros among a stem's weights would carry a NaN to more pixels.
        if not (is_stem(geometry, self.dtype) and (direction == "weights" or self.is_training)):
            return by_lax(geometry, *sides)
        stem = Stem(geometry, outputs=1)

        def over_blocks(source: Array, other: Array) -> Array:
            inner = by_lax(stem.inner, *stem.rearranged(direction, source, other))
            return stem.restored(direction, inner)

        directly = functools.partial(by_lax, geometry)
        return lax.platform_dependent(*sides, cuda=over_blocks, default=directly)

    def run_with_xla(self, operands: Operands) -> Results:
        geometry, epilogue = self.geometry, self.epilogue
        before, after = jax.tree.map(geometry.spread, (operands.source_vectors, operands.vectors))
        source = operands.source
        if self.prologue:
            source = self.prologue.before_rounding(widened(source, self.dtype), before, self.dtype)
            source = source.astype(self.dtype)

        def finish(dtype: np.dtype) -> Finished:
            product = self._product(self.direction, geometry, source, operands.other, dtype=dtype)
            tensors = operands.tensors
            if self.shortcut and operands.shortcut:
                tensors = self._product("forward", self.shortcut, *operands.shortcut, dtype=dtype)
            return epilogue.with_xla(product, tensors, after)

        exactly = functools.partial(finish, epilogue.product_type)
        if epilogue.cudnn_type == epilogue.product_type:
            finished = exactly()
        else:
            folded = functools.partial(finish, epilogue.cudnn_type)
            finished = lax.platform_dependent(cuda=folded, default=exactly)
        totals = dkernel = None
        if reduction := epilogue.reduction:
            view = View(self.product_shape, (geometry.channel_axis,))
            totals = reduction.result(reduction.whole(view, finished.summed, after))
        if self.has_both_gradients and finished.input is not None:
            x = finished.input.astype(self.dtype)
            dkernel = self._product("weights", geometry, x, source, dtype=self.dkernel_type)
        return Results(finished.stored, totals, source if self.stores_source else None, dkernel)


def gradient_type(primal: np.dtype, dtype: np.dtype) -> np.dtype:
    """A wide kernel's gradient need not pass through the half precision `dtype`."""
    return checks.working_type(dtype) if primal != dtype else dtype
