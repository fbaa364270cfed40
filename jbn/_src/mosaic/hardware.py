"""What the kernels need to know about the GPU, and which GPUs they suit."""

import dataclasses
from typing import Any

import jax

CHUNK = 64  # Half-precision channels in a swizzled row of 128 bytes.
LONGEST_AXIS = 2**30  # Leaves room to index past the end in 32 bits.
MOST_COPIES = 2**16 - 1  # vmap adds outer axes to a grid, and CUDA keeps those short.
_HOPPER = 9


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The defaults describe an H100 or H200.

    Attributes:
        cores: Streaming multiprocessors.
        largest_cluster: Blocks that can read each other's shared memory.
        cached_bytes: The size of tensor up to which the L2 cache is worth planning for.
        interpreted: Pallas's interpreter has no cache hints, no copies from before a tensor's
            start, and no second view of shared memory.
    """

    cores: int = 132
    largest_cluster: int = 16
    cached_bytes: int = 64 << 20
    interpreted: bool = False


INTERPRETER = Hardware(largest_cluster=1, interpreted=True)


def _gpu() -> Any:
    """The local GPU, or `None` when lowering for one that is elsewhere."""
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _generation() -> int:
    gpu = _gpu()
    return int(gpu.compute_capability.split(".")[0]) if gpu else _HOPPER


def local() -> Hardware:
    gpu, full = _gpu(), Hardware()
    if gpu is None or gpu.core_count == full.cores:
        return full
    # CUDA promises clusters of 8. Those of 16 need the large groups of cores of a whole chip.
    return Hardware(cores=gpu.core_count, largest_cluster=8)


def obstacle(*, convolves: bool) -> str | None:
    """Why this GPU cannot run the kernels."""
    if convolves and _generation() != _HOPPER:  # No other has its matrix instructions.
        return f"convolution kernels need a Hopper GPU, got {_gpu().device_kind}"
    if _generation() < _HOPPER:
        return f"kernels need a Hopper GPU or newer, got {_gpu().device_kind}"
    return None


def drawback() -> str | None:
    """Why the kernels are not the default on this GPU."""
    if _generation() != _HOPPER:
        return f"kernels are tested on Hopper GPUs alone, got {_gpu().device_kind}"
    return None
