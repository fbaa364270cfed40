"""Convolutions that XLA partitions correctly before jax 0.12.2.

Where both operands are split, its partitioner may take partial products and add them over all
devices, so that it counts every copy of an operand that is also replicated. That path takes split
spatial dimensions, and a grouped weight gradient's split batch. Each convolution is steered off it.

Shardings from `in_shardings` or constraints are unknown while tracing. So a primitive stands in for
`lax`'s, has its rules, and is lowered to it alone unless the program spans enough devices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jbn._src import sharding
from jbn._src.autodiff import new_primitive

_IS_FAULTY = jax.__version_info__ < (0, 12, 2)

Rhs = Literal["kernel", "activations"]
"""What a convolution's second operand is. A weight gradient's is `dy`."""


def _is_at_risk(devices: int) -> bool:
    """Whether XLA may err on this many devices. It takes two parts with two copies each."""
    return _IS_FAULTY and devices >= 4


def needs_guard(operands: Any) -> bool:
    """Whether `lax` alone may fail on these arrays, as far as tracing can tell."""
    types = [jax.typeof(array) for array in jax.tree.leaves(operands)]
    mesh = sharding.mesh_of(*types)
    is_split = any(any(t.sharding.spec) for t in types)
    return is_split or _is_at_risk(jax.device_count() if mesh.empty else _partitions(mesh))


@dataclasses.dataclass(frozen=True)
class Guard:
    """How convolutions are kept from the fault.

    Attributes:
        fully_split: No two devices hold the same part of an activation, so its rows may stay split.
    """

    rhs: Rhs
    fully_split: bool = False

    def __call__(self, function: Callable[..., Array], *args: Array) -> Array:
        """`function(*args)`, whose convolutions are not inside `jit` or control flow."""
        mesh = sharding.mesh_of(*map(jax.typeof, args))
        # On any version, it also gives vmap the sharded convolutions that `lax` refuses.
        if mesh.empty and not _IS_FAULTY:
            return function(*args)
        return sharding.as_auto(functools.partial(self._rewritten, function), function, *args)

    def _rewritten(self, function: Callable[..., Array], *args: Array) -> Array:
        """Replaces each of `lax`'s convolutions by the primitive."""
        closed = jax.make_jaxpr(function)(*args)
        jaxpr = closed.jaxpr
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands = map(read, eqn.invars)
            if eqn.primitive is lax.conv_general_dilated_p:
                params = dict(eqn.params)
                if not sharding.mesh_of(eqn.outvars[0].aval).explicit_axes:
                    params["out_sharding"] = None  # It says nothing, and vmap refuses it.
                convolution = _Convolution(self, tuple(params.items()))
                results = convolution.bind(*operands)
            else:
                results = eqn.primitive.bind(*operands, **eqn.params)
            values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
        return read(jaxpr.outvars[0])


