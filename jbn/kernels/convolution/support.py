"""Which convolutions the kernels take, and where they are the better default."""

import math

import numpy as np

from jbn.formulas.convolution import OPERANDS, Convolution, Geometry
from jbn.formulas.sweep import Values

_CHUNK = 64
_MOST_DEPTHWISE_TAPS = 49
_MOST_DEPTHWISE_REACH = 25


def is_depthwise(geometry: Geometry) -> bool:
    return geometry.groups == geometry.in_channels == geometry.out_channels


def obstacle(convolution: Convolution, tensors: Values) -> str | None:
    """Why no kernel takes this convolution."""
    geometry, dtype = convolution.geometry, tensors[OPERANDS[convolution.direction][0]].dtype
    channels = (geometry.in_channels, geometry.out_channels)
    if not geometry.channels_last or len(geometry.window) != 2:
        return "convolution kernels take the layout NHWC alone"
    if max(geometry.stride) > 2:
        return f"convolution kernels take strides 1 and 2, got {geometry.stride}"
    if any(count % 8 for count in channels):
        return f"convolution kernels take channels in multiples of 8, got {channels}"
    # Mosaic drops an axis of one index from a copy, and with it the padding along that axis.
    sizes = zip(geometry.input_space, geometry.output_space, geometry.stride, strict=True)
    if any(size <= stride or out < 2 for size, out, stride in sizes):
        return f"convolution kernels need two or more rows and columns of output, got {geometry.output_space}"
    if is_depthwise(geometry):
        reach = max(geometry.window) * max(geometry.dilation)
        if math.prod(geometry.window) > _MOST_DEPTHWISE_TAPS or reach > _MOST_DEPTHWISE_REACH:
            return f"the depthwise window {geometry.window} at dilation {geometry.dilation} is too large for the kernels"
        return None
    if np.dtype(dtype).itemsize != 2:
        return f"dense and grouped convolution kernels take float16 and bfloat16, got {dtype}"
    if convolution.direction != "weights" and any(
        t != dtype for t in (*convolution.out_types.values(), *(t.dtype for t in tensors.values()))
    ):
        return "dense and grouped convolution kernels take tensors of one type"
    if geometry.groups > 1 and (channels[0] != channels[1] or _CHUNK % geometry.kernel_shape[2]):
        return f"kernels take groups whose equal input and output widths divide {_CHUNK}, got {geometry.groups} groups of channels {channels}"
    return None


def drawback(convolution: Convolution) -> str | None:
    """Why XLA is the better default, where a kernel takes the convolution."""
    return None if convolution.geometry.groups > 1 else "cuDNN is as fast on dense convolutions"
