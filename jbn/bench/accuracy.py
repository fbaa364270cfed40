"""Shows that `jbn.models` in bfloat16 are as accurate as the same networks in plain Flax."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import skimage
from jax.flatten_util import ravel_pytree
from safetensors.numpy import load_file

from jbn import models
from jbn.bench.layers.trial import UNTIMED
from jbn.bench.networks.workload import MODELS, draw_variables, loss_and_gradients, variant
from jbn.bench.report import show_table
from jbn.models.photos import normalize
from jbn.testing import relative_error

PHOTOGRAPHS = (
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "grass",
    "gravel",
    "hubble_deep_field",
    "immunohistochemistry",
    "moon",
    "rocket",
)
LARGEST_CROP = 300
NETWORKS = ("ResNet-18", "MobileNetV2")
CONTENDERS = ("flax", "jbn")
BATCH = 64
STEPS = 300
PEAK_RATE = 0.002
"""At five times this the loss oscillates, and any two runs part by chance."""
ERROR_RATIO = 1.25
"""How much of Flax's error jbn may have. Two ways to round differ by chance."""
LOSS_GAP = 0.1
"""How far apart the losses may be, averaged over a tenth of the run, as a share of the first."""

jit = partial(jax.jit, compiler_options=UNTIMED)


def crops(side: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of uint8 RGB squares of scikit-image's photographs, labelled by source."""
    photos = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    photos = [photo if photo.ndim == 3 else skimage.color.gray2rgb(photo) for photo in photos]
    random = np.random.default_rng(0)

    def crop(photo: np.ndarray) -> np.ndarray:
        top, left = random.integers(np.subtract(photo.shape[:2], side), endpoint=True)
        return photo[top : top + side, left : left + side]

    while True:
        labels = random.integers(len(photos), size=BATCH, dtype=np.int32)
        yield np.stack([crop(photos[label]) for label in labels]), labels


def training(network: str, side: int) -> dict[str, float]:
    """Trains both from one seed on photographs, and compares their first gradients with float64."""
    model = MODELS[network][0](len(PHOTOGRAPHS), dtype="bfloat16")
    variables = draw_variables(model)
    optimizer = optax.sgd(optax.cosine_decay_schedule(PEAK_RATE, STEPS), momentum=0.9)

    def step(model: models.Network, state: Any, pixels: jax.Array, labels: jax.Array) -> Any:
        variables, momentum = state
        (loss, (_, stats)), grads = loss_and_gradients(
            model.apply, variables, normalize(pixels), labels
        )
        updates, momentum = optimizer.update(grads, momentum)
        params = optax.apply_updates(variables["params"], updates)
        return (stats | {"params": params}, momentum), loss, ravel_pytree(grads)[0]

    start, first_batch = (variables, optimizer.init(variables["params"])), next(crops(side))
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, variables), start[1]
        exact = jit(partial(step, variant(model.clone(dtype="float64"), "flax")))
        expected = np.asarray(exact(wide, *first_batch)[2])
    found, curves = {}, []
    for name in CONTENDERS:
        compiled = jit(partial(step, variant(model, name)))
        state, losses = start, []
        for batch in itertools.islice(crops(side), STEPS):
            state, loss, _ = compiled(state, *batch)
            losses.append(float(loss))
        curves.append(losses)
        found[f"{name} error"] = relative_error(compiled(start, *first_batch)[2], expected)
        found[f"{name} final loss"] = float(np.mean(losses[-STEPS // 10 :]))
    return found | {"first loss": curves[0][0], "loss gap": loss_gap(*curves)}


def pretrained(network: str, side: int, weights: Path) -> dict[str, float]:
    """Compares the logits of both with float32, on timm's weights."""
    build, timm_name = MODELS[network]
    exact = variant(build(), "flax")
    variables = models.from_torch(exact, load_file(weights / f"{timm_name}.safetensors"))
    images = normalize(next(crops(side))[0])
    with jax.default_matmul_precision("highest"):
        expected = jit(exact.apply)(variables, images)
    found = {}
    for name in CONTENDERS:
        logits = jit(variant(build(dtype="bfloat16"), name).apply)(variables, images)
        found[f"{name} error"] = relative_error(logits, expected)
    return found


def loss_gap(expected: Sequence[float], actual: Sequence[float]) -> float:
    tenths = np.array_split(np.subtract(actual, expected), min(10, len(expected)))
    return float(np.abs([tenth.mean() for tenth in tenths]).max() / expected[0])


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 1 unless jbn is as accurate as Flax, and its losses follow Flax's."""
    parser = argparse.ArgumentParser(prog="python -m jbn.bench.accuracy", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for function, side in ((training, 128), (pretrained, 224)):
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(check=function)
        command.add_argument("--side", type=int, default=side, help=f"of a crop; default: {side}")
        if function is pretrained:
            command.add_argument("weights", type=Path, help="a folder of timm's safetensors")
    options = vars(parser.parse_args(argv))
    check, passed = options.pop("check"), []
    if not 0 < options["side"] <= LARGEST_CROP:
        parser.error(f"--side is {options['side']}; expected at least 1 and at most {LARGEST_CROP}")
    for network in NETWORKS:
        try:
            found = check(network, **options)
        except (ValueError, OSError) as error:
            parser.error(str(error))
        is_as_close = found["jbn error"] <= ERROR_RATIO * found["flax error"] < np.inf
        passed.append(is_as_close and found.get("loss gap", 0) <= LOSS_GAP)
        show_table([{"network": network, **found, "passed": passed[-1]}])
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
