"""A fused layer in inference: a convolution whose epilogue is the batch norm."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
from jax import Array

from jbn._src import dispatch, sharding
from jbn._src.autodiff import with_derivative_of
from jbn._src.ops.batch_norm import rules as norms
from jbn._src.ops.batch_norm.arguments import Options
from jbn._src.ops.convolution import rules as convolutions
from jbn._src.steps import fusion
from jbn._src.steps.convolution import SHORTCUT, Convolution
from jbn._src.steps.geometry import Geometry
from jbn._src.steps.sweep import Values


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("tensors", "kernel", "vectors"),
    meta_fields=("options", "geometry"),
)
@dataclasses.dataclass(frozen=True)
class Inference:
    """A call's checked arguments.

    Attributes:
        tensors: `x`, and perhaps `residual`.
        vectors: `mean` and `var`, and perhaps `scale` and `bias`.
    """

    options: Options
    geometry: Geometry
    tensors: Values
    kernel: Array
    vectors: Values

    @property
    def working_vectors(self) -> Values:
        return norms.working_vectors(self.options, self.vectors, self.tensors["x"].dtype)

    @property
    def terms(self) -> Values:
        return norms.only(norms.coefficients(self.options, self.working_vectors), *norms.TERMS)

    @property
    def is_split_by_batch_alone(self) -> bool:
        return not sharding.splits_examples(self.tensors["x"])


def _apart(layer: Inference, shortcut: Inference | None = None) -> Array:
    options = layer.options
    plain = convolutions.Options(
        options.operation, "forward", layer.geometry, options.implementation
    )
    y = convolutions.convolve(plain, {"x": layer.tensors["x"], "kernel": layer.kernel})
    tensors = layer.tensors | {"x": y} | ({"residual": _apart(shortcut)} if shortcut else {})
    return norms.infer(options, tensors, layer.vectors)


def _step(layer: Inference, shortcut: Inference | None) -> tuple[Convolution, Values, Values]:
    """The convolution, its tensors and its kernels."""
    options, dtype = layer.options, layer.tensors["x"].dtype
    epilogue = fusion.normalizing(options.activation, options.epsilon)
    convolution = Convolution("forward", layer.geometry, epilogue, {"y": dtype})
    kernels = {"kernel": layer.kernel.astype(dtype)}
    if shortcut is None:
        return convolution, layer.tensors, kernels
    x = shortcut.tensors["x"]
    return (
        dataclasses.replace(convolution, shortcut=shortcut.geometry),
        {"x": layer.tensors["x"], SHORTCUT["x"]: x},
        kernels | {SHORTCUT["kernel"]: shortcut.kernel.astype(x.dtype)},
    )


def _can_join(layer: Inference, shortcut: Inference) -> bool:
    if shortcut.tensors["x"].shape != shortcut.geometry.input_shape:  # It came out of a vmap.
        return False
    is_alike = shortcut.geometry.channels_last == layer.geometry.channels_last
    convolution, tensors, kernels = _step(layer, shortcut)
    has_kernel = dispatch.has_kernel_for(
        convolution, tensors | kernels, layer.options.implementation
    )
    return is_alike and shortcut.is_split_by_batch_alone and has_kernel


def _fused(layer: Inference, shortcut: Inference | None) -> Array:
    options, geometry = layer.options, layer.geometry
    convolution, tensors, kernels = _step(layer, shortcut)
    if shortcut:
        vectors = fusion.with_residual_terms(layer.terms, shortcut.terms)
    else:  # An epilogue can make the terms itself, which saves a launch but slows a wide output.
        is_wide = geometry.out_channels > geometry.in_channels
        vectors = layer.terms if is_wide else layer.working_vectors

    def local(_: Hashable, tensors: Values, shared: tuple[Values, Values]) -> tuple[Array, None]:
        batch = tensors["x"].shape[0]
        beside = convolution.shortcut and convolution.shortcut.with_batch(batch)
        own = dataclasses.replace(convolution, geometry=geometry.with_batch(batch), shortcut=beside)
        name = "convolution + " + "shortcut + " * bool(beside) + "normalization"
        return dispatch.run_convolution(
            own,
            tensors | shared[0],
            shared[1],
            operation=options.operation,
            name=name + " (activation unfused)" * options.unfused,
            implementation=options.implementation,
        )["y"], None

    return sharding.over_batch(local, tensors, (kernels, vectors))[0]


@jax.jit
def infer(layer: Inference, shortcut: Inference | None) -> Array:
    """`shortcut` gave the residual. If it runs again in this kernel, jit drops its own."""
    if not layer.is_split_by_batch_alone:
        return _apart(layer)
    joined = shortcut if shortcut and _can_join(layer, shortcut) else None
    if joined:
        layer = dataclasses.replace(layer, tensors=norms.only(layer.tensors, "x"))
    # The gradient needs the product, which the fused step does not store.
    return with_derivative_of(_apart, _fused, layer, joined)
