"""Depthwise convolution and its gradients. Rows wait in registers for the steps that need them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.conv import totals
from jbn._src.mosaic.conv.sliding_window import Place, SlidingWindow
from jbn._src.mosaic.conv.stencil import padded
from jbn._src.mosaic.launcher import Vectors, launch
from jbn._src.mosaic.pipeline import Copy, Ring
from jbn._src.mosaic.program import Plan
from jbn._src.mosaic.target import Target, require
from jbn._src.mosaic.tiles import store
from jbn._src.steps.convolution import Convolution, Finished, Operands, Results, widened
from jbn._src.steps.geometry import reach
from jbn._src.steps.reduce_map import State, kept

_MOST_TAPS = 49
_MOST_REACH = 25
_MOST_EFFICIENT_REACH = 9
_MOST_TRAINING_REACH = 3


def plan(step: Convolution, target: Target) -> Plan:
    geometry = step.geometry
    window, dilation, span = (
        geometry.window,
        geometry.dilation,
        max(reach(geometry.window, geometry.dilation)),
    )
    require(len(window) == 2, "depthwise kernels take the layout NHWC alone")
    require(
        math.prod(window) <= _MOST_TAPS and span <= _MOST_REACH,
        f"the depthwise window {window} at dilation {dilation} is too large for the kernels",
    )
    require(not step.stores_source, "depthwise kernels do not store their prologue's result")
    require(
        span <= _MOST_TRAINING_REACH or not step.is_training,
        f"the window {window} leaves no registers for batch norm's sums",
    )
    kernel = Depthwise(step, SlidingWindow.of(step, target))
    images = kernel.window.tile.rows
    # cuDNN's weight gradient is so slow that even mostly idle blocks beat it.
    if geometry.batch * (8 if step.direction == "weights" else 1) < images:
        return Plan(
            kernel,
            f"a batch of {geometry.batch} leaves the kernel's blocks of {images} images idle",
        )
    if span > _MOST_EFFICIENT_REACH:
        return Plan(kernel, "a widely dilated window leaves the kernel too few registers")
    return Plan(kernel)


class _Ins(NamedTuple):
    """`others` are the epilogue's tensors, or `dy` for the weight gradient."""

    source: Any
    source_vectors: Vectors
    weights: Any
    others: Any
    vectors: Vectors


class _Outs(NamedTuple):
    stored: Sequence[Any]
    totals: Sequence[Any]
    dkernel: Any


class _Scratch(NamedTuple):
    source: Any
    others: Any
    barriers: Any
    stored: Sequence[Any]


