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
        return as_jax(tensor)

    @property
    def torch_axes(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.layer.feature_axes)))


@dataclass(frozen=True)
class TorchConvolution:
    """An eager NHWC convolution and its `gradients`; with an `activation`, bias and residual."""

    stride: int
    padding: int
    groups: int
    gradients: tuple[str, ...]
    activation: str | None

    def prepare(self, inputs: Specs, pool: Executor) -> Bind:
        return self.bind

    def bind(self, input_sets: Sequence[Arrays]) -> Runner:
        # As for JAX's contenders: cuDNN's algorithms are timed, and float32 keeps its bits.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False

        def call(arrays: Arrays) -> Callable[[], Tensors]:
            tensors = {name: self.to_torch(name, array) for name, array in arrays.items()}
            wait(tensors)
            return partial(self.step, tensors)

        def outputs(tensors: Tensors) -> Arrays:
            orders = {name: (2, 3, 1, 0) if name == "dkernel" else (0, 2, 3, 1) for name in tensors}
            return {name: as_jax(t.permute(orders[name])) for name, t in tensors.items()}

        return Runner([call(arrays) for arrays in input_sets], wait, outputs)

    def step(self, tensors: Tensors) -> Tensors:
        x, kernel, bias = tensors["x"], tensors["kernel"], tensors.get("bias")
        y = functional.conv2d(x, kernel, bias, self.stride, self.padding, groups=self.groups)
        if self.activation:
            y = ACTIVATIONS[self.activation](y + tensors["residual"])
        leaves = [tensors[name] for name in self.gradients]
        found = torch.autograd.grad(y, leaves, tensors["dy"]) if leaves else ()
        return {"y": y} | {f"d{name}": g for name, g in zip(self.gradients, found, strict=True)}

    def to_torch(self, name: str, array: jax.Array) -> torch.Tensor:
        """A `channels_last` tensor in PyTorch's order of axes. Only the kernel is copied."""
        tensor = torch.from_dlpack(array)
        if name == "kernel":
            tensor = tensor.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
        elif name != "bias":
            tensor = tensor.permute(0, 3, 1, 2)
        return tensor.detach().requires_grad_(name in self.gradients)


def as_jax(tensor: torch.Tensor) -> jax.Array:
    # Flat, since PyTorch leaves any stride on an axis of size 1, and JAX reads a layout from it.
    flat = tensor.detach().contiguous().view(-1)
    wait({"flat": flat})
    return jax.dlpack.from_dlpack(flat).reshape(tuple(tensor.shape))


def wait(tensors: Tensors) -> None:
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
