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

INTERPRET_EVERY = 8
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


@pytest.fixture
def kernels_run():
    with contextlib.nullcontext() if HAS_HOPPER else interpret_kernels():
        yield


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
    config.addinivalue_line(
        "markers", "large: too much data, or too wide a type, for the interpreter"
    )
    config.addinivalue_line(
        "markers", "spare: without a GPU, its kernel cases need --interpret-all"
    )
    config.addinivalue_line("markers", "quick(*positions): its other parameter cases are slow")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    cases_seen = collections.Counter()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        path = params.get("ops", params.get("xla_ops"))
        position = cases_seen[item.function, path]
        cases_seen[item.function, path] += 1
        quick = item.get_closest_marker("quick")
        is_kernel_case = item.get_closest_marker("kernels") is not None
        if quick and position not in quick.args and not (HAS_HOPPER and is_kernel_case):
            item.add_marker(pytest.mark.slow)
        if HAS_HOPPER:
            continue
        if path == "mosaic" and (position or not item.get_closest_marker("core")):
            item.add_marker(pytest.mark.slow)
        unsampled = is_kernel_case and item.get_closest_marker("spare")
        unsampled = unsampled or (path == "mosaic" and position % INTERPRET_EVERY)
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
        elif path == "mosaic" and item.get_closest_marker("large"):
            item.add_marker(pytest.mark.skip(reason="too large or too wide a type to interpret"))
        elif unsampled and not config.getoption("--interpret-all"):
            item.add_marker(pytest.mark.skip(reason="not in the sample; use --interpret-all"))
