"""Batch normalization on checked arguments: its steps and their gradient rules.

The jitted functions here make an eager call one cached program, and lower equal layers once.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbn._src import checks, dispatch, sharding
from jbn._src.autodiff import as_gradient_of, vary_at_once, vary_together, with_custom_vjp
from jbn._src.ops.batch_norm.arguments import Options, devices_of
from jbn._src.ops.batch_norm.collectives import merge_across, sum_across
from jbn._src.results import Moments
from jbn._src.steps import batch_norm as formulas
from jbn._src.steps.sweep import Sweep, Values
from jbn.activations import Gated, Identity

_jit = functools.partial(jax.jit, static_argnums=0)
TERMS = ("center", "gain", "offset")


def only(values: Values, *names: str) -> Values:
    return {name: values[name] for name in names if name in values}


def step(
    options: Options, name: str, sweep: Sweep, tensors: Values, channel: Values
) -> tuple[Values, Values]:
    return dispatch.run_sweep(
        sweep,
        options.view,
        tensors,
        channel,
        operation=options.operation,
        name=f"{name} (activation unfused)" if options.unfused and sweep.apply else name,
        implementation=options.implementation,
    )


def _over_batch(
    function: Callable[[Options, Values, Any], tuple[Any, Any]],
    options: Options,
    tensors: Values,
    vectors: Any,
) -> tuple[Any, Any]:
    """`function`'s tensors and per-channel results, by device where only the batch is sharded."""
    x = tensors["x"]
    batch, *others = sharding.spec_of(x)
    if not batch or any(others) or 0 in options.view.axes or options.devices:
        return function(options, tensors, vectors)
    # A mask may be the same for every example.
    batched = {k: v for k, v in tensors.items() if v.ndim == x.ndim and v.shape[0] == x.shape[0]}
    common = {k: v for k, v in tensors.items() if k not in batched}

    def local(axis_name: Hashable, batched: Values, shared: tuple[Values, Any]) -> tuple[Any, Any]:
        view = dataclasses.replace(options.view, shape=batched["x"].shape)
        own = dataclasses.replace(options, view=view, devices=devices_of(axis_name, None))
        return function(own, batched | shared[0], shared[1])

    return sharding.over_batch(local, batched, (common, vectors))


def _two_steps(
    options: Options, names: tuple[str, str], sweep: Sweep, tensors: Values, channel: Values
) -> tuple[Values, Values]:
    """Reduces, then maps: as one step unless XLA should have the map."""
    # Given no activation, one most likely follows, which XLA can fuse only into its own map.
    if options.implementation is not None or options.activation != Identity():
        return step(options, " + ".join(names), sweep, tensors, channel)
    results, _ = step(options, names[0], sweep.reducing_part, tensors, channel)
    return results, step(options, names[1], sweep.mapping_part, tensors, channel | results)[1]


def canonical(options: Options, vectors: Values, dtype: Any) -> Values:
    return {k: v.reshape(options.view.feature_shape).astype(dtype) for k, v in vectors.items()}


def coefficients(options: Options, vectors: Values) -> Values:
    """From `mean` and `var`, and the optional `mean_low`, `scale` and `bias`."""
    rest = vectors.get("mean_low")
    return formulas.coefficients(vectors["mean"], rest, vectors["var"], vectors, options.epsilon)


def _forward_types(options: Options, tensors: Values, saving: bool) -> dict[str, Any]:
    """`y`, and a bit for each element where that spares the backward pass the residual."""
    gated = isinstance(options.activation, Gated) and options.view.can_pack
    # Packing joins rows, which would move them between devices.
    whole = not sharding.may_be_split(jax.typeof(tensors["x"]).sharding)
    keeps_gate = saving and gated and whole and "residual" in tensors
    keeps_gate &= not dispatch.is_for_cpu(options.implementation)  # It unpacks them one by one.
    return {"y": tensors["x"].dtype} | ({"gate": bool} if keeps_gate else {})


def _kept_tensors(options: Options, tensors: Values, outputs: Values) -> Values:
    """The tensors that the backward pass reads."""
    if "gate" in outputs or options.activation == Identity():
        return only(tensors | outputs, "x", "mask", "gate")
    return only(tensors, "x", "mask", "residual")


