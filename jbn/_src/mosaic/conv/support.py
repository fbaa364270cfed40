"""Which convolutions the kernels take, and where they are the better default."""

import dataclasses
import math
import operator

import numpy as np

from jbn._src.mosaic.conv.persistent import plan
from jbn._src.mosaic.hardware import CHUNK, LONGEST_AXIS
from jbn._src.steps import stem
from jbn._src.steps.convolution import PREPARED, SHORTCUT, BiasActivation, Convolution
from jbn._src.steps.geometry import OPERANDS, Direction, Geometry, ceil_div, reach
from jbn._src.steps.sweep import Values

STEM_OUTPUTS = 4
_BLOCK_VALUES = 256  # Images times channels in a depthwise block.
_FULL_GPU = 2**21  # Outputs that give each core a dense block.
_FEWEST_STEM_PIXELS = 4096
_LEAST_FILL = 0.8
_MOST_LONE_DEPTH = 16  # Chunks that a warpgroup sums in about the time of the launches it saves.
_MOST_DEPTHWISE_TAPS = 49
_MOST_DEPTHWISE_REACH = 25
_MOST_EFFICIENT_REACH = 9
_MOST_LINK_REACH = 3


def is_stem(convolution: Convolution, tensors: Values) -> bool:
    return stem.applies(convolution.geometry, tensors[OPERANDS[convolution.direction][0]].dtype)


def is_depthwise(geometry: Geometry) -> bool:
    return geometry.groups == geometry.in_channels == geometry.out_channels


def as_blocks(convolution: Convolution) -> Convolution:
    """A stem's convolution over blocks of pixels."""
    blocks = stem.Stem(convolution.geometry, STEM_OUTPUTS)
    return dataclasses.replace(convolution, geometry=blocks.inner)


def is_persistent(convolution: Convolution, tensors: Values) -> bool:
    """Whether it suits the dense kernel that does batch norm's work."""
    geometry, direction = convolution.geometry, convolution.direction
    if geometry.groups > 1 or direction == "weights" or len(convolution.stored) != 1:
        return False
    if not (convolution.is_link or _follows_apart(convolution)):
        return False
    needs_pointwise = convolution.prologue or convolution.with_weights or convolution.shortcut
    if needs_pointwise and not geometry.is_pointwise:
        return False
    if direction == "data" and geometry.stride != (1, 1):
        return False
    if is_stem(convolution, tensors):  # Its blocks must hold outputs alone.
        if geometry.output_space[1] % STEM_OUTPUTS or tensors.keys() != set(OPERANDS[direction]):
            return False
        convolution = as_blocks(convolution)
    return plan.choose(convolution, tensors) is not None


def _follows_apart(convolution: Convolution) -> bool:
    """Whether XLA would give the epilogue a pass of its own."""
    return not (convolution.epilogue is None or isinstance(convolution.epilogue, BiasActivation))


def depthwise_channels(convolution: Convolution) -> int:
    """How many channels a depthwise block takes. Its other threads take other images."""
    geometry = convolution.geometry
    channels = geometry.in_channels
    whole = 1 << (channels - 1).bit_length()
    if channels % CHUNK == 0 or whole < CHUNK:
        return min(whole, CHUNK)
    if math.prod(geometry.window) > 9:  # Arithmetic bounds these, so no thread should idle.
        return CHUNK // 2
    # Memory bounds the rest, and part of a pixel would be part of a cache line.
    is_plain = convolution.epilogue is None and not convolution.is_link
    return whole if whole <= _BLOCK_VALUES and (is_plain or 4 * channels >= 3 * whole) else CHUNK


def has_wide_weight_tiles(geometry: Geometry) -> bool:
    """The copy engine lays out two chunks of `dy` side by side only for rows along one axis."""
    whole_tiles = geometry.out_channels % (2 * CHUNK) == 0 and geometry.batch % CHUNK == 0
    return geometry.groups == 1 and whole_tiles


def _depthwise_obstacle(convolution: Convolution) -> str | None:
    window, dilation = convolution.geometry.window, convolution.geometry.dilation
    if (
        math.prod(window) > _MOST_DEPTHWISE_TAPS
        or max(reach(window, dilation)) > _MOST_DEPTHWISE_REACH
    ):
        return f"the depthwise window {window} at dilation {dilation} is too large for the kernels"
    if PREPARED in convolution.out_types:
        return "depthwise kernels do not store their prologue's result"
    if convolution.is_link and max(reach(window, dilation)) > _MOST_LINK_REACH:
        return f"the window {window} leaves no registers for batch norm's sums"
    return None


