"""Lays a convolution's arrays out for the GEMM, runs each warpgroup's turns, and lays them back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jbn._src.mosaic import substitutes
from jbn._src.mosaic.conv import boxes, totals
from jbn._src.mosaic.conv.boxes import MMA_ROWS, Staged
from jbn._src.mosaic.conv.gemm import repair
from jbn._src.mosaic.conv.gemm.config import HALO_BOX, Config
from jbn._src.mosaic.conv.gemm.loads import Buffers, Ins, Loads, Outs, Partition, Scratch
from jbn._src.mosaic.conv.gemm.turn import Turn, rows_of
from jbn._src.mosaic.conv.stencil import padded, stencils_of
from jbn._src.mosaic.launcher import Vectors, launch, unravel
from jbn._src.mosaic.target import Target
from jbn._src.mosaic.tiles import store
from jbn._src.steps.convolution import Convolution, Operands, Results
from jbn._src.steps.geometry import Shape
from jbn._src.steps.reduce_map import State
from jbn._src.steps.stem import Stem


@dataclasses.dataclass(frozen=True)
class Gemm:
    """With a `stem`, `step` is the convolution over its blocks."""

    step: Convolution
    config: Config
    target: Target
    stem: Stem | None = None

    @property
    def chunk(self) -> int:
        return boxes.chunk_of(self.step.dtype)

    @functools.cached_property
    def folded(self) -> Convolution:
        """The step as the kernel sees it. A 1x1 one takes `fold` pixels at a time as one."""
        step, fold = self.step, self.config.work.fold
        if step.shortcut and not step.shortcut.is_pointwise:
            return step
        flat = boxes.flattened(step.geometry)
        (pixels, *space, _), (*window, depth, width) = flat.input_shape, flat.kernel_shape
        geometry = dataclasses.replace(
            flat,
            input_shape=(pixels // fold, *space, fold * flat.in_channels),
            kernel_shape=(*window, fold * depth, fold * width),
        )
        return dataclasses.replace(step, geometry=geometry)

    @property
    def sparsity(self) -> repair.Sparsity | None:
        """Where jbn put zeros among the weights, if a NaN could spread through them."""
        geometry = self.step.geometry
        if self.step.is_training:
            return None
        if geometry.groups > 1 or self.config.work.fold > 1:
            runs = geometry.kernel_shape[-2], geometry.out_channels // geometry.groups
            return repair.BlockDiagonal(runs)
        return self.stem

    @functools.cached_property
    def partition(self) -> Partition:
        step, config = self.folded, self.config
        stencils = stencils_of(step.direction, step.geometry, self.target)
        cells = (step.geometry.batch, *(stencil.cells for stencil in stencils))
        box = HALO_BOX if config.work.halo > 1 else boxes.choose(cells, MMA_ROWS)
        # Of two layers in a row, one widens and one narrows. The wide tensor between counts most.
        reverses = step.source_shape[-1] > step.product_shape[-1]
        parts = config.parts(self.target.sms)
        return Partition(config, stencils, cells, box, parts, step.direction == "data", reverses)

    def _weights(self, kernel: Array) -> Array:
        """`[taps, in, out]` in whole chunks. Groups and folded pixels lie on a diagonal."""
        (*_, depth, width), chunk, fold = kernel.shape, self.chunk, self.config.work.fold
        matrices = kernel.reshape(-1, depth, width)
        if fold > 1:
            diagonal = jnp.eye(fold, dtype=bool)[:, None, :, None]
            matrices = jnp.where(diagonal, matrices[:, :, None], 0).reshape(1, fold * depth, -1)
        if self.config.work.is_diagonal:
            repeated = jnp.tile(matrices, (1, chunk // depth, 1))
            matrices = jnp.where(boxes.same_group(depth, width, chunk)[None], repeated, 0)
        matrices = jnp.pad(matrices, [(0, 0), *((0, -size % chunk) for size in matrices.shape[1:])])
        if self.config.work.is_diagonal and self.partition.backward:
            blocks = matrices.reshape(len(matrices), chunk, -1, chunk)
            return blocks.swapaxes(1, 2).reshape(len(matrices), -1, chunk)
        return matrices

    def _scratch(self) -> Scratch:
        config, partition, dtype = self.config, self.partition, self.step.dtype
        work, depth, warpgroups = config.work, config.weights_depth, config.warpgroups
        matrix = (self.chunk, config.span * self.chunk)[:: -1 if partition.backward else 1]

        def staged(each: int, box: Shape = partition.box) -> Staged:
            return Staged.of(warpgroups * each, box, dtype, self.target)

        def ring(tensors: int, depth: int, box: Shape) -> Buffers:
            barriers = plgpu.Barrier(num_arrivals=tensors, num_barriers=warpgroups * depth)
            return Buffers([staged(depth, box)] * tensors, barriers)

        return Scratch(
            boxes.matrices((depth or work.chunks, *matrix), dtype),
            plgpu.Barrier(num_arrivals=1 if depth else work.chunks, num_barriers=depth or 1),
            plgpu.Barrier(num_arrivals=warpgroups, num_barriers=depth) if depth else None,
            ring(work.sources, config.source_depth, partition.source_box),
            ring(work.others, config.others_depth, partition.box) if work.others else None,
            staged(config.held) if config.held else None,
            staged(1),
            boxes.matrices((warpgroups, MMA_ROWS, self.chunk), dtype) if work.exchanges else None,
            repair.Scratch.of(warpgroups) if self.sparsity else None,
        )

    def _take_turns(self, loads: Loads, outs: Outs, *dkernels: Any) -> None:
        """`dkernels` accumulate the weight gradient, by chunk of the product and of the source."""
        step, config, width = self.folded, self.config, self.chunk
        work, strip = config.work, rows_of(step.dtype)
        empty = [strip.spread(jnp.float32(0))] * work.fields

        def store_totals(part: Array, chunk: int, state: State) -> None:
            columns = pl.ds((loads.first_chunk + chunk) * width, width)
            refs = [ref.at[part, columns] for ref in outs.totals]
            totals.store_partial(step.epilogue.reduction, state, strip, refs)

        def take_turn(index: Array, carry: tuple[list[State], Any]) -> tuple[list[State], Any]:
            number, phase = unravel(index, (0, work.phases)) if work.phases > 1 else (index, 0)
            turn, (states, probe), carried = Turn.of(step, loads, outs, number, phase), carry, []
            products = turn.products()
            probe = None if probe is None else repair.probed(probe, products[0])
            for chunk, state in enumerate(states or [empty] * config.span):
                own = [product[:, chunk * width : (chunk + 1) * width] for product in products]
                state = turn.finish(
                    chunk, own, state, dkernels[chunk * work.chunks :][: work.chunks]
                )
                if config.carries:
                    carried.append(state)
                else:
                    store_totals(loads.tile(number), chunk, state)
            return carried, probe

        start = (
            [empty] * config.span * config.carries,
            repair.new_probe() if self.sparsity else None,
        )
        states, probe = lax.fori_loop(jnp.int32(0), loads.turns * work.phases, take_turn, start)
        for chunk, state in enumerate(states):
            store_totals(loads.number, chunk, state)
        for number, total in enumerate(dkernels):
            chunks = (loads.first_chunk + number // work.chunks, number % work.chunks)
            own = (pl.ds(chunk * width, width) for chunk in chunks)
            store(outs.dkernel.at[(loads.number, *own)], total[...])
        if self.sparsity:
            repair.run(step, loads, outs, self.sparsity, probe)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _body(self, block: Sequence[Array], ins: Ins, outs: Outs, scratch: Scratch) -> None:
        config, warpgroup = self.config, lax.axis_index("warpgroup")
        loads = Loads(self.partition, block[0], block[1] * config.span, warpgroup, ins, scratch)
        loads.fill()
        take_turns = functools.partial(self._take_turns, loads, outs)
        if self.step.has_both_gradients:
            accumulator = plgpu.ACC((MMA_ROWS, self.chunk), jnp.float32)
            pl.run_scoped(take_turns, *[accumulator] * config.span * config.work.chunks)
        else:
            take_turns()

    def _ins(self, operands: Operands, pixels: int) -> Ins:
        step, stencils = self.folded, self.partition.stencils
        weights, shortcut = self._weights(operands.other), None

        def phased(tensors: Any, strides: Sequence[int]) -> Any:
            return jax.tree.map(lambda tensor: boxes.by_phase(tensor, strides), tensors)

        if step.shortcut and operands.shortcut:
            x, kernel = operands.shortcut
            x = x.reshape(*step.product_shape[:-1], -1) if step.shortcut.is_pointwise else x
            shortcut = phased(x, step.shortcut.stride)
            weights = jnp.hstack([weights, self._weights(kernel)])
        source = jax.tree.map(lambda t: t.reshape(step.source_shape), operands.source)
        tensors = jax.tree.map(lambda t: t.reshape(step.product_shape), operands.tensors)
        vectors = functools.partial(Vectors.of, tiled=pixels, multiple=self.chunk)
        return Ins(
            phased(padded(source, stencils), [stencil.in_step for stencil in stencils]),
            vectors(operands.source_vectors),
            weights,
            shortcut,
            phased(tensors, [stencil.out_step for stencil in stencils]),
            vectors(operands.vectors),
        )

    def _outs(self) -> Outs:
        step, config, partition = self.folded, self.config, self.partition
        width, depth = config.work.columns * self.chunk, config.work.chunks * self.chunk
        strides = [stencil.out_step for stencil in partition.stencils]
        product, source = (
            jax.ShapeDtypeStruct(boxes.phased_shape(shape, strides), step.dtype)
            for shape in (step.product_shape, step.source_shape)
        )
        states = partition.workers if config.carries else partition.tiles
        dkernel = jax.ShapeDtypeStruct((partition.workers, width, depth), jnp.float32)
        return Outs(
            [product] * step.epilogue.outputs,
            source if step.stores_source else None,
            totals.partial_types(step.epilogue.reduction, states, width),
            dkernel if step.has_both_gradients else None,
        )

    def __call__(self, operands: Operands) -> Results:
        step, fold, shape = self.step, self.config.work.fold, self.step.product_shape
        # The product's channels may be those of several pixels, which share vectors and totals.
        pixels = fold * (self.stem.outputs if self.stem else 1)
        stored, source, partials, dkernel = launch(
            "jbn_gemm",
            self._body,
            (self.partition.parts, self.config.slices),
            self._ins(operands, pixels),
            self._outs(),
            self._scratch(),
            warpgroups=self.config.warpgroups,
            approximates=not substitutes.users_activations(step),
            reduction_scratch_bytes=0,
        )
        if dkernel is not None:
            *_, depth, width = kernel_shape = step.geometry.kernel_shape
            blocks = [dkernel[:, n * depth :, n * width :][:, :depth, :width] for n in range(fold)]
            dkernel = (
                sum(blocks[1:], blocks[0]).sum(0).reshape(kernel_shape).astype(step.dkernel_type)
            )
        channels = fold * shape[-1] // pixels
        if pixels > 1:
            partials = [
                partial[:, : fold * shape[-1]].reshape(-1, channels) for partial in partials
            ]
        return Results(
            tuple(boxes.from_phases(t, self.folded.product_shape).reshape(shape) for t in stored),
            totals.result(step.epilogue.reduction, partials, channels),
            None if source is None else source.reshape(step.source_shape),
            dkernel,
        )
