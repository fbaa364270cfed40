"""Builds and calls linen and NNX layers in one way."""

import jax
import pytest
from flax import linen as nn

import jbn
import jbn.linen

try:
    from flax import nnx
except (ImportError, AttributeError):
    # NNX may lag behind the newest JAX, but must load on any that the flax extra allows.
    if jax.__version_info__ <= (0, 11, 2):
        raise
    nnx = None
else:
    import jbn.nnx

needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx cannot be imported on this JAX")


def linen_layer(library, name, x, **options):
    """Returns a layer's variables, and `apply(variables, x) -> (y, variables)`."""
    if "BatchNorm" in name:
        options.setdefault("use_running_average", False)
    layer = getattr(jbn.linen if library is jbn else nn, name)(**options)

    def apply(variables, x, **call):
        y, changed = layer.apply(variables, x, mutable="batch_stats", **call)
        return y, variables | changed

    return jax.jit(layer.init)(jax.random.key(0), x), apply


def nnx_layer(library, name, x, **options):
    sizes = [x.shape[options.get("axis", -1)]]
    if "Conv" in name:
        sizes.append(options.pop("features"))
    layer = getattr(jbn.nnx if library is jbn else nnx, name)(*sizes, **options, rngs=nnx.Rngs(0))
    graph, state = nnx.split(layer)

    def apply(state, x, **call):
        layer = nnx.merge(graph, state, copy=True)
        return layer(x, **call), nnx.state(layer)

    return state, apply


MAKERS = [
    pytest.param(linen_layer, id="linen"),
    pytest.param(nnx_layer, id="nnx", marks=needs_nnx),
]