def _dense_obstacle(convolution: Convolution, tensors: Values) -> str | None:
    geometry = convolution.geometry
    stored = () if convolution.direction == "weights" else convolution.stored.values()
    dtypes = {np.dtype(dtype) for dtype in (*stored, *(t.dtype for t in tensors.values()))}
    if len(dtypes) > 1 or any(dtype.itemsize != 2 for dtype in dtypes):
        got = " and ".join(sorted(map(str, dtypes)))
        return f"dense and grouped kernels take one of float16 and bfloat16, got {got}"
    widths = (geometry.kernel_shape[2], geometry.out_channels // geometry.groups)
    if geometry.groups > 1 and (widths[0] != widths[1] or CHUNK % widths[0]):
        return f"a group's input and output widths must be equal and divide {CHUNK}, got {widths}"
    return None


def _shortcut_obstacle(convolution: Convolution, shortcut: Geometry, tensors: Values) -> str | None:
    is_simple = dataclasses.replace(shortcut, stride=(1,)).is_pointwise and shortcut.groups == 1
    if not (is_simple and is_persistent(convolution, tensors)):
        return "only 1x1 convolutions share a kernel with their shortcut"
    alone = Convolution("forward", shortcut, None, convolution.out_types)
    own = {name: tensors[long_name] for name, long_name in SHORTCUT.items()}
    return obstacle(alone, own) or _dense_obstacle(convolution, tensors)


def obstacle(convolution: Convolution, tensors: Values) -> str | None:
    """Why no kernel takes this convolution."""
    geometry = convolution.geometry
    if any(tensor.dtype == np.float64 for tensor in tensors.values()):
        return "convolution kernels take float16, bfloat16 and float32, got float64"
    if is_stem(convolution, tensors):
        geometry = as_blocks(convolution).geometry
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
        return "convolution kernels need two or more rows and columns, before and after the stride"
    for shape in (geometry.input_shape, geometry.output_shape):
        if max(math.prod(shape[:-1]), math.prod(shape[1:])) > LONGEST_AXIS:
            return (
                f"convolution kernels take up to {LONGEST_AXIS} pixels, and as many values in an "
                f"image, got {shape}"
            )
    if convolution.shortcut:
        return _shortcut_obstacle(convolution, convolution.shortcut, tensors)
    if is_depthwise(geometry):
        return _depthwise_obstacle(convolution)
    if convolution.is_link and not is_persistent(convolution, tensors):
        return "no kernel does this much of batch norm's work around this convolution"
    return _dense_obstacle(convolution, tensors)


def _needs_a_padded_copy(geometry: Geometry) -> bool:
    return any(map(operator.mod, geometry.input_space, geometry.stride))


def _dense_wins(direction: Direction, geometry: Geometry) -> bool:
    if geometry.in_channels % CHUNK or geometry.out_channels % CHUNK:
        return False
    if _needs_a_padded_copy(geometry):
        return False
    if direction == "data":
        return geometry.stride == (2, 2) and math.prod(geometry.input_shape) >= _FULL_GPU
    is_long = geometry.out_channels == CHUNK and 2 * math.prod(geometry.output_shape) >= _FULL_GPU
    efficient = has_wide_weight_tiles(geometry) or is_long
    return direction == "weights" and geometry.window != (1, 1) and efficient


def _persistent_drawback(convolution: Convolution) -> str | None:
    """Why cuDNN wins, although batch norm then takes passes of its own."""
    geometry, channels = convolution.geometry, convolution.geometry.kernel_shape[2:]
    if any(map(_needs_a_padded_copy, filter(None, (geometry, convolution.shortcut)))):
        return "the kernel would copy the input, whose size the stride does not divide"
    chunks, taps = [ceil_div(count, CHUNK) for count in channels], math.prod(geometry.window)
    if taps > 1 and math.prod(channels) < _LEAST_FILL * math.prod(chunks) * CHUNK**2:
        return f"channels {channels} leave much of the kernel's tiles of {CHUNK} empty"
    depth = taps * chunks[convolution.direction == "data"]
    if depth > _MOST_LONE_DEPTH and math.prod(convolution.product_shape) < _FULL_GPU:
        return "a few long sums leave most cores idle, and cuDNN splits them"
    return None


def drawback(convolution: Convolution, tensors: Values) -> str | None:
    """Why XLA is the better default, where a kernel takes the convolution."""
    direction, geometry = convolution.direction, convolution.geometry
    if is_depthwise(geometry):
        images = _BLOCK_VALUES // depthwise_channels(convolution)
        # cuDNN's weight gradient is so slow that even mostly idle blocks beat it.
        if geometry.batch * (8 if direction == "weights" else 1) < images:
            return f"a batch of {geometry.batch} leaves the kernel's blocks of {images} images idle"
        if max(reach(geometry.window, geometry.dilation)) > _MOST_EFFICIENT_REACH:
            return "a widely dilated window leaves the kernel too few registers"
        return None
    if is_stem(convolution, tensors):
        is_few = math.prod(geometry.output_shape[:-1]) < _FEWEST_STEM_PIXELS
        is_wide = geometry.out_channels > 2 * CHUNK
        return "cuDNN is as fast on a stem this small or wide" if is_few or is_wide else None
    if geometry.groups > 1:
        return None
    if convolution.is_link or _follows_apart(convolution):
        return _persistent_drawback(convolution)
    return (
        None if _dense_wins(direction, geometry) else "cuDNN is as fast on this dense convolution"
    )