@dataclasses.dataclass
class _Block:
    """One block's way down the image."""

    step: Convolution
    window: SlidingWindow
    block: Sequence[Array]
    ins: _Ins
    outs: _Outs
    scratch: _Scratch

    def __post_init__(self) -> None:
        tile = self.window.tile
        self.zero = tile.spread(jnp.float32(0))
        self.channels = pl.ds(self.block[3] * tile.columns, tile.columns)
        self.before = self.ins.source_vectors.map(self._vector)
        self.after = self.ins.vectors.map(self._vector)

    def _vector(self, ref: Any) -> Array:
        return self.window.tile.spread(self.window.tile.load(ref.at[self.channels]))

    def _weights(self) -> list[Array]:
        return [self._vector(self.ins.weights.at[tap]) for tap in range(self.ins.weights.shape[0])]

    def _copies(self, index: Array, slot: Array, copy: Copy) -> None:
        window, ins, scratch = self.window, self.ins, self.scratch
        row = index - window.lag
        if self.step.direction == "weights":
            # The last rows of `dy` are the next segment's. Outside the image, they read as zero.
            row = jnp.where(index < window.height, index, window.rows.cells)
        for ref, slots in zip(*map(jax.tree.leaves, (ins.source, scratch.source)), strict=True):
            copy(window.in_window(ref, self.block, index), slots.at[slot])
        for ref, slots in zip(*map(jax.tree.leaves, (ins.others, scratch.others)), strict=True):
            copy(window.out_window(ref, self.block, row), slots.at[slot])

    def _run(self, step: Callable[..., Any], carry: Any) -> Any:
        """Folds `step(index, slot, carry)`, which must end with a barrier that frees the slot."""
        ring = Ring(self.scratch.barriers, self.window.stages, self.window.steps, self._copies)
        ring.fill()

        def body(index: Array, carry: Any) -> Any:
            carry = step(index, ring.wait(index), carry)
            ring.release(index)
            return carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.window.steps), body, carry)

    def _load(self, slots: Any, slot: Array, place: Place) -> Any:
        load = self.window.tile.load
        return widened(jax.tree.map(lambda ref: load(ref.at[slot, :, place[0], place[1]]), slots))

    def _reader(self, index: Array, slot: Array) -> Callable[[Place], Array]:
        """Gives a step's source values, each loaded when first asked for."""

        @functools.cache
        def read(place: Place) -> Array:
            tiles = self._load(self.scratch.source, slot, place)
            if not self.step.prologue:
                return tiles
            value = substitutes.call(self.step.prologue, tiles, self.before)
            return kept(value, self.window.is_input(self.block, index, place))

        return read

    def _emit(
        self, index: Array, slot: Array, products: dict[Place, Array], state: State
    ) -> tuple[dict[Place, tuple[Finished, Array | None]], State]:
        """Stores the finished row. Returns each place's results and where they count."""
        step, window, scratch, found = self.step, self.window, self.scratch, {}
        buffer, row = lax.rem(index, jnp.int32(2)), index - window.lag
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        for place, product in products.items():
            others = self._load(scratch.others, slot, place)
            finished = substitutes.call(step.epilogue, product, others, self.after)
            counts = window.is_output(self.block, row, place) if step.is_training else None
            found[place] = finished, counts
            for staging, value in zip(scratch.stored, finished.stored, strict=True):
                store(staging.at[buffer, :, place[0], place[1]], value)
        plgpu.commit_smem()

        @pl.when(row >= 0)
        def _() -> None:
            for staging, ref in zip(scratch.stored, self.outs.stored, strict=True):
                destination = window.out_window(ref, self.block, row)
                plgpu.copy_smem_to_gmem(staging.at[buffer], destination, commit_group=False)

        plgpu.commit_smem_to_gmem_group()
        tiles = [(finished.summed, counts) for finished, counts in found.values()]
        return found, totals.add(step.epilogue.reduction, state, tiles, self.after)

    def _once_full(self, index: Array, finish: Callable[[], Any], carry: Any) -> Any:
        """`finish()`, unless the first output row still lacks inputs."""
        if not self.step.is_training:  # Only sums mind those rows, and a branch is slow.
            return finish()

        def wait() -> Any:
            plgpu.commit_smem()
            return carry

        return lax.cond(index >= self.window.lag, finish, wait)

    def _leave(self, state: State, correlations: Sequence[Array] = ()) -> None:
        _, segments, strips, _ = self.window.grid
        part = (self.block[0] * segments + self.block[1]) * strips + self.block[2]
        refs = [ref.at[part, self.channels] for ref in self.outs.totals]
        totals.store_partial(self.step.epilogue.reduction, state, self.window.tile, refs)
        if correlations:  # Side by side, the taps share the barriers of one sum across warps.
            total = jnp.concatenate(correlations, axis=1).sum(0)
            store(self.outs.dkernel.at[part, self.block[3]], total)
        plgpu.wait_smem_to_gmem(0)

    def convolve(self) -> None:
        """The incomplete output rows wait."""
        window, weights = self.window, self._weights()
        empty = dict.fromkeys(window.places, self.zero)

        def step(index: Array, slot: Array, carry: tuple[list[Any], State]) -> Any:
            sums, read = [dict(row) for row in (empty, *carry[0])], self._reader(index, slot)
            for source, tap, age, place in window.terms():
                sums[age][place] += read(source) * weights[tap]
            products, state = sums.pop(), carry[1]
            return sums, self._once_full(
                index, lambda: self._emit(index, slot, products, state)[1], state
            )

        _, state = self._run(step, ([empty] * window.lag, [self.zero] * len(self.outs.totals)))
        self._leave(state)

    def correlate(self) -> None:
        """Sums `x * dy` for each tap. The rows of `dy` wait for their rows of `x`."""
        window = self.window

        def step(index: Array, slot: Array, carry: tuple[list[Any], list[Array]]) -> Any:
            rows = [{p: self._load(self.scratch.others, slot, p) for p in window.places}, *carry[0]]
            sums, read = list(carry[1]), self._reader(index, slot)
            for source, tap, age, place in window.terms():
                sums[tap] += read(source) * rows[age][place]
            plgpu.commit_smem()
            return rows[:-1], sums

        empty, taps = dict.fromkeys(window.places, self.zero), math.prod(window.geometry.window)
        self._leave([], self._run(step, ([empty] * window.lag, [self.zero] * taps))[1])

    def pull_back(self) -> None:
        """Both gradients. The rows of `dy` wait, and an input row meets all of its own at once."""
        window, weights = self.window, self._weights()

        def finish(
            index: Array, slot: Array, rows: list[Any], sums: list[Array], state: State
        ) -> Any:
            products, sums = dict.fromkeys(window.places, self.zero), list(sums)
            for source, tap, age, place in window.terms():
                products[place] += rows[age][source] * weights[tap]
            found, state = self._emit(index, slot, products, state)
            inputs = {
                place: kept(cast(Array, finished.input), counts)
                for place, (finished, counts) in found.items()
            }
            for source, tap, age, place in window.terms():
                sums[tap] += rows[age][source] * inputs[place]
            return sums, state

        def step(index: Array, slot: Array, carry: tuple[list[Any], Any]) -> Any:
            read = self._reader(index, slot)
            rows, sums = [*carry[0], {source: read(source) for source in window.sources}], carry[1]
            return rows[1:], self._once_full(index, lambda: finish(index, slot, rows, *sums), sums)

        start = ([self.zero] * len(weights), [self.zero] * len(self.outs.totals))
        empty = dict.fromkeys(window.sources, self.zero)
        sums, state = self._run(step, ([empty] * window.lag, start))[1]
        self._leave(state, sums)


