"""What kind of value a node is: a known scalar, a per-channel vector or a full-size tensor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbn._src.fuse.graph import LOOK_BACK, Node, is_reshape

FLOAT32 = np.dtype(np.float32)
HALVES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
CAST = "convert_element_type"


class Term(NamedTuple):
    """A per-channel value in a sum or a product. An inverse one is subtracted, or divided by."""

    node: Node
    is_inverse: bool


class PerChannel(NamedTuple):
    """`tensor` combined with a term that varies along `axis`, or along none."""

    tensor: Node
    term: Term
    axis: int | None


def is_float(node: Node) -> bool:
    """Whether `node` is an array of a type that the kernels have."""
    is_array = isinstance(node.aval, jax.core.ShapedArray)
    return is_array and any(node.dtype == dtype for dtype in (FLOAT32, *HALVES))


def long_axes(node: Node) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(node.shape) if size != 1)


def is_static(node: Node) -> bool:
    return all(isinstance(size, int) and size > 0 for size in node.shape)


def splits_examples(node: Node) -> bool:
    return any(node.aval.sharding.spec[1:])


def is_tensor(node: Node) -> bool:
    """Whether `node` could be a batch of feature maps, each whole on one device."""
    if not is_float(node) or len(node.shape) < 3 or node.aval.weak_type:
        return False
    return is_static(node) and len(long_axes(node)) > 1 and not splits_examples(node)


def scalar(node: Node) -> float | None:
    """The number that fills `node`, if the program holds it as a constant."""
    types = []
    for _ in range(LOOK_BACK):
        if node.op not in ("broadcast_in_dim", "pvary", CAST) or not is_float(node):
            break
        types.append(node.dtype)
        node = node.inputs[0]
    is_known = node.op == "given" and isinstance(node.value, int | float | np.ndarray | np.generic)
    is_known = is_known or (node.op == "given" and type(node.value).__name__ == "TypedNdArray")
    if not is_known or node.shape or node.dtype.kind == "c":
        return None
    value = np.asarray(node.value, node.dtype)
    with np.errstate(over="ignore"):
        for dtype in reversed(types):
            value = value.astype(dtype)
    return float(value)


def unwidened(node: Node) -> Node:
    """`node` before any cast to float32, which changes no value."""
    while node.op == CAST and node.dtype == FLOAT32 and is_float(node.inputs[0]):
        if node.aval.sharding != node.inputs[0].aval.sharding:
            break
        node = node.inputs[0]
    return node


def _vector(node: Node) -> tuple[Node, int | None] | None:
    """The values that `node` repeats, and the one axis along which they vary, if any."""
    axes = list(range(len(node.shape)))
    for _ in range(LOOK_BACK):
        if node.op not in ("broadcast_in_dim", "pvary"):
            break
        axes = [axes[i] for i in node.params.get("broadcast_dimensions", range(len(axes)))]
        node = node.inputs[0]
    long = [axes[axis] for axis in long_axes(node)]
    if len(long) > 1:
        return None
    for _ in range(LOOK_BACK):
        if is_reshape(node) or node.op == "pvary":
            node = node.inputs[0]
    return node, long[0] if long else None


def per_channel(node: Node) -> PerChannel | None:
    """`node` as a tensor plus, minus, times or over a vector."""
    if node.op not in ("add", "sub", "mul", "div") or not is_tensor(node):
        return None
    is_inverse = node.op in ("sub", "div")
    for tensor, other in (node.inputs, node.inputs[::-1])[: 2 - is_inverse]:
        if tensor.aval == node.aval and not _vector(tensor) and (vector := _vector(other)):
            return PerChannel(tensor, Term(vector[0], is_inverse), vector[1])
    return None


def is_sum_of_tensors(node: Node) -> bool:
    if node.op != "add" or not is_tensor(node):
        return False
    return all(x.aval == node.aval and not _vector(x) for x in node.inputs)
