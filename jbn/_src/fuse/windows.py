"""Reads lax's convolutions and max pools as jbn's, with their channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jbn._src.fuse.graph import Node
from jbn._src.fuse.values import CAST, FLOAT32, is_float, is_static, is_tensor, splits_examples
from jbn._src.ops.convolution.arguments import GeometryArguments
from jbn._src.steps.geometry import Geometry, dimension_numbers


class Conv(NamedTuple):
    """A convolution.

    Attributes:
        kernel: Before any cast from float32. jbn rounds it, and keeps its gradient in float32.
        axis: Where the program keeps the channels of `x` and of the output.
        kernel_order: The transposition that gives the kernel of `geometry`.
    """

    x: Node
    kernel: Node
    axis: int
    kernel_order: tuple[int, ...]
    geometry: Geometry


class Pool(NamedTuple):
    axis: int
    window: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]


def options_of(geometry: Geometry) -> dict[str, Any]:
    """The keywords with which jbn's functions give a channels-last geometry."""
    names = ("stride", "padding", "dilation", "groups", "precision")
    return {name: getattr(geometry, name) for name in names}


def is_layout(spec: Sequence[int]) -> bool:
    """Whether lax's (batch, channels, *space) is channels-last or channels-first."""
    return any(spec == dimension_numbers(len(spec), last).lhs_spec for last in (True, False))


def unsupported_types(node: Node) -> str | None:
    sides = (*node.inputs, node)
    if not all(map(is_float, sides)):
        return f"it is in {node.dtype}"
    if len({side.dtype for side in sides}) > 1:
        return "its output has another type than its input"
    if not all(map(is_static, sides)):
        return "it has a symbolic or empty shape"
    return None


def _unsupported(node: Node) -> str | None:
    params, sides, numbers = node.params, (*node.inputs, node), node.params["dimension_numbers"]
    if any(step != 1 for step in params["lhs_dilation"]):
        return "it is a transposed convolution with a layout, padding or sharding that jbn lacks"
    if params["batch_group_count"] != 1:
        return "it has a batch_group_count"
    if numbers.lhs_spec != numbers.out_spec or not is_layout(numbers.lhs_spec):
        return "its input and output are not both channels-last or both channels-first"
    if any(map(splits_examples, sides)) or any(node.inputs[1].aval.sharding.spec):
        return "it is sharded other than by batch"
    if node.inputs[0].aval.sharding.spec[0] != node.aval.sharding.spec[0]:
        return "its output is sharded unlike its input"
    return None


def conv_of(node: Node) -> Conv | str:
    """The convolution, or the reason why jbn has none like it."""
    if reason := unsupported_types(node) or _unsupported(node):
        return reason
    (x, kernel), params = node.inputs, node.params
    (batch, axis, *space), (out, into, *window), _ = params["dimension_numbers"]
    order = (*window, into, out)
    given = GeometryArguments(
        params["window_strides"],
        params["padding"],
        params["rhs_dilation"],
        params["feature_group_count"],
        None,
        params["precision"],
    )
    try:
        shape = tuple(x.shape[i] for i in (batch, *space, axis))
        geometry = given.of_input(shape, tuple(kernel.shape[i] for i in order))
    except (TypeError, ValueError) as error:
        return str(error)
    kernel = kernel.inputs[0] if kernel.op == "pvary" else kernel
    if kernel.op == CAST and kernel.inputs[0].dtype == FLOAT32:
        kernel = kernel.inputs[0]
    return Conv(x, kernel, axis, order, geometry)


def pool_of(node: Node) -> Pool | None:
    if node.op != "reduce_window_max" or not is_tensor(node) or not is_tensor(node.inputs[0]):
        return None
    params, rank = node.params, len(node.shape)
    if rank > 5 or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    names = ("window_dimensions", "window_strides", "padding")
    sizes = list(zip(*(params[name] for name in names), strict=True))
    for axis in (rank - 1, 1):
        space = [size for i, size in enumerate(sizes) if i not in (0, axis)]
        is_inside = all(0 <= pad < window for window, _, pads in space for pad in pads)
        if is_inside and sizes[0] == sizes[axis] == (1, 1, (0, 0)):
            return Pool(axis, *zip(*space, strict=True))
    return None
