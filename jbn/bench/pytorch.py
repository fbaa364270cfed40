"""The PyTorch peers. They read the JAX contenders' own buffers, through DLPack."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import jax
import torch
from torch.nn import functional

from jbn.bench.case import Arrays, Bind, Runner, Specs
from jbn.bench.layers import Layer
from jbn.bench.plain import EPSILON

Tensors = dict[str, torch.Tensor]

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda z: z,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "softplus": functional.softplus,
    "abs": torch.abs,
    "power": torch.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "hard_swish": functional.hardswish,
}

PARAMETERS = ("scale", "bias", "dscale", "dbias")


def shares_device_with_jax() -> bool:
    backend = jax.default_backend()
    return backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())


@dataclass(frozen=True)
class TorchTraining:
    """Batch norm and activation, forward and backward: eager, or under `torch.compile`."""

    layer: Layer
    compiled: bool

    def prepare(self, inputs: Specs, pool: Executor) -> Bind:
        # Inductor picks its kernels by timing them, so it compiles later, on a quiet device.
        return self.bind

    def bind(self, input_sets: Sequence[Arrays]) -> Runner:
        forward = self.forward()

        def step(dy: torch.Tensor, leaves: Tensors) -> Tensors:
            y = forward(**leaves)
            gradients = torch.autograd.grad(y, list(leaves.values()), dy)
            return {"y": y} | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}

        def call(arrays: Arrays) -> Callable[[], Tensors]:
            tensors = {name: self.to_torch(name, array) for name, array in arrays.items()}
            dy = tensors.pop("dy")
            return partial(step, dy, {name: t.requires_grad_() for name, t in tensors.items()})

        def outputs(tensors: Tensors) -> Arrays:
            return {name: self.to_jax(name, tensor) for name, tensor in tensors.items()}

        return Runner([call(arrays) for arrays in input_sets], wait, outputs)

    def forward(self) -> Callable[..., torch.Tensor]:
        activation = ACTIVATIONS[self.layer.activation]

        def forward(
            x: torch.Tensor,
            scale: torch.Tensor,
            bias: torch.Tensor,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            z = functional.batch_norm(x, None, None, scale, bias, training=True, eps=EPSILON)
            return activation(z if residual is None else z + residual)

        if not self.compiled:
            return forward
        # Earlier cases would count towards the limit on recompiles, past which PyTorch runs
        # eagerly; `fullgraph` makes any such retreat an error.
        torch.compiler.reset()
        return torch.compile(forward, dynamic=False, fullgraph=True)

    def to_torch(self, name: str, array: jax.Array) -> torch.Tensor:
        """A tensor with the features on axis 1. NHWC comes out as `channels_last`, uncopied."""
        tensor = torch.from_dlpack(array)
        if name in PARAMETERS:
            return tensor.flatten().detach()
        axes = self.layer.feature_axes
        return tensor.movedim(axes, self.torch_axes).flatten(1, len(axes)).detach()

    def to_jax(self, name: str, tensor: torch.Tensor) -> jax.Array:
        if name in PARAMETERS:
            tensor = tensor.reshape(self.layer.feature_shape)
        else:
            tensor = tensor.unflatten(1, self.layer.feature_shape)
            tensor = tensor.movedim(self.torch_axes, self.layer.feature_axes)
        tensor = tensor.detach().contiguous()
        wait({name: tensor})
        return jax.dlpack.from_dlpack(tensor)

    @property
    def torch_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.layer.feature_axes)))


def wait(tensors: Tensors) -> None:
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
