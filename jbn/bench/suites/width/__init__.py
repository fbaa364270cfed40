"""Layers that nobody tuned for, drawn from a seed, through the functions, vmap, linen and NNX."""

import importlib
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jbn.bench.case import Arrays, Case, Jitted, Suite
from jbn.bench.suites import convolution, inference, training
from jbn.bench.suites.width import fused
from jbn.bench.suites.width.sampling import CPU_LIMITS, GPU_LIMITS, AnyLayer, Traits, sample

BUILDERS: dict[str, Callable[..., Case]] = {
    "norm training": training.case,
    "norm inference": inference.case,
    "conv": convolution.case,
    "conv transpose": convolution.case,
    "fused training": fused.case,
    "fused inference": fused.case,
}


TENSORS = ("x", "dy", "residual", "mask")


def vmapped(single: Case, copies: int, shares_parameters: bool) -> Case:
    """An ensemble, whose copies have parameters of their own, or one layer on several batches."""

    def mapped(function: Callable[..., Arrays], /, **inputs: jax.Array) -> Arrays:
        shared = {k: v for k, v in inputs.items() if shares_parameters and k not in TENSORS}
        own = {k: v for k, v in inputs.items() if k not in shared}
        return jax.vmap(partial(function, **shared))(**own)

    def contender(name: str) -> Jitted:
        jitted: Any = single.contender(name)
        return Jitted(partial(mapped, jitted.function))

    def draw(key: jax.Array) -> Arrays:
        if not shares_parameters:
            return jax.vmap(single.draw)(jax.random.split(key, copies))
        # The same examples in other orders, since `dy` is drawn to suit the parameters.
        return {
            k: jnp.stack([jnp.roll(v, n, 0) for n in range(copies)]) if k in TENSORS else v
            for k, v in single.draw(key).items()
        }

    return replace(
        single,
        name=f"{copies} {'batches through' if shares_parameters else 'of'} {single.name}",
        draw=draw,
        reference=partial(mapped, single.reference),
        bytes_moved=copies * single.bytes_moved,
        contender=contender,
    )


def case(number: int, traits: Traits, layer: AnyLayer) -> Case:
    built = BUILDERS[traits.kind](layer, traits.route if traits.route in ("linen", "nnx") else None)
    if traits.route == "vmap":
        built = vmapped(built, traits.copies, traits.shares_parameters)
    name = f"{number:02}: {traits.kind}, {traits.route}, {built.name}"
    return replace(built, name=name, x64=traits.dtype == "float64")


def has_nnx() -> bool:
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        print(f"The NNX cases are left out, since flax.nnx does not load: {error}", file=sys.stderr)
        return False
    return True


def cases(options: Namespace) -> list[Case]:
    if options.shape or options.axis or options.residual or options.dtype or options.activation:
        raise ValueError("width draws its own layers; choose among them with --seed and --case")
    limits = CPU_LIMITS if jax.default_backend() == "cpu" else GPU_LIMITS
    with_nnx = has_nnx()
    return [
        case(number, traits, layer)
        for number, (traits, layer) in enumerate(sample(options.seed or 0, limits), 1)
        if with_nnx or traits.route != "nnx"
    ]


SUITE = Suite(
    title="Layers drawn at random, beside plain JAX or Flax",
    traffic="what each layer's own suite does, and a fused layer's convolution alone",
    peers=("plain",),
    optional_peers=("plain-stable",),
    own=("jbn",),
    cases=cases,
)
