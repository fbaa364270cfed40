"""Lowers a step's kernels to a module of their own.

So a kernel that fails to lower leaves no trace in the program, and one that succeeds is the same
bytes in every program and process.
"""

import concurrent.futures
import contextlib
import gc
import hashlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir

from jbn._src.mosaic.program import Kernel, Program

# A new thread has none of the caller's mesh, modes or stack, which would enter the module.
_LOWERING = concurrent.futures.ThreadPoolExecutor(1, "jbn-lowering")


class Job(NamedTuple):
    """All that a module depends on. `types` are those of the operands under the program's maps."""

    program: Program
    kernel: Kernel
    types: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, program: Program, kernel: Kernel, avals: Sequence[Any]) -> "Job":
        return cls(program, kernel, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))


def settings() -> list[tuple[str, Any]]:
    """Those of JAX's that can change a kernel."""
    return sorted(s for s in jax.config.values.items() if "pallas" in s[0] or "mosaic" in s[0])


@contextlib.contextmanager
def standard_modes(types: Sequence[Any]) -> Iterator[None]:
    """Traces kernels alike, whatever the user has set for the whole process."""
    with (
        jax.enable_x64(any(t.dtype == np.float64 for t in types)),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Lowering makes so many objects that collecting them would take an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bytecode(module: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer, **options)
    return buffer.getvalue()


def _strip_locations(module: Any) -> None:
    passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)


def _make_reproducible(operation: Any) -> Any:
    """Takes file names, and a count of all kernels so far, out of a kernel and its hash."""
    if "call_target_name" in operation.attributes and "mhlo.backend_config" in operation.attributes:
        config = {entry.name: entry.attr for entry in operation.attributes["mhlo.backend_config"]}
        with mlir.make_ir_context() as context, ir.Location.unknown():
            context.allow_unregistered_dialects = True
            kernel = ir.Module.parse(config["module"].value_bytes)
            attributes = kernel.operation.attributes
            attributes["mosaic_gpu.dump_basename"] = attributes["sym_name"]
            _strip_locations(kernel)
            code = _bytecode(kernel, desired_version=0)
        config["module"] = ir.StringAttr.get(code)
        config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(code).digest())
        operation.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
    return ir.WalkResult.ADVANCE


def _lowered(job: Job, device: Any) -> bytes:
    # Mosaic takes the instruction set from the default device, and otherwise assumes Hopper's.
    with standard_modes(job.types), jax.default_device(device), _without_collection():
        traced = jax.jit(job.program.flat(job.kernel), keep_unused=True).trace(*job.types)
        module: Any = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    with module.context:
        module.operation.walk(_make_reproducible)
        _strip_locations(module)
    return _bytecode(module)


def lowered(job: Job, device: Any) -> bytes:
    return _LOWERING.submit(_lowered, job, device).result()
