"""Calls a step's kernels from the program that is being lowered.

Lowering a kernel takes about as long as compiling it, so both are spared where they can be. Modules
are kept, lowered side by side, and compiled on other threads while the program waits for the next.
"""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from jbn._src.autodiff import new_primitive
from jbn._src.mosaic import disk_cache, modules, workers
from jbn._src.mosaic.modules import Job
from jbn._src.mosaic.substitutes import users_activations
from jbn._src.mosaic.target import devices_of

_COMPILING = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "jbn-compiling")
_FEW_KERNELS = 4  # XLA would reach so few before another thread had compiled them.
_MOST_KEPT = 1024

_kept: dict[Job, bytes] = {}


def _call(ctx: Any, *args: Any, code: bytes, **_: Any) -> Any:
    outer = ctx.module_context
    symbols = outer.cached_primitive_lowerings.setdefault(_module_p, {})
    if code not in symbols:
        parsed, name = ir.Module.parse(code), f"jbn_step_{len(symbols)}"
        symbols[code] = mlir.merge_mlir_modules(outer.module, name, parsed, outer.symbol_table)
    types = outer.symbol_table[symbols[code]].type.results
    return func.CallOp(types, symbols[code], args).results


_module_p = new_primitive("jbn_module")
_module_p.def_abstract_eval(lambda *_, code, results: results)
mlir.register_lowering(_module_p, _call)


def _compile(job: Job, code: bytes, results: Iterable[Any], device: Any) -> None:
    """Mosaic keeps each kernel that it has compiled, and XLA then finds it there."""
    results = tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in results)
    call = jax.jit(functools.partial(_module_p.bind, code=code, results=results))
    with modules.standard_modes(job.types), jax.default_device(device):
        call.lower(*job.types).compile({"xla_gpu_autotune_level": 0})


def rule(ctx: Any, job: Job, upcoming: Callable[[], Iterable[Job]]) -> Callable[..., Any]:
    """Lowers a step's kernels, and returns the rule that calls them.

    `upcoming()` gives the jobs that are likely to follow, for a Hopper GPU.
    """
    outer, code = ctx.module_context, _kept.pop(job, None) or disk_cache.load(job)
    if code is None:
        gpus = devices_of(outer.backend)
        device = next((d for d in gpus if d.process_index == outer.backend.process_index()), None)
        if device:
            new = (j for j in upcoming() if j not in _kept and not users_activations(j))
            workers.start([job for job in new if not disk_cache.load(job)])
        code = workers.result(job) or modules.lowered(job, device)
        disk_cache.store(job, code)
        if device and len(outer.cached_primitive_lowerings.get(_module_p, ())) >= _FEW_KERNELS:
            _COMPILING.submit(_compile, job, code, ctx.avals_out, device)
    if not users_activations(job):  # Their code may change while their value does not.
        _kept[job] = code
    if len(_kept) > _MOST_KEPT:
        _kept.pop(next(iter(_kept)), None)
    return functools.partial(_call, code=code)
