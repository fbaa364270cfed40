"""Batch normalization, activations and convolution for JAX: accurate, and fused on Hopper GPUs."""

from jbn import activations, reference, testing
from jbn._src.dispatch import KernelWarning, default_implementation
from jbn._src.explanation import explain
from jbn._src.fuse.api import fuse
from jbn._src.ops.batch_norm.api import (
    batch_norm_backward,
    batch_norm_infer,
    batch_norm_train,
    moments,
)
from jbn._src.ops.batch_norm.statistics import merge_moments, update_running
from jbn._src.ops.convolution.api import (
    conv,
    conv_backward_data,
    conv_backward_weights,
    conv_transpose,
)
from jbn._src.ops.convolution.general import conv_general_dilated
from jbn._src.ops.fused.api import conv_batch_norm_infer, conv_batch_norm_train, fold_batch_norm
from jbn._src.ops.pending import Pending
from jbn._src.ops.pooling import max_pool
from jbn._src.results import Gradients, Moments, RunningStats

__version__ = "0.1.0"

__all__ = [
    "Gradients",
    "KernelWarning",
    "Moments",
    "Pending",
    "RunningStats",
    "activations",
    "batch_norm_backward",
    "batch_norm_infer",
    "batch_norm_train",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_batch_norm_infer",
    "conv_batch_norm_train",
    "conv_general_dilated",
    "conv_transpose",
    "default_implementation",
    "explain",
    "fold_batch_norm",
    "fuse",
    "max_pool",
    "merge_moments",
    "moments",
    "reference",
    "testing",
    "update_running",
]
