"""Which steps a fused layer takes in training: as much of each direction as one kernel can do."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jbn._src.dispatch import Caller
from jbn._src.steps import fused
from jbn._src.steps.batch_norm import GradientSums, Terms
from jbn._src.steps.convolution import Convolution, Epilogue, Operands
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.moments import Input
from jbn.activations import Activation


@dataclasses.dataclass(frozen=True)
class Layer:
    """What a plan depends on.

    Attributes:
        dtype: That of the tensors.
        dkernel_type: That of the weight gradient.
        activation: That of the input, if it is still to be normalized.
        returns_input: Whether the finished input is an output too.
    """

    caller: Caller
    geometry: Geometry
    dtype: np.dtype
    dkernel_type: np.dtype
    activation: Activation | None
    returns_input: bool

    @property
    def convolution(self) -> Convolution:
        """The forward product alone."""
        return Convolution("forward", self.geometry, self.dtype, Epilogue(self.dtype))

    @property
    def data_gradient(self) -> Convolution:
        return dataclasses.replace(self.convolution, direction="data")

    @property
    def weight_gradient(self) -> Convolution:
        return Convolution("weights", self.geometry, self.dtype, Epilogue(self.dkernel_type))

    def _has_kernel_for(self, step: Convolution, source: Any, tensors: Any = None) -> bool:
        kernel: Any = jax.ShapeDtypeStruct(self.geometry.kernel_shape, self.dtype)
        return self.caller.has_kernel_for(step, Operands(source, kernel, tensors=tensors))

    def forward(self, tensors: Input, stores_input: bool) -> Convolution:
        counting = dataclasses.replace(self.convolution, epilogue=fused.TakeMoments(self.dtype))
        if self.activation:
            prologue = fused.Activate(self.activation)
            whole = dataclasses.replace(counting, prologue=prologue, stores_source=stores_input)
            if self._has_kernel_for(whole, tensors):
                return whole
        return counting if self._has_kernel_for(counting, tensors.x) else self.convolution

    def backward(self, tensors: Input, terms: Terms | None) -> Convolution:
        epilogue: Epilogue = fused.AddSkip(self.dtype)
        if self.activation and terms:
            sums = GradientSums.of(self.activation, terms).fields
            epilogue = fused.PullBack(self.dtype, self.activation, sums)
        dy: Any = jax.ShapeDtypeStruct(self.geometry.output_shape, self.dtype)
        for step in self._data_gradients(epilogue):
            source = fused.Output(dy, dy) if step.prologue else dy
            read = pulling(step, tensors, tensors.x if self.returns_input else None)
            if step.is_training and self._has_kernel_for(step, source, read):
                return step
        return self.data_gradient

    def _data_gradients(self, epilogue: Epilogue) -> Iterator[Convolution]:
        """From the most fused to the least."""
        geometry, step = self.geometry, dataclasses.replace(self.data_gradient, epilogue=epilogue)
        # A narrow gradient costs less in a pass of its own, which XLA joins with the one before.
        is_wide = geometry.groups > 1 or geometry.out_channels > geometry.in_channels
        for dkernel_type in (self.dkernel_type, None):
            step = dataclasses.replace(step, dkernel_type=dkernel_type)
            stores = dkernel_type is None
            if is_wide:
                yield dataclasses.replace(
                    step, prologue=fused.OutputGradient(), stores_source=stores
                )
            yield step


def pulling(step: Convolution, tensors: Input, dskip: jax.Array | None) -> fused.Pulling:
    """The tensors that a fused data gradient's epilogue reads."""
    reads_input = step.epilogue.reduction or step.has_both_gradients
    return fused.Pulling(tensors if reads_input else None, dskip)
