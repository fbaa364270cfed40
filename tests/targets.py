"""GPUs that are not there, for which JAX's CUDA plugin can still compile."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies
from support import HAS_KERNELS

needs_cuda_compiler = pytest.mark.skipif(
    not (HAS_KERNELS and importlib.util.find_spec("jax_cuda13_plugin")),
    reason="needs jax 0.11.2 or newer and its CUDA compiler, from the cuda13 extra",
)

# Compute capability, SMs, and the shared memory of a block.
GPUS = {"H100": (9, 132, 232448), "MIG": (9, 16, 232448), "A100": (8, 108, 166912)}


@functools.cache
def absent(name):
    major, sms, shared_bytes = GPUS[name]
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major} {"feature_extension: ACCELERATED_FEATURES" * (major == 9)}
            }}
            core_count: {sms} fpus_per_core: 128 clock_rate_ghz: 1.9
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared_bytes}
            shared_memory_per_core: {shared_bytes + 1024} l2_cache_size: 52428800
            device_memory_size: 80000000000 memory_bandwidth: 3000000000000
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "13.0.0" runtime_version: "13.0.0"
            compile_time_toolkit_version: "13.0.0"
        }}"""
    jax.devices()  # Loads the plugin.
    found = topologies.get_topology_desc(name, "cuda", target_config=description, topology="1x1x1")
    return found.devices[0]


def placed_on(name, tree):
    sharding = jax.sharding.SingleDeviceSharding(absent(name))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)
