"""Loads and stores that tell the L2 cache to drop their lines first.

A map would otherwise evict the inputs that the reduction left for it. Pallas has no cache hints,
so these are inline PTX.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jbn._src.mosaic import versions
from jbn._src.mosaic.tiles import WORD_BYTES, Tile


def can_stream(tile: Tile, ref: Any) -> bool:
    """Whether each thread holds whole words of the tile, and each word whole values."""
    return bool(ref.dtype.itemsize <= WORD_BYTES <= tile.vector * ref.dtype.itemsize)


def _access(tile: Tile, ref: Any) -> tuple[Any, Any, Any, int]:
    """Accessors of this thread's one vector of the tile, its address, and its size in words."""
    tiled = mgpu.memref_reshape(ref, (1, 1, *tile.shape))
    ((get, update, _, address),) = mgpu.FragmentedArray.transfer_tiled(
        tiled, 16, tile.layout.to_mgpu(), tile.shape, optimized=False
    )
    return get, update, address, tile.vector * mgpu.bytewidth(ref.type.element_type) // WORD_BYTES


def _operands(first: int, words: int) -> tuple[str, str]:
    """An instruction's type suffix, and its list of registers."""
    names = ", ".join(f"${first + word}" for word in range(words))
    return (f"v{words}.b32" if words > 1 else "b32"), f"{{{names}}}"


def load(tile: Tile, ref: Any) -> Array:
    is_signed = None if jnp.issubdtype(ref.dtype, jnp.floating) else ref.dtype == jnp.int8
    result_type = plgpu.ShapeDtypeStruct(tile.shape, ref.dtype, layout=tile.layout)

    @plgpu.inline_mgpu(arg_types=(versions.READ_ONLY,), return_type=result_type)
    def streamed(_: Any, ref: Any) -> Any:
        _, update, address, words = _access(tile, ref)
        suffix, registers = _operands(0, words)
        loaded = mgpu.utils.inline_ptx(
            f"ld.global.cs.{suffix} {registers}, [${words}];",
            address,
            result_types=[ir.IntegerType.get_signless(32)] * words,
            has_side_effects=True,
        )
        element = ref.type.element_type
        piece = ir.VectorType.get((tile.vector // words,), element)
        vector = mgpu.utils.vector_concat([mgpu.utils.bitcast(word, piece) for word in loaded])
        value = mgpu.FragmentedArray.splat(
            mgpu.c(0, element), tile.shape, tile.layout.to_mgpu(), is_signed=is_signed
        )
        update(value.registers, vector)
        return value

    return streamed(ref)


def store(tile: Tile, ref: Any, value: Array) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), tile.layout))
    def streamed(_: Any, ref: Any, value: Any) -> None:
        get, _, address, words = _access(tile, ref)
        vector, each = get(value.registers), tile.vector // words
        pieces = (
            mgpu.utils.vector_slice(vector, slice(n * each, (n + 1) * each)) for n in range(words)
        )
        suffix, registers = _operands(1, words)
        mgpu.utils.inline_ptx(
            f"st.global.cs.{suffix} [$0], {registers};",
            address,
            *(mgpu.utils.bitcast(piece, ir.IntegerType.get_signless(32)) for piece in pieces),
            has_side_effects=True,
        )

    streamed(ref, value.astype(ref.dtype))