@dataclasses.dataclass(frozen=True)
class Depthwise:
    step: Convolution
    window: SlidingWindow

    def __call__(self, operands: Operands) -> Results:
        step, window, geometry = self.step, self.window, self.step.geometry
        channels, taps = geometry.in_channels, math.prod(geometry.window)
        parts, width = math.prod(window.grid[:3]), window.tile.columns
        weights, others, method, stored = None, operands.other, _Block.correlate, []
        if step.direction != "weights":
            weights = operands.other.reshape(taps, channels).astype(jnp.float32)
            weights, others = jnp.pad(weights, ((0, 0), (0, -channels % width))), operands.tensors
            method = _Block.pull_back if step.has_both_gradients else _Block.convolve
            output = jax.ShapeDtypeStruct(step.product_shape, step.epilogue.dtype)
            stored = [output] * step.epilogue.outputs
        source = padded(operands.source, (window.rows, window.columns))
        before, after = (
            Vectors.of(v, multiple=width) for v in (operands.source_vectors, operands.vectors)
        )
        by_tap = jax.ShapeDtypeStruct((parts, window.grid[3], taps * width), jnp.float32)
        partials = totals.partial_types(step.epilogue.reduction, parts, window.grid[3] * width)

        def slots(count: int, box: Sequence[int], tensors: Any) -> Any:
            return jax.tree.map(lambda tensor: plgpu.SMEM((count, *box), tensor.dtype), tensors)

        arrivals = len(jax.tree.leaves((source, others)))
        scratch = _Scratch(
            slots(window.stages, window.in_box, source),
            slots(window.stages, window.out_box, others),
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=window.stages),
            slots(2, window.out_box, stored),
        )
        found = launch(
            f"jbn_depthwise_{method.__name__}",
            lambda *refs: method(_Block(step, window, *refs)),
            window.grid,
            _Ins(source, before, weights, others, after),
            _Outs(stored, partials, None if method is _Block.convolve else by_tap),
            scratch,
            approximates=not substitutes.users_activations(step),
            reduction_scratch_bytes=8192,
        )
        results = Results(
            tuple(found.stored), totals.result(step.epilogue.reduction, found.totals, channels)
        )
        if found.dkernel is None:
            return results
        dkernel = found.dkernel.reshape(parts, -1, taps, width).sum(0).swapaxes(0, 1)
        dkernel = dkernel.reshape(taps, -1)[:, :channels].reshape(geometry.kernel_shape)
        if step.has_both_gradients:
            return results._replace(dkernel=dkernel.astype(step.dkernel_type))
        return Results((dkernel.astype(step.epilogue.dtype),))
