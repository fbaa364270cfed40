"""The whole networks that are timed, as each contender builds them, with inputs and a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

import jbn.linen
from jbn import models
from jbn.bench.layers.plain import ACTIVATIONS

MODELS: dict[str, tuple[type[models.Network], str]] = {
    "ResNet-18": (models.ResNet18, "resnet18"),
    "ResNet-50": (models.ResNet50, "resnet50"),
    "MobileNetV2": (models.MobileNetV2, "mobilenetv2_100"),
}
"""Each model's class, and its name in timm."""

LEARNING_RATE = 0.01

Variables = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """A network's training step or its inference, on a batch of NHWC images."""

    network: str
    training: bool
    shape: tuple[int, ...] = (128, 224, 224, 3)
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        mode = "training" if self.training else "inference"
        return f"{self.network} {mode} {'x'.join(map(str, self.shape))} {self.dtype}"

    @property
    def model(self) -> models.Network:
        return MODELS[self.network][0](dtype=self.dtype)

    def inputs(self) -> dict[str, Any]:
        """`variables`, `images` and `labels`, in NumPy: the same for every contender."""
        return {"variables": draw_variables(self.model), **draw_batch(self.shape, self.dtype)}

    def step(
        self, contender: str, variables: Variables, images: jax.Array, labels: jax.Array
    ) -> tuple[Any, Variables]:
        """The logits and, in training, the variables after one step of plain SGD."""
        apply = variant(self.model, contender).apply
        apply = jbn.fuse(apply) if contender == "jbn-fuse" else apply
        if not self.training:
            return apply(variables, images, train=False), {}
        (_, (logits, state)), gradients = loss_and_gradients(apply, variables, images, labels)
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, variables["params"], gradients)
        return logits, state | {"params": params}

    def outputs(self, stepped: tuple[Any, Variables]) -> dict[str, np.ndarray]:
        """What is checked of a first step."""
        logits, after = jax.device_get(stepped)
        outputs = {"logits": np.asarray(logits, np.float32)}
        if self.training:
            old, new = flatten_dict(draw_variables(self.model)), flatten_dict(after)
            for output, part in (("running_means", "mean"), ("update", "params")):
                changes = [(new[path] - old[path]).ravel() for path in old if part in path]
                outputs[output] = np.concatenate(changes)
        return outputs


@cache
def draw_batch(shape: tuple[int, ...], dtype: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(1)
    # Each image has a colour of its own: white noise alone would give them all the same logits.
    colours = random.standard_normal((shape[0], 1, 1, shape[-1]), np.float32)
    images = colours + random.standard_normal(shape, np.float32)
    return {
        "images": images.astype(dtype),
        "labels": random.integers(1000, size=shape[0], dtype=np.int32),
    }


@cache
def draw_variables(model: models.Network) -> Variables:
    """Random variables under which rounding errors grow slowly, as they do after training.

    Flax's initial ones amplify any difference at every layer, and take long to compile.
    """
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    specs = jax.eval_shape(variant(model, "flax").init, jax.random.key(0), images)
    random = np.random.default_rng(0)

    def draw(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        mean, std = {
            "kernel": (0, math.prod(shape[:-1]) ** -0.5),
            "scale": (0.5, 0.1),
            "bias": (0.5, 0.1),  # One value in six is cut off by a ReLU.
            "mean": (0, 0.1),
            "var": (0.25, 0.025),
        }[path[-1]]
        return mean + std * random.standard_normal(shape, np.float32)

    return unflatten_dict({p: draw(p, spec.shape) for p, spec in flatten_dict(specs).items()})


def loss_and_gradients(
    apply: Callable[..., Any], variables: Variables, images: jax.Array, labels: jax.Array
) -> tuple[tuple[jax.Array, tuple[jax.Array, Variables]], Variables]:
    """`(loss, (logits, next statistics))`, and the gradients of the parameters."""

    def loss(params: Variables) -> tuple[jax.Array, Any]:
        logits, state = apply(
            variables | {"params": params}, images, train=True, mutable="batch_stats"
        )
        wide = jnp.asarray(logits, jnp.promote_types(logits.dtype, jnp.float32))
        return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean(), (logits, state)

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])


class ConvThenBatchNorm(jbn.linen.ConvBatchNorm):
    """A separate `Conv` and `BatchNorm` with `ConvBatchNorm`'s variables. It never defers.

    "flax" and "jbn-fuse" are built from Flax's layers, and "jbn-import" from jbn's. "jbn-layers"
    also passes the activation and the residual to `BatchNorm`.
    """

    contender: str = "flax"

    @nn.compact
    def __call__(
        self, x: jax.Array, *, residual: jax.Array | None = None, return_input: bool = False
    ) -> Any:
        library: Any = nn if self.contender in ("flax", "jbn-fuse") else jbn.linen
        norm_finishes = self.contender == "jbn-layers"
        conv = library.Conv(
            self.features,
            self.kernel_size,
            self.strides,
            self.padding,
            feature_group_count=self.feature_group_count,
            use_bias=False,
            dtype=self.dtype,
        )
        norm = library.BatchNorm(
            self.use_running_average,
            momentum=self.momentum,
            dtype=self.dtype,
            axis_name=self.axis_name,
            **{"activation": self.activation} if norm_finishes else {},
        )
        nn.share_scope(self, conv)
        nn.share_scope(self, norm)
        if norm_finishes:
            y = norm(conv(x), residual=residual)
        else:
            y = norm(conv(x))
            activation = ACTIVATIONS[str(self.activation or "identity")]
            y = activation(y if residual is None else y + residual)
        return (y, x) if return_input else y


def flax_max_pool(x: jax.Array, window: int, *, stride: int, padding: int) -> jax.Array:
    return nn.max_pool(x, (window,) * 2, (stride,) * 2, [(padding, padding)] * 2)


def variant(model: models.Network, name: str) -> models.Network:
    """`model` as it is for "jbn", or else built from separate layers."""
    if name == "jbn":
        return model
    return model.clone(layer=partial(ConvThenBatchNorm, contender=name), pool=flax_max_pool)
