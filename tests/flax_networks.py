"""`jbn.models`' architectures in plain Flax, with random variables and a loss to compare on."""

import functools
import math

import flax.linen as nn
import jax
import numpy as np
import optax

from jbn.linen import ConvBatchNorm


class ConvThenBatchNorm(ConvBatchNorm):
    """Flax's two layers, under the arguments and variable names of jbn's one."""

    @nn.compact
    def __call__(self, x, *, residual=None, return_input=False):
        conv = nn.Conv(
            self.features,
            self.kernel_size,
            self.strides,
            self.padding,
            feature_group_count=self.feature_group_count,
            use_bias=False,
            dtype=self.dtype,
        )
        norm = nn.BatchNorm(self.use_running_average, momentum=self.momentum, dtype=self.dtype)
        nn.share_scope(self, conv)
        nn.share_scope(self, norm)
        y = norm(conv(x)) + (0 if residual is None else residual)
        y = getattr(jax.nn, self.activation or "identity")(y)
        return (y, x) if return_input else y


def max_pool(x, window, *, stride, padding):
    return nn.max_pool(x, (window,) * 2, (stride,) * 2, [(padding, padding)] * 2)


def variant(model, name):
    """`model` as it is for "jbn", or in plain Flax for "flax"."""
    return {"jbn": model, "flax": model.clone(layer=ConvThenBatchNorm, pool=max_pool)}[name]


@functools.cache
def draw_variables(model):
    """Random variables under which rounding errors grow slowly. `init` takes long to compile."""
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), "float32")
    specs = jax.eval_shape(variant(model, "flax").init, jax.random.key(0), images)
    random = np.random.default_rng(0)

    def draw(path, spec):
        kernel = 0, math.prod(spec.shape[:-1]) ** -0.5
        normals = {"kernel": kernel, "mean": (0, 0.1), "var": (0.25, 0.025)}
        mean, std = normals.get(path[-1].key, (0.5, 0.1))
        return mean + std * random.standard_normal(spec.shape, np.float32)

    return jax.tree.map_with_path(draw, specs)


def loss_and_gradients(model, variables, images, labels):
    """`(loss, (logits, next statistics))`, and the gradients of the parameters."""

    def loss(params):
        logits, state = model.apply(
            variables | {"params": params}, images, train=True, mutable="batch_stats"
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), (logits, state)

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])
