"""One link of a chain: finish the last batch norm, convolve, and take the next one's moments.

Its gradient rule is the mirror image. Each direction is one step where a kernel can do it all, and
otherwise has steps of their own for the parts that do not fit.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array, lax

from jbn._src import dispatch
from jbn._src.autodiff import batched_together, with_custom_vjp
from jbn._src.ops.batch_norm.rules import only
from jbn._src.results import Moments
from jbn._src.steps import batch_norm, fusion
from jbn._src.steps.convolution import PREPARED, Convolution, Prologue, gradient_type
from jbn._src.steps.geometry import Geometry, Shape
from jbn._src.steps.sweep import Sweep, Values
from jbn._src.steps.view import View
from jbn.activations import Activation


@dataclasses.dataclass(frozen=True)
class Link:
    """Everything static about a link.

    Attributes:
        activation: That of the input.
        returns_input: Whether the finished input is an output too.
        feeds_residual_sum: Whether a residual is added to the normalized output. The output's
            gradient then arrives as a product, which only XLA can take without storing it.
    """

    operation: str
    geometry: Geometry
    implementation: dispatch.Implementation
    activation: Activation
    returns_input: bool
    feeds_residual_sum: bool

    def _convolve(
        self, name: str, convolution: Convolution, tensors: Values, channel: Values
    ) -> Values:
        return dispatch.run_convolution(
            convolution,
            tensors,
            channel,
            operation=self.operation,
            name=name,
            implementation=self.implementation,
        )

    def _sweep(
        self, name: str, sweep: Sweep, shape: Shape, tensors: Values, channel: Values
    ) -> Values:
        results, outputs = dispatch.run_sweep(
            sweep,
            View(shape, (self.geometry.channel_axis,)),
            tensors,
            channel,
            operation=self.operation,
            name=name,
            implementation=self.implementation,
        )
        return results | outputs

    def _prepared(self, name: str, prologue: Prologue, tensors: Values, channel: Values) -> Array:
        """A prologue as a step of its own."""
        source = tensors[prologue.tensors[0]]
        sweep = Sweep(
            apply=lambda *values: {PREPARED: prologue.formula(*values)},
            out_types={PREPARED: source.dtype},
        )
        tensors, channel = only(tensors, *prologue.tensors), only(channel, *prologue.vectors)
        return self._sweep(name, sweep, source.shape, tensors, channel)[PREPARED]

    def _input(self, tensors: Values, terms: Values) -> Array:
        if not terms:
            return tensors["x"]
        prologue = fusion.finishing(self.activation, only(tensors, "x", "residual"), terms)
        return _stored(self._prepared("normalization", prologue, tensors, terms))

    def _fuses(self, convolution: Convolution, tensors: Mapping[str, Any]) -> bool:
        return dispatch.has_kernel_for(convolution, dict(tensors), self.implementation)

    def _forward(self, tensors: Values, terms: Values, kernel: Array, keeps_input: bool) -> Values:
        """`y`, the fields of its `Moments` and, at least if `keeps_input`, the input."""
        counting = _counting(self.geometry, kernel.dtype)
        if terms:
            whole = dataclasses.replace(
                counting,
                prologue=fusion.finishing(self.activation, tensors, terms),
                out_types=dict.fromkeys(("y", PREPARED) if keeps_input else ("y",), kernel.dtype),
            )
            if self._fuses(whole, operands := tensors | {"kernel": kernel}):
                name = "normalization + convolution + statistics"
                return self._convolve(name, whole, operands, terms)
        operands = {"x": self._input(tensors, terms), "kernel": kernel}
        if self._fuses(counting, operands):
            found = self._convolve("convolution + statistics", counting, operands, {})
        else:
            plain = dataclasses.replace(counting, totals=None)
            found = self._convolve("convolution", plain, operands, {})
            y = found["y"]
            found |= self._sweep("statistics", batch_norm.moments(), y.shape, {"x": y}, {})
        return found | {PREPARED: operands["x"]}

    def _fused_backward(
        self, tensors: Values, terms: Values, kernel: Array, weights_type: Any
    ) -> Convolution | None:
        """The data gradient with as much of the rest as one kernel takes."""
        geometry, dtype = self.geometry, kernel.dtype
        output = jax.ShapeDtypeStruct(geometry.output_shape, dtype)
        # A narrow gradient costs less in a pass of its own, which XLA joins with the one before.
        is_wide = geometry.groups > 1 or geometry.out_channels > geometry.in_channels
        prologues = [fusion.WHOLE_GRADIENT] * (is_wide and not self.feeds_residual_sum)
        for with_weights, prologue in itertools.product((True, False), (*prologues, None)):
            out_types = {_gradient_name(tensors): dtype}
            if with_weights:
                out_types["dkernel"] = weights_type
            elif prologue:
                out_types[PREPARED] = dtype
            totals = fusion.term_gradients(terms) if terms else None
            epilogue = fusion.pulling(self.activation)
            convolution = Convolution("data", geometry, epilogue, out_types, prologue, totals)
            given = tensors | {"dy": output, "y": output, "kernel": kernel}
            given |= {"dskip": tensors["x"]} if self.returns_input else {}
            if convolution.is_link and self._fuses(convolution, _read_by(convolution, given)):
                return convolution
        return None

    def _pull_apart(self, tensors: Values, terms: Values) -> Values:
        """What the backward epilogue and its totals give, from the data gradient `dy`."""
        name, dtype, shape = _gradient_name(tensors), tensors["x"].dtype, tensors["x"].shape
        if not terms:
            return {"dx": tensors["dy"] + tensors["dskip"] if self.returns_input else tensors["dy"]}
        # Alone, `dy` gives the sums directly, and XLA need not store the map.
        mapped = (name, "pulled") if len(tensors) > 2 else (name,)
        pulling = fusion.pulling(self.activation)
        sweep = Sweep(
            apply=lambda tensors, terms: pulling(tensors["dy"], tensors, terms),
            out_types=dict.fromkeys(mapped, dtype),
        )
        found = self._sweep("input gradient", sweep, shape, tensors, terms)
        sweep = batch_norm.gradient_sums(self.activation)
        if "pulled" in found:
            found["pulled"] = _stored(found["pulled"])
            read = ("x", "residual") if "residual_gain" in terms else ("x",)
            sweep, tensors = fusion.term_gradients(terms), only(tensors | found, "pulled", *read)
        return found | self._sweep("gradient sums", sweep, shape, tensors, terms)

    def _backward(
        self, fused: Convolution | None, saved: Values, tensors: Values, terms: Values, line: Values
    ) -> Values:
        """The results of `fused`, however many steps they take. `tensors` are the input's."""
        given = tensors | only(saved, "dy", "y", "dskip", "kernel")
        if not (fused and fused.prologue):
            given["dy"] = self._prepared("statistics gradient", fusion.WHOLE_GRADIENT, given, line)
            line = {}
        if fused:
            name = "both gradients" if fused.with_weights else "data gradient"
            name = "statistics gradient + " * bool(line) + name + " + gradient sums" * bool(terms)
            return {PREPARED: given["dy"]} | self._convolve(
                name, fused, _read_by(fused, given), terms | line
            )
        plain = Convolution("data", self.geometry, None, {"dx": given["dy"].dtype})
        dinput = self._convolve("data gradient", plain, only(given, "dy", "kernel"), {})["dx"]
        others = tensors | only(given, "dskip") | {"dy": dinput}
        return {PREPARED: given["dy"]} | self._pull_apart(others, terms)

    @functools.partial(jax.jit, static_argnums=0)  # Layers that differ elsewhere lower it once.
    def __call__(
        self, tensors: Values, terms: Values, kernel: Array
    ) -> tuple[Array, Moments, Array | None]:
        """The unnormalized output, its moments on this device, and perhaps the finished input."""
        dtype = tensors["x"].dtype
        weights_type = gradient_type(kernel.dtype, dtype)
        names, term_names = tuple(tensors), tuple(terms)
        rounded = jax.ShapeDtypeStruct(kernel.shape, dtype)
        fused = self._fused_backward(tensors, terms, rounded, weights_type)  # type: ignore[arg-type]
        with_weights = bool(fused and fused.with_weights)

        def forward(inputs: Values, saving: bool) -> tuple[Values, Values, Any]:
            data, vectors = only(inputs, *names), only(inputs, *term_names)
            kernel = inputs["kernel"].astype(dtype)
            saves_input = saving and not with_weights
            found = self._forward(data, vectors, kernel, saves_input or self.returns_input)
            out = only(found, "y", "mean", "var", *[PREPARED] * self.returns_input)
            saved = only(found, "y", "mean", "mean_low", "count", *[PREPARED] * saves_input)
            aux = only(found, "count", "mean_low")
            return batched_together(out), aux, (saved | {"kernel": kernel}, data, vectors)

        def backward(kept: tuple[Values, Values, Values], cotangents: Values) -> Values:
            saved, data, vectors = kept
            batch = {"count": saved["count"], "rest": saved["mean_low"]}
            line = batch_norm.line_of(cotangents["mean"], cotangents["var"], batch)
            given = saved | {"dy": cotangents["y"]}
            given |= {"dskip": cotangents[PREPARED]} if self.returns_input else {}
            found = self._backward(fused, given, data, vectors, line | only(saved, "mean"))
            if not with_weights:
                plain = Convolution("weights", self.geometry, None, {"dkernel": weights_type})
                operands = {"x": saved[PREPARED], "dy": found[PREPARED]}
                found |= self._convolve("weight gradient", plain, operands, {})
            return {"kernel": found["dkernel"]} | _input_gradients(self.geometry, found, vectors)

        out, aux = with_custom_vjp(forward, backward, tensors | terms | {"kernel": kernel})
        return out["y"], Moments(out["mean"], out["var"], **aux), out.get(PREPARED)


