"""Batch normalization on checked arguments: its steps and their gradient rules.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._src import checks, dispatch, sharding
from jbn._src.autodiff import Tree, as_gradient_of, vary_at_once, vary_together, with_custom_vjp
from jbn._src.ops.batch_norm.arguments import Options, devices_of
from jbn._src.ops.batch_norm.collectives import merge_across, sum_across
from jbn._src.results import Gradients, Moments
from jbn._src.steps import batch_norm as formulas
from jbn._src.steps.batch_norm import Backward, Batch, Line, Parameters, Statistics, Terms
from jbn._src.steps.moments import Input, MomentSums
from jbn._src.steps.reduce_map import Operands, ReduceMap, Results
from jbn.activations import Gated, Identity

_jit = functools.partial(jax.jit, static_argnums=0)


class Receivers(NamedTuple):
    """The arrays that get a batch norm's two full-size gradients, each in its own type.

    Attributes:
        x: `x`, or an equal array.
        preactivation: The residual, or whatever else moves the activation's argument.
    """

    x: Array | None
    preactivation: Array | None


def _run(options: Options, name: str, step: ReduceMap, operands: Operands) -> Results:
    name += " (activation unfused)" if options.unfused and step.map else ""
    return options.caller.run(name, step, operands)


def _over_batch(
    function: Callable[[Options, Any, Any], tuple[Any, Any]],
    options: Options,
    tensors: Any,
    vectors: Any,
) -> tuple[Any, Any]:
    """`function`'s tensors and per-channel results, by device where only the batch is sharded."""
    x = jax.tree.leaves(tensors)[0]
    batch, *others = sharding.spec_of(x)
    if not batch or any(others) or 0 in options.view.axes or options.devices:
        return function(options, tensors, vectors)

    def local(axis_name: Hashable, tensors: Any, vectors: Any) -> tuple[Any, Any]:
        view = dataclasses.replace(options.view, shape=jax.tree.leaves(tensors)[0].shape)
        own = dataclasses.replace(options, view=view, devices=devices_of(axis_name, None))
        return function(own, tensors, vectors)

    # A mask may be the same for every example.
    tensors = jax.tree.map(lambda t: jnp.broadcast_to(t, (len(x), *t.shape[1:])), tensors)
    return sharding.over_batch(local, tensors, vectors)


def _reduce_then_map(
    options: Options, names: tuple[str, str], step: ReduceMap, operands: Operands
) -> Results:
    """One step, unless XLA should have the map."""
    # Given no activation, one most likely follows, which XLA can fuse only into its own map.
    if options.caller.implementation is not None or options.activation != Identity():
        return _run(options, " + ".join(names), step, operands)
    results = _run(options, names[0], step.reducing_part, operands).vectors
    mapped = Operands(operands.tensors, step.for_map(operands.vectors, results))
    return Results(results, _run(options, names[1], step.mapping_part, mapped).tensors)


def canonical(options: Options, vectors: Tree, dtype: Any) -> Tree:
    return jax.tree.map(lambda v: v.reshape(options.view.feature_shape).astype(dtype), vectors)


def _normalizing(options: Options, tensors: Input, terms: Terms | None, saving: bool) -> Any:
    """The map to `y`, with a bit an element where that spares the backward pass the residual."""
    f, implementation = options.activation, options.caller.implementation
    is_gated = isinstance(f, Gated) and type(f).pull is Gated.pull
    is_raw = terms is not None and terms.residual_gain is not None  # Then the sums read it anyway.
    spares = saving and is_gated and tensors.residual is not None and not is_raw
    # Packing joins rows, which would move them between devices. A CPU unpacks them one by one.
    can_pack = options.view.can_pack and not sharding.may_be_split(jax.typeof(tensors.x).sharding)
    stores_gate = spares and can_pack and not dispatch.is_for_cpu(implementation)
    return formulas.Normalize(f, tensors.x.dtype, stores_gate)


def _read_backward(options: Options, tensors: Input, terms: Terms, gate: Array | None) -> Input:
    is_spared = gate is not None or options.activation == Identity()
    return tensors._replace(residual=None) if is_spared and terms.residual_gain is None else tensors


def _input_gradient(options: Options, receivers: Receivers) -> formulas.InputGradient:
    dx_type, pulled_type = (None if r is None else r.dtype for r in receivers)
    is_dy = options.activation == Identity()
    return formulas.InputGradient(options.activation, dx_type, None if is_dy else pulled_type)


def _received(receivers: Receivers, found: formulas.TensorGradients, dy: Array) -> Receivers:
    pulled = dy if found.pulled is None else found.pulled
    return Receivers(found.dx, None if receivers.preactivation is None else pulled)


