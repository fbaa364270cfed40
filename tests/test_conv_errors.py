"""A bad argument to a convolution raises an error that names it and the sizes."""

import re

import jax
import numpy as np
import pytest

import jbn

X, KERNEL, Y = (np.zeros(s, np.float32) for s in [(2, 7, 8, 4), (3, 3, 4, 6), (2, 7, 8, 6)])


def raises(error, message):
    return pytest.raises(error, match=".*".join(map(re.escape, message.split("..."))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x must have rank 3, 4 or 5...(8, 4)"),
        ({"x": X.astype(int)}, TypeError, "x must be float16"),
        ({"x": X[:, :0]}, ValueError, "x (2, 0, 8, 4) leaves no output"),
        ({"kernel": None}, TypeError, "kernel must be an array"),
        ({"kernel": KERNEL[0]}, ValueError, "kernel must have 4...(2, 7, 8, 4), got (3, 4, 6)"),
        ({"kernel": KERNEL[:0]}, ValueError, "kernel must have 4 positive sizes"),
        ({"kernel": KERNEL[:, :, :3]}, ValueError, "has 4 channels...(3, 3, 3, 6) takes 3"),
        ({"groups": 2}, ValueError, "has 4 channels...takes 8...groups=2"),
        ({"groups": 4}, ValueError, "groups must divide the 6 output channels...got 4"),
        ({"groups": 0}, ValueError, "groups must be at least 1, got 0"),
        ({"layout": "NCHW"}, ValueError, "has 7 channels...(out, in/groups, *window)"),
        ({"layout": "NWC"}, ValueError, "layout for x (2, 7, 8, 4)...'NHWC', 'NCHW'), got 'NWC'"),
        ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must have 2 entries...(1, 1, 1)"),
        ({"stride": 2.0}, TypeError, "stride takes Python ints, got 2.0"),
        ({"dilation": (1, True)}, TypeError, "dilation takes Python ints, got True"),
        ({"dilation": 4, "padding": 0}, ValueError, "leaves no output...(7, 8)...spans (9, 9)"),
        ({"padding": "FULL"}, ValueError, "padding must be one of...'FULL'"),
        ({"padding": -1}, ValueError, "padding must be at least 0, got -1"),
        ({"padding": [(1, 1)]}, ValueError, "padding must have 2 entries"),
        ({"padding": [(1, 1, 1), 0]}, ValueError, "padding must hold ints or (low, high) pairs"),
        ({"bias": np.zeros(1)}, ValueError, "bias must have shape (6,)...got (1,)"),
        ({"residual": Y[:1]}, ValueError, "residual...(2, 7, 8, 6), got (1, 7, 8, 6)"),
        ({"activation": "swoosh"}, ValueError, "activation must be one of"),
        ({"activation": lambda y: y[0]}, ValueError, "activation's result...got (7, 8, 6)"),
        ({"precision": "best"}, ValueError, "precision must be...'best'"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of"),
    ],
)
def test_conv(change, error, message):
    with raises(error, message):
        jax.eval_shape(lambda: jbn.conv(**{"x": X, "kernel": KERNEL} | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X}, "x (2, 7, 8, 4) has 4 channels...(3, 3, 4, 6) takes 6"),
        ({"bias": np.zeros(6)}, "bias must have shape (4,)"),
        ({"stride": 2, "output_padding": 1}, "output_padding must be 0 with SAME"),
        ({"padding": 0, "output_padding": 1}, "output_padding must be below stride (1, 1)"),
        ({"padding": 5}, "leaves no output...spatial size (-1, 0)"),
    ],
)
def test_conv_transpose(change, message):
    with raises(ValueError, message):
        jbn.conv_transpose(**{"x": Y, "kernel": KERNEL} | change)


def test_the_backward_functions():
    with raises(ValueError, "dy must have the shape...(2, 4, 4, 6), got (2, 7, 8, 6)"):
        jbn.conv_backward_data(Y, KERNEL, X.shape, stride=2)
    with raises(TypeError, "input_shape must be a sequence of ints, got 7"):
        jbn.conv_backward_data(Y, KERNEL, 7)
    with raises(ValueError, "dy must have the shape...(2, 7, 8, 5), got (2, 7, 8, 6)"):
        jbn.conv_backward_weights(Y, X, (3, 3, 4, 5))
    with raises(ValueError, "kernel_shape must have 4 positive sizes...got (3, 3)"):
        jbn.conv_backward_weights(Y, X, (3, 3))


def test_kernels_that_cannot_run_say_so():
    with jax.enable_x64(True), raises(ValueError, 'implementation="mosaic" cannot run conv: '):
        jbn.conv(X.astype(np.float64), KERNEL, implementation="mosaic")