def _counting(geometry: Geometry, dtype: Any) -> Convolution:
    return Convolution("forward", geometry, None, {"y": dtype}, totals=batch_norm.moments())


def counts_in_kernel(geometry: Geometry, x: Array, implementation: dispatch.Implementation) -> bool:
    """Whether one kernel would convolve the array `x` and take the moments."""
    operands: dict[str, Any] = {
        "x": x,
        "kernel": jax.ShapeDtypeStruct(geometry.kernel_shape, x.dtype),
    }
    return dispatch.has_kernel_for(_counting(geometry, x.dtype), operands, implementation)


def _stored(tensor: Array) -> Array:
    """XLA would hand a later skip sum this tensor's inputs, or a float32 copy, as well."""
    return lax.optimization_barrier(tensor)


def _gradient_name(tensors: Values) -> str:
    """With a residual, both gradients are multiples of `pulled`, so that one is stored."""
    return "pulled" if "residual" in tensors else "dx"


def _read_by(convolution: Convolution, tensors: Mapping[str, Any]) -> Values:
    """The tensors that a fused data gradient reads."""
    unread = {
        "y": not convolution.prologue,
        "x": not (convolution.totals or convolution.with_weights),
    }
    return {name: tensor for name, tensor in tensors.items() if not unread.get(name)}


def _input_gradients(geometry: Geometry, found: Values, terms: Values) -> Values:
    """The gradients of the input's tensors and terms, by their names."""
    gradients = {"x": found["dx"]} if "dx" in found else {"residual": found["pulled"]}
    if terms:
        gradients["offset"] = found["doffset"]
    for tensor, prefix in (("x", ""), ("residual", "residual_")):
        if (gain := terms.get(f"{prefix}gain")) is not None:
            gradients[f"{prefix}center"] = -gain * found["doffset"]
            gradients[f"{prefix}gain"] = found[f"d{prefix}gain"]
            if "dx" not in found:
                gradients[tensor] = found["pulled"] * geometry.spread(gain)
    return gradients
