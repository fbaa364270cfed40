"""Batch normalization and its gradients, as sweeps.

Tensors are named `x`, `mask`, `residual`, `dy` and `gate`. Per channel,
`y = activation((x - center) * gain + offset + residual)`. The mean is `center + rest`, and `offset`
has taken in `rest`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbn._src.steps.moments import MomentSums, PivotedSums, per_value
from jbn._src.steps.sweep import State, Sums, Sweep, Values, kept
from jbn.activations import Activation, Gated


def coefficients(
    center: Array, rest: Array | None, var: Array, parameters: Values, epsilon: float
) -> Values:
    """What the maps need, from the optional parameters `scale` and `bias`."""
    inv_std = lax.rsqrt(var + epsilon)
    gain = inv_std * parameters.get("scale", 1.0)
    offset = parameters.get("bias", jnp.zeros_like(gain))
    terms = {"center": center, "gain": gain, "offset": offset, "inv_std": inv_std}
    return terms if rest is None else terms | {"rest": rest, "offset": offset - rest * gain}


def _is_read(tensors: Values) -> Array | None:
    """Where `x` stands for itself: a masked value that is not finite is read as zero."""
    return tensors["mask"] | jnp.isfinite(tensors["x"]) if "mask" in tensors else None


def centered(tensors: Values, channel: Values) -> Array:
    return kept(tensors["x"], _is_read(tensors)) - channel["center"]


def centered_residual(tensors: Values, channel: Values) -> Array:
    """For a residual that is itself not yet normalized. `offset` has taken in its offset."""
    return tensors["residual"] - channel["residual_center"]


def preactivation(tensors: Values, channel: Values) -> Array:
    z = centered(tensors, channel) * channel["gain"] + channel["offset"]
    if "residual_gain" in channel:
        return z + centered_residual(tensors, channel) * channel["residual_gain"]
    return z + tensors["residual"] if "residual" in tensors else z


def _pulled(activation: Activation, tensors: Values, channel: Values) -> Array:
    """The gradient of the pre-activation."""
    if isinstance(activation, Gated) and "gate" in tensors:
        return activation.pull_gated(tensors["dy"], tensors["gate"])
    return activation.pull(tensors["dy"], preactivation(tensors, channel))


def _gradient_sums(activation: Activation) -> Sums:
    def terms(tensors: Values, channel: Values) -> State:
        pulled = _pulled(activation, tensors, channel)
        return pulled, pulled * centered(tensors, channel)

    return Sums(terms, fields=2)


def _through_moments(tensors: Values, channel: Values) -> Array:
    """The gradient that reaches `x` by way of its mean and variance."""
    return kept(
        channel["level"] + centered(tensors, channel) * channel["tilt"], tensors.get("mask")
    )


def line_of(dmean: Array, dvar: Array, channel: Values) -> Values:
    """The `level` and `tilt` of `_through_moments`, from the gradients of the moments."""
    tilt = per_value(2 * dvar, channel["count"])
    return {"level": per_value(dmean, channel["count"]) - channel["rest"] * tilt, "tilt": tilt}


def _finish_gradients(totals: State, channel: Values) -> Values:
    """Returns `dscale`, `dbias` and the line that the gradient of `x` needs."""
    dbias, dgain = totals
    dscale = (dgain - channel["rest"] * dbias) * channel["inv_std"]
    dmean = -channel["gain"] * dbias
    dvar = -0.5 * channel["gain"] * channel["inv_std"] * dscale
    return {"dscale": dscale, "dbias": dbias} | line_of(dmean, dvar, channel)


def moments() -> Sweep:
    """Results: the fields of `Moments`."""
    return Sweep(MomentSums(), lambda totals, _: PivotedSums(*totals).moments()._asdict())


def moments_backward(dtype: Any) -> Sweep:
    """From `dmean`, `dvar` and the moments to the output `dx`."""

    def apply(tensors: Values, channel: Values) -> Values:
        line = line_of(channel["dmean"], channel["dvar"], channel)
        return {"dx": _through_moments(tensors, channel | line)}

    return Sweep(apply=apply, out_types={"dx": dtype})


def normalize(activation: Activation, out_types: dict[str, Any]) -> Sweep:
    """From `center`, `gain` and `offset` to the outputs `y` and, if asked for, `gate`."""

    def apply(tensors: Values, channel: Values) -> Values:
        z = preactivation(tensors, channel)
        gate = {"gate": activation.gate(z)} if isinstance(activation, Gated) else {}
        return {"y": activation.value(z)} | gate

    return Sweep(apply=apply, out_types=out_types)


def train(activation: Activation, out_types: dict[str, Any], epsilon: float) -> Sweep:
    """`moments`, `coefficients` and `normalize` in one."""

    def finish(totals: State, parameters: Values) -> Values:
        sums = PivotedSums(*totals)
        batch = sums.moments()
        # Centered on the pivot, XLA can reuse the deviations that it summed.
        return batch._asdict() | coefficients(sums.pivot, sums.rest, batch.var, parameters, epsilon)

    return Sweep(
        MomentSums(), finish, normalize(activation, out_types).apply, out_types, kept=("x",)
    )


def gradient_sums(activation: Activation) -> Sweep:
    """Results: the gradients `doffset` and `dgain` of `normalize`."""
    return Sweep(
        _gradient_sums(activation), lambda totals, _: {"doffset": totals[0], "dgain": totals[1]}
    )


def input_gradient(activation: Activation, out_types: dict[str, Any]) -> Sweep:
    """Outputs `dx` and, if asked for, `dresidual`. The moments count only if given their line."""

    def apply(tensors: Values, channel: Values) -> Values:
        pulled = _pulled(activation, tensors, channel)
        dx = kept(pulled * channel["gain"], _is_read(tensors))
        if "tilt" in channel:
            dx += _through_moments(tensors, channel)
        return {"dx": dx, "dresidual": pulled}

    return Sweep(apply=apply, out_types=out_types)


def train_backward(activation: Activation, out_types: dict[str, Any]) -> Sweep:
    """Results `dscale`, `dbias`, `level` and `tilt`, then `input_gradient`."""
    apply = input_gradient(activation, out_types).apply
    return Sweep(_gradient_sums(activation), _finish_gradients, apply, out_types)
