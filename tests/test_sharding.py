"""Batches spread over devices, held to the reference on the whole batch."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    HAS_HOPPER,
    HAS_KERNELS,
    check,
    conv_inputs,
    convolve,
    infer,
    infer_inputs,
    lowered_for_cuda,
    normal,
    random_mask,
    train_inputs,
    train_through_moments,
)

import jbn
from jbn import reference
from jbn.testing import assert_close, assert_matches_reference

each_vma_mode = pytest.mark.parametrize("check_vma", [True, False], ids=["vma", "no_vma"])
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="kernels need jax 0.11.2 or newer")
slow = partial(pytest.param, marks=pytest.mark.slow)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
IMAGES = (8, 8, 4, 16)


def line_of_devices(ops, count=None, axis_type=AUTO):
    """Up to four devices; real kernels get the GPUs, even if there is only one."""
    devices = jax.devices(None if HAS_HOPPER and ops.implementation == "mosaic" else "cpu")
    if count and len(devices) < count:
        pytest.skip(f"needs {count} devices")
    return Mesh(np.array(devices[: count or 4]), ("d",), axis_types=(axis_type,))


def by_rows(inputs):
    return {name: P("d") if value.ndim > 1 else P() for name, value in inputs.items()}


def grid_of_cpus(axis_type, shape=(2, 2)):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, ("a", "b"), axis_types=(axis_type,) * 2)


def placed(inputs, mesh, spec):
    """Shards the arrays that have the batch and the rank of `x`, and replicates the others."""
    x = inputs["x"]

    def spec_of(value):
        return spec if (value.ndim, len(value)) == (x.ndim, len(x)) else P()

    return {k: jax.device_put(v, NamedSharding(mesh, spec_of(v))) for k, v in inputs.items()}


def with_gradient(fn):
    """`fn(inputs)` and the gradients for a cotangent that differs from element to element."""

    def both(inputs):
        floats = {name: value for name, value in inputs.items() if name != "mask"}
        (y, moments), pull_back = jax.vjp(lambda floats: fn(inputs | floats), floats)
        return y, moments, pull_back((inputs["residual"], jax.tree.map(lambda m: 0 * m, moments)))

    return both


def collectives(compiled):
    """The name of each collective in a compiled program, and the size of its largest array."""
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"

    def largest(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return max(int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes)

    found = re.findall(rf" = (.*?) ({names})(?:-start)?\(", compiled.as_text())
    return [(name, largest(types)) for types, name in found]


def assert_compiled_matches(compiled, arrays, expected_fn):
    whole = jax.tree.map(np.asarray, arrays)
    options = {"gradients": False, "jit": False}
    return assert_matches_reference(lambda _: compiled(arrays), expected_fn, whole, **options)


@each_vma_mode
@pytest.mark.parametrize("masked", [False, True], ids=["all", "masked"])
@pytest.mark.quick(1, 2)
def test_shard_map_merges_moments(ops, check_vma, masked):
    inputs = train_inputs((8, 5, 8), residual=True)
    if masked:
        inputs["mask"] = random_mask((8, 5, 1))
        inputs["mask"][:2] = False  # One device has nothing to count.
    sharded = jax.shard_map(
        partial(train_through_moments, ops, activation="silu", axis_name="d"),
        mesh=line_of_devices(ops),
        in_specs=(by_rows(inputs),),
        out_specs=(P("d"), P()),
        check_vma=check_vma,
    )
    whole = partial(train_through_moments, reference, activation="silu")
    assert_matches_reference(sharded, whole, inputs)


@each_vma_mode
@pytest.mark.quick(0)
@pytest.mark.spare
def test_shard_map_with_groups(ops, check_vma):
    def local(x, scale):
        return ops.batch_norm_train(x, scale, axis_name="d", axis_index_groups=[[0, 2], [3, 1]])[0]

    def by_parity(x, scale):
        y, _ = jax.vmap(reference.batch_norm_train, (1, None), 1)(x.reshape(2, 2, 5, 8), scale)
        return y.reshape(x.shape)

    specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "check_vma": check_vma}
    sharded = jax.shard_map(local, mesh=line_of_devices(ops, 4), **specs)
    inputs = train_inputs((4, 5, 8))
    assert_matches_reference(sharded, by_parity, inputs["x"], inputs["scale"])


@pytest.mark.spare
def test_shard_map_without_axis_name_stays_local(ops):
    inputs = infer_inputs((8, 5, 8))

    def sharded(ops, inputs, mesh):
        def local(inputs):
            y = infer(ops, inputs, activation="silu")
            return ops.batch_norm_train(y, inputs["scale"])[0]

        return jax.shard_map(local, mesh=mesh, in_specs=(by_rows(inputs),), out_specs=P("d"))(
            inputs
        )

    check(ops, sharded, inputs, mesh=line_of_devices(ops))


@each_vma_mode
@pytest.mark.quick(0)
@pytest.mark.spare
def test_backward_inside_shard_map(ops, check_vma):
    def sharded(ops, inputs, dy, mesh):
        def local(inputs, dy):
            grads = ops.batch_norm_backward(dy, **inputs, axis_name="d", activation="silu")
            return grads.dx, grads.dscale, grads.dbias

        specs = {"in_specs": (by_rows(inputs), P("d")), "out_specs": P("d")}
        return jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)(inputs, dy)

    inputs, dy = train_inputs((8, 5, 8)), normal((8, 5, 8), seed=8)
    check(ops, sharded, inputs, dy, mesh=line_of_devices(ops), gradients=False)


@pytest.mark.spare
def test_forward_mode_through_shard_map(ops):
    def push(f, x, tangent):
        return jax.jvp(lambda x: f(x)[0], (x,), (tangent,))[1]

    local = partial(ops.batch_norm_train, axis_name="d", activation="tanh")
    mesh = line_of_devices(ops)
    sharded = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=(P("d"), P()))
    whole = partial(reference.batch_norm_train, activation="tanh")
    assert_matches_reference(partial(push, sharded), partial(push, whole), *normal((2, 16, 8)))


def test_uneven_shards_are_weighted_by_count(ops):
    x = np.float32([1, 2, 3, 6, np.nan, 100])[:, None]
    mask = (np.arange(6) < 4)[:, None]
    sharded = jax.shard_map(
        lambda x, mask: ops.moments(x, mask=mask, axis_name="d"),
        mesh=line_of_devices(ops, 2),
        in_specs=P("d"),
        out_specs=P(),
    )
    assert_close(jax.jit(sharded)(x, mask), jbn.Moments([3], [3.5], [4]))


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("spec", "axis"),
    [slow(P("a", None, "b"), 2), slow(P("a", None, "b"), 1), (P(("a", "b")), (1, 2))],
    ids=["batch_and_features", "batch_and_plane", "per_activation"],
)
def test_sharded_jit(xla_ops, axis_type, spec, axis):
    mesh = grid_of_cpus(axis_type)
    inputs = train_inputs((8, 6, 8), axis=axis, residual=True)
    dy = normal((8, 6, 8), seed=8)

    def step(ops, inputs, dy):
        def forward(inputs):
            y, moments = ops.batch_norm_train(**inputs, axis=axis, activation="silu")
            return ops.batch_norm_infer(y, moments.mean, moments.var, axis=axis)

        y, pull_back = jax.vjp(forward, inputs)
        return y, pull_back(dy)

    def place(array):
        return jax.device_put(array, NamedSharding(mesh, spec if array.shape == dy.shape else P()))

    sharded, whole = jax.jit(partial(step, xla_ops)), partial(step, reference)
    arrays = jax.tree.map(place, (inputs, dy))
    with jax.set_mesh(mesh):
        compiled = sharded.lower(*arrays).compile()
    y, _ = assert_matches_reference(
        lambda *_: compiled(*arrays), whole, inputs, dy, gradients=False, jit=False
    )
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, spec), y.ndim)
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert not [line for line in gathers if "f32[8,6,8]" in line]


@pytest.mark.parametrize(
    ("axis_type", "spec"),
    [
        pytest.param(EXPLICIT, P("a"), id="explicit-batch"),
        pytest.param(EXPLICIT, P("a", "b"), id="explicit-rows"),
        slow(EXPLICIT, P(None, None, None, "b"), id="explicit-channels"),
        slow(AUTO, P("a"), id="auto-batch"),
        pytest.param(AUTO, P("a", "b"), id="auto-rows"),
        slow(AUTO, P(None, None, None, "b"), id="auto-channels"),
    ],
)
def test_sharded_jit_weights_by_count_and_moves_no_activations(axis_type, spec):
    # ReLU with a residual is the case in which one device keeps packed bits.
    inputs = train_inputs(IMAGES, residual=True) | {"mask": random_mask(IMAGES)}
    inputs["mask"][:4, :6] = False  # Devices count very different numbers of values, or none.
    mesh = grid_of_cpus(axis_type)
    arrays = placed(inputs, mesh, spec)

    def step(ops):
        return with_gradient(partial(train_through_moments, ops, activation="relu"))

    with jax.set_mesh(mesh):
        compiled = jax.jit(step(jbn)).lower(arrays).compile()
    y, *_ = assert_compiled_matches(compiled, arrays, step(reference))
    assert y.sharding.is_equivalent_to(arrays["x"].sharding, y.ndim)
    assert [found for found in collectives(compiled) if found[1] > 2 * 4 * IMAGES[-1]] == []


def test_the_mesh_in_context_keeps_rows_in_place_for_arrays_that_are_not_yet_placed():
    inputs, mesh = train_inputs(IMAGES, residual=True), grid_of_cpus(AUTO)
    shardings = {k: v.sharding for k, v in placed(inputs, mesh, P("a", "b")).items()}
    step = with_gradient(partial(train_through_moments, jbn, activation="relu"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step, in_shardings=(shardings,)).lower(inputs).compile()
    assert {name for name, _ in collectives(compiled)} == {"all-reduce"}


@each_vma_mode
@pytest.mark.parametrize("groups", [None, slow([[0, 2], [3, 1]])], ids=["together", "groups"])
def test_shard_map_takes_one_all_reduce_each_way(xla_ops, check_vma, groups):
    inputs, mesh = train_inputs(IMAGES, residual=True), line_of_devices(xla_ops)
    options = {"activation": "relu", "axis_name": "d", "axis_index_groups": groups}

    local = partial(train_through_moments, xla_ops, **options)

    def backward(inputs):
        return xla_ops.batch_norm_backward(inputs["residual"], **inputs, **options)

    def collectives_of(fn):
        def stacked(inputs):
            return jax.tree.map(lambda result: result[None], fn(inputs))

        specs = {"in_specs": (by_rows(inputs),), "out_specs": P("d"), "check_vma": check_vma}
        sharded = jax.jit(jax.shard_map(stacked, mesh=mesh, **specs))
        return collectives(sharded.lower(inputs).compile())

    moments = ("all-reduce", 4 * len(jbn.Moments._fields) * IMAGES[-1])
    assert collectives_of(local) == [moments]
    for fn in (with_gradient(local), backward):
        first, (name, size) = collectives_of(fn)
        assert (first, name) == (moments, "all-reduce")
        assert size <= moments[1]


def each_operation(ops, inputs):
    x, scale, bias = inputs["x"], inputs["scale"], inputs["bias"]
    options = {"activation": "silu", "residual": inputs["residual"]}
    y, moments = ops.batch_norm_train(x, scale, bias, mask=inputs["mask"], **options)
    return (
        y,
        ops.moments(x),
        ops.batch_norm_infer(x, moments.mean, moments.var, scale, bias, **options),
        ops.batch_norm_backward(x[:, ::-1], x, scale, bias, **options),
    )


@pytest.mark.parametrize("mask_shape", [(5, 1), slow((8, 1, 1))], ids=["common_mask", "own_mask"])
def test_a_batch_on_explicit_axes(ops, mask_shape):
    mesh = line_of_devices(ops, None if HAS_HOPPER else 2, EXPLICIT)
    inputs = train_inputs((8, 5, 8), residual=True) | {"mask": random_mask(mask_shape)}
    arrays = placed(inputs, mesh, P("d"))
    compiled = jax.jit(partial(each_operation, ops)).lower(arrays).compile()
    y, *_ = assert_compiled_matches(compiled, arrays, partial(each_operation, reference))
    assert jax.typeof(y).sharding.spec[0] == "d"


def block(ops, inputs, **options):
    u = ops.conv(inputs["x"], inputs["kernel"], groups=inputs["x"].shape[-1])
    arguments = {name: inputs[name] for name in ("scale", "bias", "residual")}
    return ops.batch_norm_train(u, **arguments, activation="relu", **options)


def block_inputs(shape):
    return train_inputs(shape, residual=True) | {"kernel": normal((3, 3, 1, shape[-1]), seed=9)}


def kernel_steps(fn, arrays):
    """The steps of `fn`'s gradient that run as kernels on GPUs, each with the batch it sees."""
    assert "@mosaic_gpu" in lowered_for_cuda(with_gradient(fn), arrays)
    steps = jbn.explain(with_gradient(fn), arrays, platform="cuda")
    return {(s.step, int(re.search(r"\[(\d+)", s.shapes)[1])) for s in steps if s.path == "mosaic"}