def _backward_types(options: Options, tensors: Values) -> dict[str, Any]:
    """`dx`, and `dresidual` unless it is `dy` itself."""
    differs = "residual" in tensors and options.activation != Identity()
    return {"dx": tensors["x"].dtype} | (
        {"dresidual": tensors["residual"].dtype} if differs else {}
    )


def _tensor_gradients(outputs: Values, dy: Array) -> Values:
    return {"x": outputs["dx"], "residual": outputs.get("dresidual", dy)}


def _with_gradient(options: Options, tensors: Values, local: Values) -> Moments:
    """The moments `local` of `tensors`, as a differentiable function of `x`."""

    def forward(inputs: Values, saving: bool) -> tuple[Any, None, Any]:
        data, fields = only(inputs, "x", "mask"), only(inputs, *Moments._fields)
        # Higher derivatives need the saved mean to be a function of `x` too.
        batch = _with_gradient(options, data, fields) if saving else Moments(**fields)
        channel = {"center": batch.mean, "rest": batch.mean_low, "count": batch.count}
        return (batch.mean, batch.var), None, (data, channel)

    def backward(saved: tuple[Values, Values], cotangents: tuple[Array, Array]) -> Values:
        data, channel = saved
        channel = channel | {"dmean": cotangents[0], "dvar": cotangents[1]}
        sweep = formulas.moments_backward(data["x"].dtype)
        return {"x": step(options, "statistics gradient", sweep, data, channel)[1]["dx"]}

    inputs = only(tensors, "x", "mask") | only(local, *Moments._fields)
    (mean, var), _ = with_custom_vjp(forward, backward, inputs)
    return Moments(mean, var, local["count"], local["mean_low"])


def _moments(options: Options, tensors: Values) -> Moments:
    data = lax.stop_gradient(only(tensors, "x", "mask"))
    local = _with_gradient(
        options, tensors, step(options, "statistics", formulas.moments(), data, {})[0]
    )
    return merge_across(local, options.devices) if options.devices else local


@_jit
def moments(options: Options, tensors: Values) -> Moments:
    return _over_batch(lambda own, data, _: (None, _moments(own, data)), options, tensors, None)[1]


def normalize(options: Options, tensors: Values, channel: Values) -> Array:
    """`y` from the per-channel `center`, `gain` and `offset`, differentiable in each."""

    def forward(inputs: Values, saving: bool) -> tuple[Array, None, Any]:
        data, vectors = only(inputs, *tensors), only(inputs, *TERMS)
        sweep = formulas.normalize(options.activation, _forward_types(options, data, saving))
        _, outputs = step(options, "normalization", sweep, data, vectors)
        return outputs["y"], None, (_kept_tensors(options, data, outputs), vectors)

    def backward(saved: tuple[Values, Values], dy: Array) -> Values:
        data, vectors = saved[0] | {"dy": dy}, saved[1]
        sweep = formulas.gradient_sums(options.activation)
        sums, _ = step(options, "gradient sums", sweep, data, vectors)
        sweep = formulas.input_gradient(options.activation, out_types)
        _, outputs = step(options, "input gradient", sweep, data, vectors)
        dcenter = -vectors["gain"] * sums["doffset"]
        found = {"center": dcenter, "gain": sums["dgain"], "offset": sums["doffset"]}
        return found | _tensor_gradients(outputs, dy)

    out_types = _backward_types(options, tensors)
    return with_custom_vjp(forward, backward, tensors | channel)[0]


def _train_backward(
    options: Options, out_types: dict[str, Any], tensors: Values, channel: Values
) -> Values:
    """The gradients of `x`, `residual`, `scale` and `bias`, from `tensors["dy"]`."""
    sweep = formulas.train_backward(options.activation, out_types)
    names = ("gradient sums", "input gradient")
    if options.devices:
        results, _ = step(options, names[0], sweep.reducing_part, tensors, channel)
        level, tilt = sum_across(jnp.stack([results["level"], results["tilt"]]), options.devices)
        channel = channel | {"level": level, "tilt": tilt}
        _, outputs = step(options, names[1], sweep.mapping_part, tensors, channel)
    else:
        results, outputs = _two_steps(options, names, sweep, tensors, channel)
    found = {"scale": results["dscale"], "bias": results["dbias"]}
    return found | _tensor_gradients(outputs, tensors["dy"])