def _partitions(mesh: AbstractMesh) -> int:
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """One of `lax`'s convolutions, given by the parameters of its primitive."""

    guard: Guard
    params: tuple[tuple[str, Any], ...] = dataclasses.field(repr=False)

    def bind(self, lhs: Array, rhs: Array) -> Array:
        return _convolution_p.bind(lhs, rhs, convolution=self)

    @property
    def is_grouped(self) -> bool:
        """Whether it is the weight gradient of a convolution with groups."""
        return self.guard.rhs == "activations" and dict(self.params)["batch_group_count"] > 1

    def plain(self, lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated_p.bind(lhs, rhs, **dict(self.params))

    def transposed(self, index: int, operands: Sequence[Any], cotangent: Array) -> Array:
        """The gradient of operand `index`, which need only be a type."""

        def pull(other: Array, cotangent: Array) -> Array:
            def linear(own: Array) -> Array:
                if index:
                    return self.plain(other, own)
                # XLA also errs in the reshapes of `lax`'s rule for batch groups, if they are split.
                if _IS_FAULTY and self.is_grouped:
                    return _by_taps(self, own, other)
                return self.plain(own, other)

            return jax.linear_transpose(linear, operands[index])(cotangent)[0]

        guard = dataclasses.replace(self.guard, rhs="activations") if index else self.guard
        return guard._rewritten(pull, operands[1 - index], cotangent)

    def steered(self, mesh: AbstractMesh, lhs: Array, rhs: Array) -> Array:
        """The convolution in a form that is right however `mesh` splits its operands."""
        params: dict[str, Any] = {**dict(self.params), "out_sharding": None}
        numbers = params["dimension_numbers"]
        convolve = functools.partial(lax.conv_general_dilated_p.bind, **params)

        def whole(x: Array, axes: Sequence[int]) -> Array:
            if mesh.empty:
                return x
            spec = P(*(None if axis in axes else P.UNCONSTRAINED for axis in range(x.ndim)))
            own = sharding.mesh_of(jax.typeof(x))
            return lax.with_sharding_constraint(x, NamedSharding(mesh if own.empty else own, spec))

        def steer(lhs: Array, rhs: Array) -> Array:
            if self.guard.rhs == "kernel":
                return convolve(lhs, whole(rhs, numbers.rhs_spec))
            if self.is_grouped:
                return _by_taps(self, lhs, rhs)
            if self.guard.fully_split:
                return convolve(lhs, rhs)
            product = convolve(whole(lhs, numbers.lhs_spec[2:]), whole(rhs, numbers.rhs_spec[2:]))
            return whole(product, numbers.out_spec[2:])

        return sharding.as_auto(steer, self.plain, lhs, rhs)


def _by_taps(convolution: _Convolution, lhs: Array, rhs: Array) -> Array:
    """A grouped weight gradient, as one contraction for each position in the kernel's window."""
    params = dict(convolution.params)
    numbers, groups = params["dimension_numbers"], params["batch_group_count"]
    stride, dilation = params["window_strides"], params["rhs_dilation"]
    result = jax.eval_shape(convolution.plain, lhs, rhs)
    shape = [result.shape[axis] for axis in numbers.out_spec]
    lhs, rhs = lhs.transpose(numbers.lhs_spec), rhs.transpose(numbers.rhs_spec)
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0)] * 2 + [(*pads, gap - 1) for pads, gap in pairs]
    lhs = lax.pad(lhs, np.zeros((), lhs.dtype), widths)
    lhs, rhs = (x.reshape(groups, x.shape[0] // groups, *x.shape[1:]) for x in (lhs, rhs))
    summed = tuple(range(2, lhs.ndim))
    total_type = jnp.float32 if result.dtype.itemsize < 4 else result.dtype

    def tap(position: Sequence[int]) -> Array:
        seen, sizes = lhs, zip(position, stride, dilation, rhs.shape[3:], strict=True)
        for axis, (index, step, gap, size) in enumerate(sizes, 3):
            start = index * step
            seen = lax.slice_in_dim(seen, start, start + (size - 1) * gap + 1, gap, axis)
        return lax.dot_general(
            seen,
            rhs,
            ((summed, summed), ((0,), (0,))),
            params["precision"],
            total_type,
        )

    taps = jnp.stack([tap(position) for position in np.ndindex(*shape[2:])], -1)
    product = taps.swapaxes(0, 1).reshape(shape).astype(result.dtype)
    return product.transpose(np.argsort(numbers.out_spec).tolist())


def _result_type(lhs: Any, rhs: Any, convolution: _Convolution) -> Any:
    return lax.conv_general_dilated_p.abstract_eval(lhs, rhs, **dict(convolution.params))[0]


def _transpose(cotangent: Any, *operands: Any, convolution: _Convolution) -> list[Any]:
    index = int(ad.is_undefined_primal(operands[1]))
    types = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
    gradient = convolution.transposed(index, types, ad.instantiate_zeros(cotangent))
    return [None, gradient] if index else [gradient, None]


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], convolution: _Convolution
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return convolution.bind(*args), None
    mapped = jax.vmap(convolution.plain, tuple(dims), spmd_axis_name=axis.spmd_name)
    return convolution.guard._rewritten(mapped, *args), 0


def _lower(ctx: Any, lhs: Any, rhs: Any, convolution: _Convolution) -> Any:
    mesh, context = sharding.mesh_of(*ctx.avals_in), ctx.module_context.axis_context
    if mesh.empty and hasattr(context, "num_devices"):
        # Shardy takes meshes of one size to be the same.
        mesh = AbstractMesh((context.num_devices,), ("devices",), (AxisType.Auto,))
    steered = functools.partial(convolution.steered, mesh)
    function = steered if _is_at_risk(_partitions(mesh)) else convolution.plain
    return mlir.lower_fun(function, multiple_results=False)(ctx, lhs, rhs)


_convolution_p = new_primitive("jbn_convolution", multiple_results=False)
_convolution_p.def_abstract_eval(_result_type)
ad.defjvp(
    _convolution_p,
    lambda tangent, _, rhs, convolution: convolution.bind(tangent, rhs),
    lambda tangent, lhs, _, convolution: convolution.bind(lhs, tangent),
)
ad.primitive_transposes[_convolution_p] = _transpose
batching.fancy_primitive_batchers[_convolution_p] = _batch
mlir.register_lowering(_convolution_p, _lower)
