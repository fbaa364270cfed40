"""The networks' PyTorch peer: timm's model, channels-last, under autocast and `torch.compile`."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import timm
import torch

from jbn.bench.layers.pytorch import Tensors, wait
from jbn.bench.measure import Bind
from jbn.bench.networks.workload import LEARNING_RATE, MODELS, Workload, variant
from jbn.bench.timers import Runner
from jbn.models import from_torch, to_torch


def prepare(workload: Workload, pool: Executor) -> Bind:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    def compile_elsewhere() -> float:
        # One process compiles one model at a time, but they all share Inductor's disk cache.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(fill_cache, workload, device).result()

    seconds = pool.submit(compile_elsewhere)

    def bind(input_sets: Sequence[Any]) -> Runner:
        compile_seconds, inputs = seconds.result(), input_sets[0]
        state = {name: torch.from_numpy(x) for name, x in to_torch(inputs["variables"]).items()}
        model, step = build(workload, device, inputs["images"], inputs["labels"])
        wait(step())  # Loads the cache, and lets cuDNN try its algorithms.
        temporary = peak_bytes(step) if device == "cuda" else None
        model.load_state_dict(state)

        def outputs(found: Tensors) -> dict[str, np.ndarray]:
            after = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
            variables = from_torch(variant(workload.model, "flax"), after)
            return workload.outputs((found["logits"].float().cpu().numpy(), variables))

        return Runner([step], wait, outputs, compile_seconds, temporary)

    return bind


def fill_cache(workload: Workload, device: str) -> float:
    """Takes a first step, and returns its seconds."""
    _, step = build(workload, device, np.ones(workload.shape), np.zeros(workload.shape[0]))
    start = time.perf_counter()
    wait(step())
    return time.perf_counter() - start


def build(
    workload: Workload, device: str, images: np.ndarray, labels: np.ndarray
) -> tuple[torch.nn.Module, Callable[[], Tensors]]:
    training, dtype = workload.training, getattr(torch, workload.dtype)
    model = timm.create_model(MODELS[workload.network][1], pretrained=False)
    model = model.to(device, memory_format=torch.channels_last).train(training)
    x = torch.from_numpy(images.astype(np.float32)).to(device, dtype).permute(0, 3, 1, 2)
    targets = torch.from_numpy(labels.astype(np.int64)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    torch.backends.cudnn.benchmark = True  # XLA times cuDNN's algorithms too.
    torch.compiler.reset()
    forward = torch.compile(model, dynamic=False, fullgraph=True)

    def step() -> Tensors:
        autocast = torch.autocast(device, dtype, enabled=dtype != torch.float32)
        with torch.set_grad_enabled(training), autocast:
            logits = forward(x)
        if training:
            torch.nn.functional.cross_entropy(logits.float(), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"logits": logits.detach()}

    return model, step


def peak_bytes(step: Callable[[], object]) -> int:
    """The most GPU memory that a step holds beyond what stays allocated between steps."""
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