def _with_gradient(options: Options, tensors: Input, receiver: Array, local: Moments) -> Moments:
    """The moments `local` of `tensors`, as a differentiable function of `receiver`."""
    step = ReduceMap(options.view, map=formulas.MomentsGradient(receiver.dtype))

    def forward(x: Array, constants: tuple[Input, Moments], saving: bool) -> tuple[Any, None, Any]:
        tensors, batch = constants
        if saving:  # Higher derivatives need the saved mean to be a function of `x` too.
            batch = _with_gradient(options, tensors, x, batch)
        return (batch.mean, batch.var), None, (tensors, batch)

    def backward(saved: tuple[Input, Moments], cotangents: tuple[Array, Array]) -> Array:
        operands = Operands(saved[0], (saved[1], cotangents))
        return _run(options, "statistics gradient", step, operands).tensors

    constants = (tensors._replace(residual=None), local)
    (mean, var), _ = with_custom_vjp(forward, backward, receiver, constants)
    return local._replace(mean=mean, var=var)


def _moments(options: Options, tensors: Input, receiver: Array) -> Moments:
    operands = Operands(lax.stop_gradient(tensors._replace(residual=None)))
    local = _run(options, "statistics", ReduceMap(options.view, MomentSums()), operands).vectors
    local = _with_gradient(options, tensors, receiver, local)
    return merge_across(local, options.devices) if options.devices else local


@_jit
def moments(options: Options, tensors: Input, receiver: Array | None = None) -> Moments:
    """Their gradient goes to `receiver`, which equals `x` and by default is `x`."""
    large = tensors, tensors.x if receiver is None else receiver
    return _over_batch(lambda own, t, _: (None, _moments(own, *t)), options, large, None)[1]


def _normalize(options: Options, tensors: Input, receivers: Receivers, terms: Terms) -> Array:
    """`y`, differentiable in `receivers` and `terms`."""
    view, types = options.view, jax.tree.map(jax.typeof, receivers)

    def forward(inputs: tuple[Receivers, Terms], tensors: Input, saving: bool) -> Any:
        terms = inputs[1]
        step = ReduceMap(view, map=_normalizing(options, tensors, terms, saving))
        y, gate = _run(options, "normalization", step, Operands(tensors, terms)).tensors
        return y, None, (_read_backward(options, tensors, terms, gate), gate, terms)

    def backward(saved: tuple[Input, Array | None, Terms], dy: Array) -> tuple[Receivers, Terms]:
        tensors, terms = Backward(saved[0], dy, saved[1]), saved[2]
        step = ReduceMap(view, formulas.GradientSums.of(options.activation, terms))
        sums = _run(options, "gradient sums", step, Operands(tensors, terms)).vectors
        found, mapping = formulas.TensorGradients(None, None), _input_gradient(options, types)
        if types.x is not None or options.activation != Identity():
            operands = Operands(tensors, (terms, None))
            found = _run(options, "input gradient", ReduceMap(view, map=mapping), operands).tensors
        return _received(types, found, dy), sums.gradient_of(terms)

    terms = vary_at_once(terms, like=tensors)
    return with_custom_vjp(forward, backward, (receivers, terms), tensors)[0]


def _train_backward(
    options: Options, types: Receivers, tensors: Backward, terms: Terms, batch: Batch
) -> tuple[Receivers, Parameters]:
    sums = formulas.GradientSums(options.activation)
    step = ReduceMap(
        options.view, sums, formulas.FinishGradients(), _input_gradient(options, types)
    )
    names, operands = ("gradient sums", "input gradient"), Operands(tensors, terms, batch)
    if options.devices:
        found = _run(options, names[0], step.reducing_part, operands).vectors
        line = Line(*sum_across(jnp.stack(found.line), options.devices))
        large = _run(options, names[1], step.mapping_part, Operands(tensors, (terms, line))).tensors
    else:
        found, large = _reduce_then_map(options, names, step, operands)
    return _received(types, large, tensors.dy), Parameters(found.dscale, found.dbias)


def _of_given(parameters: Parameters, gradients: Parameters) -> Parameters:
    return Parameters(
        *(None if p is None else g for p, g in zip(parameters, gradients, strict=True))
    )


