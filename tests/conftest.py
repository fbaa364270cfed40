"""Runs each test that takes `ops` on every path, and decides where its kernel cases run.

A Hopper GPU runs every kernel case. Interpreting one on a CPU takes seconds, so there only a sample
runs, as `slow` tests, with the first case of each `core` test in the default run.
"""

import collections
import contextlib
import os

# Parallel workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Interpreted warpgroups wait for each other on XLA's threads.
os.environ.setdefault("PJRT_NPROC", "16")

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_num_cpu_devices", 4)

from support import HAS_HOPPER, HAS_KERNELS, operations  # noqa: E402

from jbn.testing import interpret_kernels  # noqa: E402

INTERPRET_EVERY = 4
XLA_PATHS = [pytest.param("xla", id="xla"), pytest.param(None, id="default")]
KERNEL_PATH = pytest.param(
    "mosaic",
    id="mosaic",
    marks=[
        pytest.mark.kernels,
        pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer"),
    ],
)


@pytest.fixture(params=[*XLA_PATHS, KERNEL_PATH])
def ops(request):
    """jbn's operations on each path. "mosaic" raises unless the kernels run."""
    interpreted = request.param == "mosaic" and not HAS_HOPPER
    with interpret_kernels() if interpreted else contextlib.nullcontext():
        yield operations(request.param)


@pytest.fixture(params=XLA_PATHS)
def xla_ops(request):
    """The paths that also take what the kernels refuse."""
    return operations(request.param)


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs(tmp_path_factory):
    """Compiling is most of this suite's time, and every path needs the same reference."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(folder / "compiled"))
    compilation_cache.reset_cache()


def pytest_addoption(parser):
    parser.addoption(
        "--interpret-all", action="store_true", help="interpret every kernel case, not a sample"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "core: its first kernel case is in the default run")
    config.addinivalue_line("markers", "large: too much data for the kernel interpreter")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    if HAS_HOPPER:
        return
    every = 1 if config.getoption("--interpret-all") else INTERPRET_EVERY
    cases_seen = collections.Counter()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("ops") == "mosaic":
            position = cases_seen[item.function]
            cases_seen[item.function] += 1
            if position or not item.get_closest_marker("core"):
                item.add_marker(pytest.mark.slow)
            if position % every or item.get_closest_marker("large"):
                item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
