"""A linen or NNX layer, Flax's or jbn's, as a plain function with given variables."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

import jax

from jbn.bench.case import Arrays, is_peer

Api = Literal["linen", "nnx"]


def bind_module(
    api: Api, contender: str, kind: str, variables: Arrays, *, in_features: int, **options: Any
) -> Callable[..., jax.Array]:
    """Builds the class named `kind` from linen's `options`. Only NNX needs `in_features`."""
    # Imported late, since NNX does not load on every JAX.
    library = importlib.import_module(f"{'flax' if is_peer(contender) else 'jbn'}.{api}")
    build = getattr(library, kind)
    if api == "linen":
        params = dict(variables)
        running = {name: params.pop(name) for name in ("mean", "var") if name in params}
        return build(**options).bind(
            {"params": params, "batch_stats": running}, mutable="batch_stats"
        )

    from flax import nnx

    graph, state = abstract_nnx_module(build, in_features, **options)
    module = nnx.merge(graph, state, copy=True)
    nnx.update(module, variables)
    return module


@functools.cache  # Or an eager call would mostly time the initializers.
def abstract_nnx_module(build: Callable[..., Any], in_features: int, **options: Any) -> Any:
    from flax import nnx

    if "features" in options:
        options["out_features"] = options.pop("features")
    return nnx.split(nnx.eval_shape(lambda: build(in_features, **options, rngs=nnx.Rngs(0))))
