"""The arithmetic, as `jax.numpy` functions that both XLA and the kernels trace."""
