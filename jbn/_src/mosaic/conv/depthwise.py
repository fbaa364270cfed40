"""Depthwise convolution and its gradients. Rows wait in registers for the steps that need them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.calling import Refs
from jbn._src.mosaic.conv import common
from jbn._src.mosaic.conv.common import Vectors, fetch, launch
from jbn._src.mosaic.conv.march import March, Place
from jbn._src.mosaic.conv.stencil import stencils_over
from jbn._src.mosaic.hardware import Hardware
from jbn._src.mosaic.tiles import store
from jbn._src.steps.convolution import Convolution
from jbn._src.steps.sweep import State, Values, kept


@dataclasses.dataclass
class _Block:
    """One block's march. The weight gradient alone has `dy` among its `others`."""

    convolution: Convolution
    march: March
    block: Sequence[Array]
    ins: Refs
    outs: Refs
    scratch: Refs

    def __post_init__(self) -> None:
        tile = self.march.tile
        self.zero = tile.spread(jnp.float32(0))
        self.channels = pl.ds(self.block[3] * tile.columns, tile.columns)
        self.before, self.after = (
            {name: self._vector(ref) for name, ref in self.ins[side].items()}
            for side in ("before", "after")
        )

    def _vector(self, ref: Any) -> Array:
        return self.march.tile.spread(self.march.tile.load(ref.at[self.channels]))

    def _weights(self) -> list[Array]:
        weights = self.ins["weights"]
        return [self._vector(weights.at[tap]) for tap in range(weights.shape[0])]

    def _start(self, index: Any, slot: Any) -> None:
        march, ready = self.march, self.scratch["ready"].at[slot]
        step = index - march.lag
        if self.convolution.direction == "weights":
            # The last rows of `dy` are the next segment's. Outside the image, they read as zero.
            step = jnp.where(index < march.height, index, march.rows.cells)
        for side, window, at in (
            ("source", march.in_window, index),
            ("others", march.out_window, step),
        ):
            for name, ref in self.ins[side].items():
                fetch(window(ref, self.block, at), self.scratch[side][name].at[slot], ready)

    def _run(self, step: Callable[..., Any], carry: Any) -> Any:
        return self.march.run(self._start, step, carry, self.scratch["ready"])

    def _load(self, side: str, slot: Array, place: Place) -> Values:
        refs = self.scratch[side].items()
        return common.widened(
            {name: self.march.tile.load(ref.at[slot, :, place[0], place[1]]) for name, ref in refs}
        )

    def _reader(self, index: Array, slot: Array) -> Callable[[Place], Array]:
        """Gives a step's source values, each loaded when first asked for."""

        @functools.cache
        def read(place: Place) -> Array:
            tiles, prologue = self._load("source", slot, place), self.convolution.prologue
            if not prologue:
                return tiles[self.convolution.source]
            value = substitutes.call(prologue.formula, tiles, self.before)
            return kept(value, self.march.is_input(self.block, index, place))

        return read

    def _emit(
        self, index: Array, slot: Array, products: dict[Place, Array], state: State
    ) -> tuple[dict[Place, tuple[Values, Array | None]], State]:
        """Stores the finished row. Returns each place's results and where they count."""
        convolution, march, found = self.convolution, self.march, {}
        buffer, step = lax.rem(index, jnp.int32(2)), index - march.lag
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        for place, product in products.items():
            if convolution.totals and not convolution.epilogue:  # They are of what is stored.
                product = product.astype(*convolution.stored.values())
            values = common.results(
                convolution, product, self._load("others", slot, place), self.after
            )
            counts = march.is_output(self.block, step, place) if convolution.is_link else None
            found[place] = values, counts
            for name, staging in self.scratch["outs"].items():
                store(staging.at[buffer, :, place[0], place[1]], values[name])
        plgpu.commit_smem()

        @pl.when(step >= 0)
        def _() -> None:
            for name, staging in self.scratch["outs"].items():
                window = march.out_window(self.outs[name], self.block, step)
                plgpu.copy_smem_to_gmem(staging.at[buffer], window, commit_group=False)

        plgpu.commit_smem_to_gmem_group()
        return found, common.add_totals(convolution, state, list(found.values()), self.after)

    def _once_full(self, index: Array, finish: Callable[[], Any], carry: Any) -> Any:
        """`finish()`, unless the first output row still lacks inputs."""
        if not self.convolution.is_link:  # Only sums mind those rows, and a branch is slow.
            return finish()

        def wait() -> Any:
            plgpu.commit_smem()
            return carry

        return lax.cond(index >= self.march.lag, finish, wait)

    def _leave(self, state: State, correlations: Sequence[Array] = ()) -> None:
        _, segments, strips, _ = self.march.grid
        part = (self.block[0] * segments + self.block[1]) * strips + self.block[2]
        refs = [ref.at[part, self.channels] for ref in self.outs["totals"]]
        common.store_totals(self.convolution, state, self.march.tile, refs)
        if correlations:  # Side by side, the taps share the barriers of one sum across warps.
            total = jnp.concatenate(correlations, axis=1).sum(0)
            store(self.outs["dkernel"].at[part, self.block[3]], total)
        plgpu.wait_smem_to_gmem(0)

    def convolve(self) -> None:
        """The incomplete output rows wait."""
        march, weights = self.march, self._weights()
        empty = dict.fromkeys(march.places, self.zero)

        def step(index: Array, slot: Array, carry: tuple[list[Any], State]) -> Any:
            sums, read = [dict(row) for row in (empty, *carry[0])], self._reader(index, slot)
            for source, tap, age, place in march.terms():
                sums[age][place] += read(source) * weights[tap]
            products, state = sums.pop(), carry[1]
            return sums, self._once_full(
                index, lambda: self._emit(index, slot, products, state)[1], state
            )

        _, state = self._run(step, ([empty] * march.lag, [self.zero] * len(self.outs["totals"])))
        self._leave(state)

    def correlate(self) -> None:
        """Sums `x * dy` for each tap. The rows of `dy` wait for their rows of `x`."""
        march = self.march

        def step(index: Array, slot: Array, carry: tuple[list[Any], list[Array]]) -> Any:
            rows = [{p: self._load("others", slot, p)["dy"] for p in march.places}, *carry[0]]
            sums, read = list(carry[1]), self._reader(index, slot)
            for source, tap, age, place in march.terms():
                sums[tap] += read(source) * rows[age][place]
            plgpu.commit_smem()
            return rows[:-1], sums

        empty, taps = dict.fromkeys(march.places, self.zero), math.prod(march.geometry.window)
        self._leave([], self._run(step, ([empty] * march.lag, [self.zero] * taps))[1])

    def pull_back(self) -> None:
        """Both gradients. The rows of `dy` wait, and an input row meets all of its own at once."""
        march, weights = self.march, self._weights()

        def finish(
            index: Array, slot: Array, rows: list[Any], sums: list[Array], state: State
        ) -> Any:
            products, sums = dict.fromkeys(march.places, self.zero), list(sums)
            for source, tap, age, place in march.terms():
                products[place] += rows[age][source] * weights[tap]
            found, state = self._emit(index, slot, products, state)
            inputs = {
                place: kept(values["input"], counts) for place, (values, counts) in found.items()
            }
            for source, tap, age, place in march.terms():
                sums[tap] += rows[age][source] * inputs[place]
            return sums, state

        def step(index: Array, slot: Array, carry: tuple[list[Any], Any]) -> Any:
            read = self._reader(index, slot)
            rows, totals = [*carry[0], {source: read(source) for source in march.sources}], carry[1]
            return rows[1:], self._once_full(
                index, lambda: finish(index, slot, rows, *totals), totals
            )

        totals = ([self.zero] * len(weights), [self.zero] * len(self.outs["totals"]))
        empty = dict.fromkeys(march.sources, self.zero)
        sums, state = self._run(step, ([empty] * march.lag, totals))[1]
        self._leave(state, sums)


