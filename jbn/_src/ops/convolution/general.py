"""`lax.conv_general_dilated`, through jbn's steps wherever they compute the same."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jbn._src import checks, dispatch
from jbn._src.dispatch import Implementation
from jbn._src.ops.convolution import arguments, rules
from jbn._src.ops.convolution.arguments import GeometryArguments
from jbn._src.steps import partitioning, products


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """Takes the arguments of `jax.lax.conv_general_dilated`, and gives its results.

    A call that `conv` can express runs as `conv` does. Any other goes to `lax`, unless
    `implementation` is `"mosaic"`. It fits the `conv_general_dilated=` hook of Flax's `Conv`.
    """
    caller = dispatch.Caller.of("conv_general_dilated", implementation)
    try:
        x, kernel = checks.float_array("lhs", lhs), checks.float_array("rhs", rhs)
        _require(x.dtype == kernel.dtype, f"lhs is {x.dtype} and rhs is {kernel.dtype}")
        _require(
            preferred_element_type is None or x.dtype == preferred_element_type,
            f"preferred_element_type is not {x.dtype}",
        )
        _require(lhs_dilation is None or set(lhs_dilation) == {1}, "lhs_dilation is not 1")
        _require(batch_group_count == 1, "batch_group_count is not 1")
        specs = (*jax.typeof(x).sharding.spec[1:], *jax.typeof(kernel).sharding.spec)
        _require(out_sharding is None and not any(specs), "it is sharded other than by batch")
        numbers = lax.conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
        layout = arguments.layout_of(numbers)
        _require(layout, f"dimension_numbers are none of conv's layouts: {numbers}")
        # As sequences, since lax refuses conv's shorthands.
        given = GeometryArguments(
            tuple(window_strides),
            padding if isinstance(padding, str) else [tuple(pair) for pair in padding],
            1 if rhs_dilation is None else tuple(rhs_dilation),
            feature_group_count,
            layout,
            precision,
        )
        geometry = given.of_input(x.shape, kernel.shape, ("lhs", "rhs"))
    except (TypeError, ValueError) as error:
        if caller.implementation == "mosaic":
            raise dispatch.refusal("conv_general_dilated", str(error)) from error
    else:
        options = rules.Options(caller, "forward", geometry)
        return rules.convolve(options, rules.Inputs(x=x, kernel=kernel))

    def original(lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated(
            lhs,
            rhs,
            window_strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            dimension_numbers,
            feature_group_count,
            batch_group_count,
            precision,
            preferred_element_type,
            out_sharding,
        )

    guarded = partitioning.needs_guard((lhs, rhs))
    return checkpoint_name(products.corrected(original, lhs, rhs, guarded=guarded), "conv")