CONVOLUTION_STEPS = ["convolution", "data gradient", "weight gradient"]
MERGED_STEPS = [*CONVOLUTION_STEPS, "statistics", "gradient sums"]
WHOLE_STEPS = [*CONVOLUTION_STEPS, "statistics + normalization", "gradient sums + input gradient"]


@needs_kernels
@pytest.mark.parametrize(
    ("shape", "spec", "batch"),
    [
        pytest.param((2, 2), P("a"), 32, id="one_of_two_axes"),
        slow((2, 2), P(("a", "b")), 16, id="two_axes"),
        slow((2, 2), P(), 64, id="replicated"),
        slow((1, 1), P("a"), 64, id="one_device"),
    ],
)
def test_kernels_stay_in_use_on_explicit_axes(shape, spec, batch):
    arrays = placed(block_inputs((64, 8, 8, 64)), grid_of_cpus(EXPLICIT, shape), spec)
    steps = WHOLE_STEPS if batch == 64 else MERGED_STEPS
    assert kernel_steps(partial(block, jbn), arrays) == {(step, batch) for step in steps}


@needs_kernels
@pytest.mark.slow
def test_kernels_stay_in_use_in_a_shard_map_over_part_of_a_mesh():
    mesh = grid_of_cpus(EXPLICIT)
    arrays = placed(block_inputs((64, 8, 8, 64)), mesh, P("a"))
    local = partial(block, jbn, axis_name="a")
    sharded = jax.shard_map(local, mesh=mesh, axis_names={"a"}, out_specs=(P("a"), P()))
    assert kernel_steps(sharded, arrays) == {(step, 32) for step in MERGED_STEPS}