def _train_locally(
    options: Options, tensors: Input, parameters: Parameters
) -> tuple[Array, Moments]:
    inputs = Receivers(tensors.x, tensors.residual), parameters
    types = jax.tree.map(jax.typeof, inputs)

    def forward(inputs: tuple[Receivers, Parameters], tensors: Input, saving: bool) -> Any:
        finish = formulas.FinishTraining(options.epsilon)
        mapping = _normalizing(options, tensors, None, saving)
        step = ReduceMap(options.view, MomentSums(), finish, mapping, is_read_again=True)
        operands, names = Operands(tensors, None, inputs[1]), ("statistics", "normalization")
        (moments, terms, rest, inv_std), (y, gate) = _reduce_then_map(
            options, names, step, operands
        )
        read = _read_backward(options, tensors, terms, gate)
        return y, moments, (read, gate, terms, Batch(rest, moments.count, inv_std))

    def backward(saved: Any, dy: Array) -> tuple[Receivers, Parameters]:
        tensors, gate, terms, batch = saved
        large, small = _train_backward(options, types[0], Backward(tensors, dy, gate), terms, batch)
        return large, _of_given(types[1], small)

    y, batch = with_custom_vjp(forward, backward, inputs, tensors)
    # A rule of their own, so that moments which nothing differentiates cost nothing.
    return y, _with_gradient(options, tensors, tensors.x, batch)


def _train(options: Options, tensors: Input, parameters: Parameters) -> tuple[Array, Moments]:
    wide = checks.working_type(tensors.x.dtype)
    parameters = canonical(options, parameters, wide)
    if not options.devices:
        return _train_locally(options, tensors, parameters)
    receiver = tensors.x.astype(wide)  # The two parts of its gradient meet before any rounding.
    batch = _moments(options, tensors, receiver)
    terms = Statistics.of(batch).terms(parameters, options.epsilon)
    return _normalize(options, tensors, Receivers(receiver, tensors.residual), terms), batch


@_jit
def train(options: Options, tensors: Input, parameters: Parameters) -> tuple[Array, Moments]:
    return _over_batch(_train, options, tensors, parameters)


@_jit
def normalize(options: Options, tensors: Input, receivers: Receivers, terms: Terms) -> Array:
    """`y` from its terms, differentiable in them and in `receivers`."""

    def local(options: Options, large: tuple[Input, Receivers], terms: Terms) -> tuple[Array, None]:
        return _normalize(options, *large, terms), None

    return _over_batch(local, options, (tensors, receivers), terms)[0]


def working_vectors(
    options: Options, vectors: tuple[Statistics, Parameters], x_type: Any
) -> tuple[Statistics, Parameters]:
    """In the feature shape and the working type. A float64 mean keeps its precision."""
    dtype = checks.working_type(x_type)
    widest = checks.working_type(dtype, *map(jnp.result_type, jax.tree.leaves(vectors)))
    (center, var, rest), parameters = canonical(options, vectors, widest)
    if widest != dtype:
        rounded = center.astype(dtype)
        dropped = lax.stop_gradient(center - rounded.astype(widest))
        center, rest = rounded, dropped if rest is None else rest + dropped
    return canonical(options, (Statistics(center, var, rest), parameters), dtype)


@_jit
def infer(options: Options, tensors: Input, vectors: tuple[Statistics, Parameters]) -> Array:
    statistics, parameters = working_vectors(options, vectors, tensors.x.dtype)
    terms = statistics.terms(parameters, options.epsilon)
    return normalize(options, tensors, Receivers(tensors.x, tensors.residual), terms)


def _gradients(
    options: Options, tensors: Backward, vectors: tuple[Parameters, Moments]
) -> tuple[Receivers, Parameters]:
    dtype = checks.working_type(tensors.input.x.dtype)

    def prepare(receivers: Receivers, parameters: Parameters) -> tuple[Receivers, Parameters]:
        return vary_together((receivers, canonical(options, parameters, dtype)), like=tensors)

    receivers = Receivers(tensors.input.x, tensors.input.residual)
    inputs, unprepare = jax.vjp(prepare, receivers, vectors[0])
    moments = canonical(options, vectors[1], dtype)
    terms = Statistics.of(moments).terms(inputs[1], options.epsilon)
    batch = Batch(jnp.asarray(moments.mean_low), moments.count, moments.inv_std(options.epsilon))
    read = tensors._replace(input=_read_backward(options, tensors.input, terms, None))
    large, small = _train_backward(options, receivers, read, terms, batch)
    return unprepare(_as_gradients(inputs, (large, _of_given(inputs[1], small))))


def _as_gradients(primals: Tree, gradients: Tree) -> Tree:
    return jax.tree.map(as_gradient_of, jax.tree.map(jax.typeof, primals), gradients)


@_jit
def train_backward(
    options: Options, dy: Array, tensors: Input, parameters: Parameters, batch: Moments
) -> Gradients:
    found = _over_batch(_gradients, options, Backward(tensors, dy), (parameters, batch))
    large, small = _as_gradients((Receivers(tensors.x, tensors.residual), parameters), found)
    return Gradients(large.x, small.scale, small.bias, large.preactivation)  # type: ignore[arg-type]
