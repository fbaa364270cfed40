"""Keeps lowered kernels beside JAX's persistent compilation cache, if the user has turned it on."""

import contextlib
import functools
import hashlib
from pathlib import Path

import jax
import jaxlib

from jbn._src.mosaic.modules import Job, settings
from jbn._src.mosaic.substitutes import users_activations

_PACKAGE = Path(__file__).parents[2]
_DIGEST_BYTES = 32


@functools.cache
def _source_digest() -> str:
    sources = sorted(_PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _path(job: Job) -> Path | None:
    """A file whose name covers all that the module depends on. A user's own code cannot be."""
    config = jax.config.values
    folder = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    if not folder or "://" in str(folder) or users_activations(job):
        return None
    words = repr((job, _source_digest(), jax.__version__, jaxlib.__version__, settings()))
    return Path(folder, "jbn-kernels", hashlib.sha256(words.encode()).hexdigest())


def load(job: Job) -> bytes | None:
    """The job's module, if it was stored whole."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if (path := _path(job)) else b""
        if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return code
    return None


def store(job: Job, code: bytes) -> None:
    if path := _path(job):
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(code).digest() + code)