@needs_kernels
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, None, None, "b")], ids=["rows", "channels"])
def test_other_explicit_sharding_gets_xla(spec):
    arrays = placed(train_inputs(IMAGES), grid_of_cpus(EXPLICIT), spec)
    fn = partial(train_through_moments, jbn, activation="relu")
    (step,) = jbn.explain(fn, arrays, platform="cuda")
    assert step.path == "xla"
    assert "several devices" in step.reason


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 2), (1, 1)], ids=["four_devices", "one_device"])
def test_a_block_on_explicit_axes(ops, shape):
    if HAS_HOPPER and ops.implementation == "mosaic":
        mesh = Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("a", "b"), axis_types=(EXPLICIT,) * 2)
    else:
        mesh = grid_of_cpus(EXPLICIT, shape)
    arrays = placed(block_inputs((4, 4, 4, 8)), mesh, P("a"))
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(with_gradient(partial(block, ops))).lower(arrays).compile()
    assert_compiled_matches(compiled, arrays, with_gradient(partial(block, reference)))


def convolution_step(ops):
    return with_gradient(lambda inputs: (convolve(ops, inputs, activation="tanh"), None))


@pytest.mark.parametrize("axis_type", [EXPLICIT, slow(AUTO)], ids=["explicit", "auto"])
def test_a_convolution_across_rows_exchanges_only_borders(axis_type):
    shape = (2, 16, 4, 4)
    arrays = placed(conv_inputs(shape, (3, 3, 4, 4)), grid_of_cpus(axis_type), P("a", "b"))
    compiled = jax.jit(convolution_step(jbn)).lower(arrays).compile()
    y, *_ = assert_compiled_matches(compiled, arrays, convolution_step(reference))
    assert y.sharding.is_equivalent_to(arrays["x"].sharding, y.ndim)
    moved = {found for found in collectives(compiled) if found[0] != "all-reduce"}
    expected = {("collective-permute", shape[2] * shape[3])}
    if axis_type == AUTO and jax.__version_info__ < (0, 12, 2):  # For the weight gradient.
        expected.add(("all-gather", np.prod(shape[1:])))
    assert moved == expected


def test_rows_that_are_also_replicated_count_once_in_the_weight_gradient():
    inputs = conv_inputs((2, 16, 4, 4), (3, 3, 4, 4))
    arrays = placed(inputs, grid_of_cpus(EXPLICIT), P(None, "a")) | {"residual": inputs["residual"]}
    compiled = jax.jit(convolution_step(jbn)).lower(arrays).compile()
    assert_compiled_matches(compiled, arrays, convolution_step(reference))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [EXPLICIT, AUTO], ids=["explicit", "auto"])
def test_a_depthwise_block_leaves_sharded_channels_in_place(axis_type):
    mesh = grid_of_cpus(axis_type)
    arrays = placed(block_inputs(IMAGES), mesh, P("a", None, None, "b"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradient(partial(block, jbn))).lower(arrays).compile()
    assert_compiled_matches(compiled, arrays, with_gradient(partial(block, reference)))
    assert max(size for _, size in collectives(compiled)) <= arrays["kernel"].size