def _train_locally(options: Options, tensors: Values, parameters: Values) -> tuple[Array, Moments]:
    def forward(inputs: Values, saving: bool) -> tuple[Array, Values, Any]:
        data, names = only(inputs, *tensors), ("statistics", "normalization")
        types = _forward_types(options, data, saving)
        sweep = formulas.train(options.activation, types, options.epsilon)
        results, outputs = _two_steps(options, names, sweep, data, only(inputs, *parameters))
        channel = only(results, *TERMS, "rest", "count", "inv_std")
        return outputs["y"], results, (_kept_tensors(options, data, outputs), channel)

    def backward(saved: tuple[Values, Values], dy: Array) -> Values:
        return _train_backward(options, out_types, saved[0] | {"dy": dy}, saved[1])

    out_types = _backward_types(options, tensors)
    y, results = with_custom_vjp(forward, backward, tensors | parameters)
    # A rule of their own, so that moments which nothing differentiates cost nothing.
    return y, _with_gradient(options, tensors, results)


def _train(options: Options, tensors: Values, parameters: Values) -> tuple[Array, Moments]:
    parameters = canonical(options, parameters, checks.working_type(tensors["x"].dtype))
    if not options.devices:
        return _train_locally(options, tensors, parameters)
    batch = _moments(options, tensors)
    terms = only(coefficients(options, batch._asdict() | parameters), *TERMS)
    return normalize(options, tensors, vary_at_once(terms, like=tensors)), batch


@_jit
def train(options: Options, tensors: Values, parameters: Values) -> tuple[Array, Moments]:
    return _over_batch(_train, options, tensors, parameters)


def apply_terms(options: Options, tensors: Values, terms: Values) -> Array:
    """`normalize`, for tensors and `TERMS` that may lie on several devices."""

    def local(options: Options, tensors: Values, terms: Values) -> tuple[Array, None]:
        return normalize(options, tensors, vary_at_once(terms, like=tensors)), None

    return _over_batch(local, options, tensors, only(terms, *TERMS))[0]


def working_vectors(options: Options, vectors: Values, x_type: Any) -> Values:
    """`mean` and `var`, and the optional `mean_low`, `scale` and `bias`, in the working type."""
    dtype = checks.working_type(x_type)
    vectors = canonical(
        options, vectors, checks.working_type(dtype, *map(jnp.result_type, vectors.values()))
    )
    if vectors["mean"].dtype != dtype:  # A float64 mean keeps its precision.
        mean = vectors["mean"].astype(dtype)
        low = vectors.get("mean_low", 0.0) + lax.stop_gradient(vectors["mean"] - mean)
        vectors |= {"mean": mean, "mean_low": low}
    return canonical(options, vectors, dtype)


@_jit
def infer(options: Options, tensors: Values, vectors: Values) -> Array:
    vectors = working_vectors(options, vectors, tensors["x"].dtype)
    return apply_terms(options, tensors, coefficients(options, vectors))


def _gradients(
    options: Options, tensors: Values, vectors: tuple[Values, Moments]
) -> tuple[Values, Values]:
    """The gradients of the tensors and of the parameters, from `tensors["dy"]`."""
    parameters, batch = vectors
    dtype = checks.working_type(tensors["x"].dtype)

    def prepare(inputs: Values) -> Values:
        shaped = inputs | canonical(options, only(inputs, *parameters), dtype)
        return vary_together(shaped, like=tensors)

    inputs, unprepare = jax.vjp(prepare, only(tensors, "x", "residual") | parameters)
    fields = canonical(options, batch._asdict(), dtype)
    channel = coefficients(options, fields | inputs) | {"count": fields["count"]}
    data = _kept_tensors(options, tensors, {}) | only(tensors, "dy")
    found = _train_backward(options, _backward_types(options, tensors), data, channel)
    (found,) = unprepare({k: as_gradient_of(jax.typeof(v), found[k]) for k, v in inputs.items()})
    return only(found, *tensors), only(found, *parameters)


@_jit
def train_backward(
    options: Options, dy: Array, tensors: Values, parameters: Values, batch: Moments
) -> Values:
    """The gradient of each float array in `tensors` and `parameters`, by its name."""
    large, small = _over_batch(_gradients, options, tensors | {"dy": dy}, (parameters, batch))
    inputs = tensors | parameters
    return {k: as_gradient_of(jax.typeof(inputs[k]), v) for k, v in (large | small).items()}
