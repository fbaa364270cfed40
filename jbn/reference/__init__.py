"""What jbn's operations mean: textbook float64 formulas, differentiated by plain autodiff.

The functions take the arguments of their namesakes in `jbn`, share no arithmetic with them, check
nothing and always return float64. They need 64-bit mode around the outermost transform:

    with jax.enable_x64(True):
        y, moments = jbn.reference.batch_norm_train(x, scale, bias)

`jbn.testing.assert_matches_reference` does that for you.
"""

from jbn.reference.activations import activate
from jbn.reference.convolution import (
    conv,
    conv_backward_data,
    conv_backward_weights,
    conv_transpose,
)
from jbn.reference.normalization import (
    batch_norm_backward,
    batch_norm_infer,
    batch_norm_train,
    merge_moments,
    moments,
    update_running,
)

__all__ = [
    "activate",
    "batch_norm_backward",
    "batch_norm_infer",
    "batch_norm_train",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "merge_moments",
    "moments",
    "update_running",
]
