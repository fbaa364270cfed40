"""The PyTorch peers. They read the JAX contenders' own buffers, through DLPack."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import torch
from torch.nn import functional

from jbn.bench.layers.layer import Arrays, Layer
from jbn.bench.layers.plain import EPSILON
from jbn.bench.timers import Runner

Tensors = dict[str, torch.Tensor]

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda z: z,
    "abs": torch.abs,
    "power": torch.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "hard_swish": functional.hardswish,
}
"""Those that `functional` does not have under jbn's name."""

PARAMETERS = ("scale", "bias", "dscale", "dbias")


def bind(layer: Layer, compiled: bool, input_sets: Sequence[Arrays]) -> Runner:
    """Batch norm in training, or an NHWC convolution: eager, or under `torch.compile`."""
    forward, names = forward_of(layer), layer.differentiated
    if layer.conv:
        # As for JAX's contenders: cuDNN's algorithms are timed, and float32 keeps its bits.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
    if compiled:
        # Earlier cases would count towards the limit on recompiles, past which PyTorch runs
        # eagerly; `fullgraph` makes any such retreat an error.
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False, fullgraph=True)

    def step(dy: torch.Tensor | None = None, **tensors: torch.Tensor) -> Tensors:
        y = forward(**tensors)
        found = torch.autograd.grad(y, [tensors[name] for name in names], dy) if names else ()
        return {"y": y} | {f"d{name}": g for name, g in zip(names, found, strict=True)}

    def call(arrays: Arrays) -> Callable[[], Tensors]:
        tensors = {k: to_torch(layer, k, x).requires_grad_(k in names) for k, x in arrays.items()}
        wait(tensors)
        return partial(step, **tensors)

    def outputs(tensors: Tensors) -> Arrays:
        return {name: to_jax(layer, name, tensor) for name, tensor in tensors.items()}

    return Runner([call(arrays) for arrays in input_sets], wait, outputs)


def forward_of(layer: Layer) -> Callable[..., torch.Tensor]:
    conv, name = layer.conv, layer.activation or "identity"
    activation = ACTIVATIONS.get(name) or getattr(functional, name)

    def forward(
        x: torch.Tensor,
        kernel: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if conv is None:
            z = functional.batch_norm(x, None, None, scale, bias, training=True, eps=EPSILON)
        else:
            z = functional.conv2d(x, kernel, bias, conv.stride, conv.padding, groups=conv.groups)
        return activation(z if residual is None else z + residual)

    return forward


def to_torch(layer: Layer, name: str, array: jax.Array) -> torch.Tensor:
    """A tensor with the features on axis 1. NHWC comes out as `channels_last`, uncopied."""
    tensor, axes = torch.from_dlpack(array), layer.feature_axes
    if name in PARAMETERS:
        return tensor.flatten().detach()
    if name == "kernel":
        return tensor.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last).detach()
    return tensor.movedim(axes, tuple(range(1, 1 + len(axes)))).flatten(1, len(axes)).detach()


def to_jax(layer: Layer, name: str, tensor: torch.Tensor) -> jax.Array:
    if name in PARAMETERS:
        tensor = tensor.reshape(layer.feature_shape)
    elif name == "dkernel":
        tensor = tensor.permute(2, 3, 1, 0)
    else:
        tensor = tensor.unflatten(1, (-1, *layer.feature_shape[1:]))
        tensor = tensor.movedim(tuple(range(1, 1 + len(layer.axis))), layer.feature_axes)
    # Flat, since PyTorch leaves any stride on an axis of size 1, and JAX reads a layout from it.
    flat = tensor.detach().contiguous().view(-1)
    wait({"flat": flat})
    return jax.dlpack.from_dlpack(flat).reshape(tuple(tensor.shape))


def wait(tensors: Tensors) -> None:
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
