"""Lowers many kernels at once in other processes, since Python lowers only one at a time in each.

`multiprocessing` would run the user's main module again, or fork a process that holds the GPU.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import jax

from jbn._src.mosaic import modules
from jbn._src.mosaic.modules import Job

_JOBS_PER_WORKER = 6  # About as long as a worker takes to start.
_MOST_WORKERS = 8
_SERVE = "from jbn._src.mosaic.workers import serve; serve()"

_pending: dict[Job, Future[bytes | None]] = {}


def start(jobs: Sequence[Job]) -> None:
    """Starts as many workers as the jobs and the host's cores repay. Each ends with its last."""
    jobs = [job for job in dict.fromkeys(jobs) if job not in _pending]
    count = min(len(jobs) // _JOBS_PER_WORKER, len(os.sched_getaffinity(0)) // 2, _MOST_WORKERS)
    if count < 2 or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        return
    for first in range(count):
        own = {job: _pending.setdefault(job, Future()) for job in jobs[first::count]}
        threading.Thread(target=_collect, args=(own,), daemon=True).start()


def result(job: Job) -> bytes | None:
    """Waits for a job's module. Without one, the caller lowers it, and so sees any error."""
    future = _pending.pop(job, None)
    return future.result() if future else None


def _collect(futures: dict[Job, Future[bytes | None]]) -> None:
    settings = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with (
        contextlib.suppress(Exception),
        subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE], env=os.environ | settings, **pipes
        ) as worker,  # type: ignore[call-overload]
    ):
        with worker.stdin:
            pickle.dump((modules.settings(), list(futures)), worker.stdin)
        for future in futures.values():
            future.set_result(pickle.load(worker.stdout))
    for future in futures.values():
        if not future.done():
            future.set_result(None)


def serve() -> None:
    settings, jobs = pickle.load(sys.stdin.buffer)
    for setting in settings:
        jax.config.update(*setting)
    for job in jobs:
        pickle.dump(modules.lowered(job, device=None), sys.stdout.buffer)
        sys.stdout.buffer.flush()
