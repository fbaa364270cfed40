"""Converts between a model's variables and a state dict with timm's names."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jbn.models.network import Network

Path = tuple[str, ...]

_TENSORS = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# A layer is named after its convolution in timm. These are the norms that follow them.
_NORMS = {
    "conv1": "bn1",
    "conv2": "bn2",
    "conv3": "bn3",
    "downsample_0": "downsample_1",
    "conv_stem": "bn1",
    "conv_pw": "bn1",
    "conv_dw": "bn2",
    "conv_pwl": "bn3",
    "conv_head": "bn2",
}
_NORMS_WITHOUT_EXPANSION = {"conv_dw": "bn1", "conv_pw": "bn2"}
# By rank: where PyTorch's axes are in Flax's tensor.
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def from_torch(model: Network, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `model`'s float32 variables, from NumPy arrays under timm's names.

    A prefix that all names share is ignored, such as the `module.` of `DataParallel`.

    Raises:
        ValueError: A tensor is missing, has the wrong shape, or has no place in `model`.
    """
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    wanted = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), images))
    shared = os.path.commonprefix(list(state_dict))  # noqa: RUF071  # These are not paths.
    prefix = shared[: shared.rfind(".") + 1]
    names = {path: prefix + name for path, name in _torch_names(wanted).items()}
    title = type(model).__name__
    # A deeper network's weights would otherwise load, and give wrong answers.
    for name in sorted(state_dict.keys() - names.values()):
        if not name.endswith(".num_batches_tracked"):
            raise ValueError(f"state_dict holds {name!r}, which has no place in {title}")
    variables = {}
    for path, name in names.items():
        axes = _TORCH_AXES[wanted[path].ndim]
        shape = tuple(wanted[path].shape[axis] for axis in axes)
        if name not in state_dict:
            raise ValueError(f"state_dict lacks {name!r}, of shape {shape}, which {title} needs")
        tensor = np.asarray(state_dict[name], np.float32)
        if tensor.shape != shape:
            raise ValueError(f"{name!r} must have shape {shape} for {title}, got {tensor.shape}")
        variables[path] = np.transpose(tensor, np.argsort(axes).tolist())
    return jax.device_put(unflatten_dict(variables))


def to_torch(variables: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns a model's variables as NumPy arrays under timm's names: `from_torch`'s inverse."""
    flat = flatten_dict(jax.device_get(dict(variables)))
    return {
        name: flat[path].transpose(_TORCH_AXES[flat[path].ndim]).copy()
        for path, name in _torch_names(flat).items()
    }


def _torch_names(variables: Mapping[Path, Any]) -> dict[Path, str]:
    is_resnet = ("params", "conv1", "kernel") in variables
    names = {}
    for path in variables:
        _, *blocks, layer, tensor = path
        if layer == "classifier":
            layer = "fc" if is_resnet else layer
        elif tensor != "kernel":
            layer = (_NORMS_WITHOUT_EXPANSION if blocks == ["blocks_0_0"] else _NORMS)[layer]
        names[path] = re.sub(r"_(?=\d)", ".", ".".join([*blocks, layer, _TENSORS[tensor]]))
    return names