def run(convolution: Convolution, tensors: Values, channel: Values, hardware: Hardware) -> Values:
    """Returns the outputs of any direction."""
    geometry, direction = convolution.geometry, convolution.direction
    channels, taps = geometry.in_channels, math.prod(geometry.window)
    sources, others = convolution.split_tensors(tensors)
    sources, (rows, columns) = stencils_over(sources, direction, geometry, hardware)
    march = March.of(
        convolution, rows, columns, sources[convolution.source].dtype.itemsize, hardware
    )
    parts, width = math.prod(march.grid[:3]), march.tile.columns
    before, after = (Vectors.of(side, width) for side in convolution.split_channel(channel))
    ins: Refs = {"source": sources, "others": others, "before": before, "after": after}
    if direction == "weights":
        ins["others"], stored, method = {"dy": tensors["dy"]}, {}, _Block.correlate
    else:
        weights = tensors["kernel"].reshape(taps, channels).astype(jnp.float32)
        ins["weights"] = jnp.pad(weights, ((0, 0), (0, -channels % width)))
        stored = convolution.stored
        method = _Block.pull_back if convolution.with_weights else _Block.convolve
    outs: Refs = {k: jax.ShapeDtypeStruct(convolution.product_shape, t) for k, t in stored.items()}
    outs["totals"] = common.partial_totals(convolution, parts, march.grid[3] * width)
    if "dkernel" in convolution.out_types:
        outs["dkernel"] = jax.ShapeDtypeStruct((parts, march.grid[3], taps * width), jnp.float32)
    scratch: Refs = {
        side: {name: plgpu.SMEM((march.stages, *box), t.dtype) for name, t in ins[side].items()}
        for side, box in (("source", march.in_box), ("others", march.out_box))
    }
    arrivals = len(ins["source"]) + len(ins["others"])
    scratch["ready"] = plgpu.Barrier(num_arrivals=arrivals, num_barriers=march.stages)
    scratch["outs"] = {k: plgpu.SMEM((2, *march.out_box), dtype) for k, dtype in stored.items()}

    def body(*arguments: Any) -> None:
        method(_Block(convolution, march, *arguments))

    found = launch(f"jbn_depthwise_{method.__name__}", body, march.grid, ins, outs, scratch)
    outputs = {name: found[name] for name in stored}
    if "dkernel" in found:
        totals = found["dkernel"].reshape(parts, -1, taps, width).sum(0)
        by_tap = totals.swapaxes(0, 1).reshape(taps, -1)
        dkernel = by_tap[:, :channels].reshape(geometry.kernel_shape)
        outputs["dkernel"] = dkernel.astype(convolution.out_types["dkernel"])
    return outputs | common.finished_totals(convolution, found["totals"], channels)
