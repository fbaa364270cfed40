"""Trains a small residual network on scikit-learn's handwritten digits: `python -m jbn.demo`."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jbn

try:
    import optax
    from rich.progress import track
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
except ModuleNotFoundError as error:
    sys.exit(f"{error}. The demo needs jbn's 'examples' extra: pip install '.[examples]'")

WIDTHS = (32, 64)  # A stage is one layer that widens, then a residual block of two.
CLASSES = 10
STEPS = 300
BATCH = 64
TARGET_ACCURACY = 0.98

OPTIMIZER = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))


class Layer(NamedTuple):
    kernel: jax.Array
    scale: jax.Array
    bias: jax.Array


class Params(NamedTuple):
    layers: list[Layer]
    head: jax.Array


class State(NamedTuple):
    params: Params
    running: list[jbn.RunningStats]
    optimizer: optax.OptState


def initial_state(rng: np.random.Generator) -> State:
    layers, running, fan_in = [], [], 1
    for width in np.repeat(WIDTHS, 3):
        kernel = rng.normal(0, np.sqrt(2 / (9 * fan_in)), (3, 3, fan_in, width))
        layers.append(Layer(jnp.asarray(kernel, jnp.float32), jnp.ones(width), jnp.zeros(width)))
        running.append(jbn.RunningStats(mean=jnp.zeros(width), var=jnp.ones(width)))
        fan_in = width
    params = Params(layers, head=jnp.zeros((fan_in, CLASSES)))
    return State(params, running, OPTIMIZER.init(params))


def network(
    params: Params, running: list[jbn.RunningStats], images: jax.Array, *, train: bool
) -> tuple[jax.Array, list[jbn.RunningStats]]:
    """The logits, and the running statistics after this batch."""
    running = list(running)

    def layer(i: int, x: jax.Array, stride: int = 1, skip: jax.Array | None = None) -> jax.Array:
        kernel, scale, bias = params.layers[i]
        x = jbn.conv(x, kernel, stride=stride)
        if not train:
            mean, var = running[i]
            return jbn.batch_norm_infer(x, mean, var, scale, bias, activation="relu", residual=skip)
        # Given the activation and the residual, jbn applies them in batch norm's own passes.
        y, moments = jbn.batch_norm_train(x, scale, bias, activation="relu", residual=skip)
        running[i] = jbn.update_running(running[i], moments, decay=0.9)
        return y

    x = images
    for first in range(0, len(params.layers), 3):
        x = layer(first, x, stride=2 if first else 1)
        x = layer(first + 2, layer(first + 1, x), skip=x)
    return x.mean(axis=(1, 2)) @ params.head, running


@jax.jit
def train_step(state: State, images: jax.Array, labels: jax.Array) -> State:
    def loss(params: Params) -> tuple[jax.Array, list[jbn.RunningStats]]:
        logits, running = network(params, state.running, images, train=True)
        targets = optax.smooth_labels(jax.nn.one_hot(labels, CLASSES), 0.1)
        return optax.softmax_cross_entropy(logits, targets).mean(), running

    gradients, running = jax.grad(loss, has_aux=True)(state.params)
    updates, optimizer = OPTIMIZER.update(gradients, state.optimizer)
    return State(optax.apply_updates(state.params, updates), running, optimizer)


@jax.jit
def predict(state: State, images: jax.Array) -> jax.Array:
    logits, _ = network(state.params, state.running, images, train=False)
    return logits.argmax(axis=-1)


def print_paths(function: Callable[..., object], *args: object) -> None:
    """A summary of `jbn.explain`, which can also be printed whole."""
    steps = Counter((s.operation, s.path, s.reason) for s in jbn.explain(function, *args))
    for (operation, path, reason), count in steps.items():
        print(f"{operation}: {count} steps on the {path} path ({reason})")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jbn.demo", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seeds the weights and the batches")
    rng = np.random.default_rng(parser.parse_args(argv).seed % 2**32)

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )

    state = initial_state(rng)
    print(f"Training on {len(train_images)} digits, on {jax.devices()[0].device_kind}")
    print_paths(train_step, state, train_images[:BATCH], train_labels[:BATCH])
    for _ in track(range(STEPS), description="Training"):
        batch = rng.choice(len(train_images), BATCH, replace=False)
        state = train_step(state, train_images[batch], train_labels[batch])
        jax.block_until_ready(state)  # Keeps the progress bar in step with the device.

    accuracy = np.mean(np.asarray(predict(state, test_images)) == test_labels)
    print(f"Accuracy on {len(test_images)} held-out digits: {accuracy:.1%}")
    if accuracy < TARGET_ACCURACY:
        print(f"That is below the expected {TARGET_ACCURACY:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
