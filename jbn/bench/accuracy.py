"""Shows that `jbn.models` in bfloat16 are as accurate as the same networks in plain Flax."""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from safetensors.numpy import load_file

from jbn import models
from jbn.bench import cli
from jbn.bench.layers.trial import UNTIMED
from jbn.bench.networks import photographs
from jbn.bench.networks.unfused import variant
from jbn.bench.networks.workload import MODELS, draw_variables, loss_and_gradients
from jbn.bench.report import environment, show_table
from jbn.models.photos import normalize
from jbn.testing import relative_error

CONTENDERS = ("flax", "jbn")
PEAK_RATE = 0.002
"""At five times this the loss oscillates, and any two runs part by chance."""
ERROR_RATIO = 1.25
"""How much of Flax's error jbn may have. Two ways to round differ by chance."""
LOSS_GAP = 0.1
"""How far apart the losses may be, averaged over a tenth of the run, as a share of the first."""

Findings = dict[str, Any]
jit = partial(jax.jit, compiler_options=UNTIMED)


def training(network: str, options: argparse.Namespace) -> Findings:
    """Trains both from one seed on photographs, and compares their first gradients with float64."""
    model = MODELS[network][0](len(photographs.NAMES), dtype="bfloat16")
    variables = draw_variables(model, options.seed)
    batches = partial(photographs.crops, options.batch, options.side, options.seed)
    optimizer = optax.sgd(optax.cosine_decay_schedule(PEAK_RATE, options.steps), momentum=0.9)

    def step(model: models.Network, state: Any, pixels: jax.Array, labels: jax.Array) -> Any:
        variables, momentum = state
        (loss, (_, stats)), grads = loss_and_gradients(
            model.apply, variables, normalize(pixels), labels
        )
        updates, momentum = optimizer.update(grads, momentum)
        params = optax.apply_updates(variables["params"], updates)
        return (stats | {"params": params}, momentum), loss, ravel_pytree(grads)[0]

    start, first_batch = (variables, optimizer.init(variables["params"])), next(batches())
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, variables), start[1]
        exact = jit(partial(step, variant(model.clone(dtype="float64"), "flax")))
        expected = np.asarray(exact(wide, *first_batch)[2])
    found = {}
    for name in CONTENDERS:
        compiled = jit(partial(step, variant(model, name))).lower(start, *first_batch).compile()
        state, losses = start, []
        for batch in itertools.islice(batches(), options.steps):
            state, loss, _ = compiled(state, *batch)
            losses.append(float(loss))
        gradients = compiled(start, *first_batch)[2]
        found[name] = findings(compiled, gradients, expected) | {"losses": losses}
    return found | {"loss_gap": loss_gap(*(found[name]["losses"] for name in CONTENDERS))}


def pretrained(network: str, options: argparse.Namespace) -> Findings:
    """Compares the logits of both with float32, on timm's weights."""
    build, timm_name = MODELS[network]
    exact = variant(build(), "flax")
    variables = models.from_torch(exact, load_file(options.weights / f"{timm_name}.safetensors"))
    images = normalize(next(photographs.crops(options.batch, options.side, options.seed))[0])
    with jax.default_matmul_precision("highest"):
        expected = jit(exact.apply)(variables, images)
    found = {}
    for name in CONTENDERS:
        apply = variant(build(dtype="bfloat16"), name).apply
        compiled = jit(apply).lower(variables, images).compile()
        found[name] = findings(compiled, compiled(variables, images), expected)
    return found


def findings(compiled: jax.stages.Compiled, actual: Any, expected: Any) -> Findings:
    # With no Mosaic GPU kernel, only XLA has been checked.
    kernel_calls = (compiled.as_text() or "").count('custom_call_target="mosaic_gpu')
    return {"error": relative_error(actual, expected), "kernel_calls": kernel_calls}


def loss_gap(expected: Sequence[float], actual: Sequence[float]) -> float:
    tenths = np.array_split(np.subtract(actual, expected), min(10, len(expected)))
    return float(np.abs([tenth.mean() for tenth in tenths]).max() / expected[0])


def run(options: argparse.Namespace) -> bool:
    """Whether jbn is as accurate as Flax, and its losses follow Flax's."""
    if options.side > photographs.LARGEST_CROP:
        raise ValueError(f"--side is {options.side}; expected at most {photographs.LARGEST_CROP}")
    check = training if options.check == "training" else pretrained
    settings = {k: v for k, v in vars(options).items() if isinstance(v, int | str)}
    results = {}
    for network in options.network or ["ResNet-18", "MobileNetV2"]:
        found = results[network] = check(network, options)
        is_as_close = found["jbn"]["error"] <= ERROR_RATIO * found["flax"]["error"] < np.inf
        found["passed"] = is_as_close and found.get("loss_gap", 0) <= LOSS_GAP
        line = {"network": network} | {k: v for k, v in found.items() if k not in CONTENDERS}
        for name, key in itertools.product(CONTENDERS, found["jbn"]):
            value = found[name][key]
            line[f"{name} {key}"] = (
                f"{value[0]:.3g} to {value[-1]:.3g}" if key == "losses" else value
            )
        show_table([line])
        if options.json:
            document = environment() | {"settings": settings, "networks": results}
            options.json.write_text(json.dumps(document) + "\n")
    return all(found["passed"] for found in results.values())


if __name__ == "__main__":
    sys.exit(cli.main(["accuracy", *sys.argv[1:]]))
