"""The GPU that kernels are planned for, and the error that says why there is no plan."""

import dataclasses
from typing import Any

LONGEST_AXIS = 2**30  # Leaves room to index past the end in 32 bits.
HOPPER = 9
_WHOLE_CHIP = 114  # SMs. A card with fewer is a MIG instance, and has only its part of the cache.


class Unsupported(Exception):
    """Says why no kernel runs a step."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclasses.dataclass(frozen=True)
class Target:
    """The defaults describe an H100 or H200.

    Attributes:
        generation: The major part of the compute capability.
        sms: Streaming multiprocessors.
        shared_bytes: The most shared memory that a block can have.
        cached_bytes: The size of tensor up to which the L2 cache is worth planning for.
        largest_cluster: Blocks that can read each other's shared memory.
        interpreted: Pallas's interpreter has no cache hints, no copies from before a tensor's
            start, and no second view of shared memory.
    """

    name: str = "H100"
    generation: int = HOPPER
    sms: int = 132
    shared_bytes: int = 227 << 10
    cached_bytes: int = 64 << 20
    largest_cluster: int = 16
    interpreted: bool = False


H100 = Target()
INTERPRETER = Target(largest_cluster=1, interpreted=True)


def devices_of(backend: Any) -> list[Any]:
    """The NVIDIA GPUs that a lowering's backend can compile for. They need not be present."""
    devices = backend.devices() if backend else []
    return [d for d in devices if d.platform == "gpu" and hasattr(d, "compute_capability")]


def target_of(backend: Any) -> Target | None:
    """What suits each of a backend's GPUs, since JAX shares one lowering among them."""
    if not (gpus := devices_of(backend)):
        return None
    names = " and ".join(sorted({gpu.device_kind for gpu in gpus}))
    require(
        len({gpu.compute_capability for gpu in gpus}) == 1,
        f"this may run on any of {names}; choose one kind with CUDA_VISIBLE_DEVICES",
    )
    sms = min(gpu.core_count for gpu in gpus)
    return Target(
        names,
        int(gpus[0].compute_capability.split(".")[0]),
        sms,
        min(gpu.shared_memory_per_block_optin for gpu in gpus),
        H100.cached_bytes * min(sms, _WHOLE_CHIP) // _WHOLE_CHIP,
        # CUDA promises clusters of 8. Those of 16 need the large groups of SMs of a full chip.
        H100.largest_cluster if sms == H100.sms else 8,
    )
