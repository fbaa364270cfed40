"""The benchmark's checks, arithmetic and command line. Nothing here depends on how fast it ran."""

import json
import math
import shlex
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jbn
from jbn import models
from jbn.activations import NAMES
from jbn.bench import accuracy, suites, timers
from jbn.bench.cli import main
from jbn.bench.layers import plain, width
from jbn.bench.layers.layer import Conv, Layer
from jbn.bench.layers.trial import relative_errors, silence_kinks
from jbn.bench.layers.width import CPU_LIMITS, GPU_LIMITS, Limits, sample
from jbn.bench.networks import workload
from jbn.bench.networks.trial import NetworkTrial
from jbn.bench.report import Report, Result, Row
from jbn.bench.suites import SUITES
from jbn.bench.timers import CALLS, IncompleteTraceError, Launch, Runner, gpu_time, mean_call
from jbn.testing import TOLERANCES


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs a command line; gives its exit status and its JSON."""
    monkeypatch.setattr("jbn.bench.measure.MOST_TURNS", 1)

    def run(command):
        path = tmp_path / "results.json"
        status = main([*shlex.split(command), "--wall", "--json", str(path)])
        return status, json.loads(path.read_text())

    return run


def test_training_on_a_shape_of_ones_own(bench, capsys):
    status, report = bench("--shape 8,5,5,6 --residual --contenders jbn,flax,flax-stable")
    assert status == 0
    (case,) = report["cases"]
    assert case["case"] == "NHWC 8x5x5x6 +res bfloat16 relu"
    assert case["bytes_moved"] == 10 * (8 * 6 * 5 * 5) * 2
    assert list(case["results"]) == ["jbn", "flax", "flax-stable"]
    for result in case["results"].values():
        assert result["microseconds"] > 0
        assert set(result["errors"]) == {"y", "dx", "dscale", "dbias", "dresidual"}
        assert 0 < result["errors"]["dx"] < TOLERANCES["bfloat16"]
    assert report["jax"] == jax.__version__
    assert report["device"]
    printed = capsys.readouterr().out
    assert all(text in printed for text in (case["case"], "vs flax", "vs fastest peer"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("inference --dtype float32 --activation elu", "NWC 8x4x6 float32 elu"),
        ("activations --case 'abs gradient'", "8x4x6 bfloat16 abs gradient"),
    ],
)
def test_the_other_suites(bench, command, name):
    status, report = bench(f"{command} --shape 8,4,6")
    assert status == 0
    (case,) = report["cases"]
    assert case["case"] == name
    assert list(case["results"]) == ["jbn", "jax"]


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["flax", "torch"])
def test_a_standard_case_with_channels_first(bench, peer):
    pytest.importorskip(peer)
    status, report = bench(f"--case x256x14x14 --contenders jbn,{peer}")
    assert status == 0
    assert report["cases"][0]["case"].startswith("NCHW")


def test_pytorch_computes_the_same_thing(bench):
    pytest.importorskip("torch")
    status, report = bench("--shape 8,5,5,6 --residual --dtype float32 --contenders torch")
    assert status == 0
    assert max(report["cases"][0]["results"]["torch"]["errors"].values()) < TOLERANCES["float32"]


@pytest.mark.parametrize("peer", ["lax", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("options", "name", "outputs"),
    [
        (
            "--shape 2,7,6,4 --filter 6,3,2,2",
            "to 6 3x3 stride 2 groups 2 bfloat16 y,dx,dkernel",
            {"y", "dx", "dkernel"},
        ),
        pytest.param("", "to 6 1x1 +bias +res relu bfloat16 y", {"y"}, marks=pytest.mark.slow),
    ],
)
def test_convolution(bench, monkeypatch, peer, options, name, outputs):
    if peer == "torch":
        pytest.importorskip("torch")
    small = suites.finished(Layer((2 * suites.CPU_BATCH_DIVISOR, 7, 6, 4), Conv(6, 1)))
    monkeypatch.setattr(suites, "CONVOLUTIONS", [small])
    status, report = bench(f"convolution {options} --contenders jbn,{peer}")
    assert status == 0
    (case,) = report["cases"]
    assert case["case"] == f"2x7x6x4 {name}"
    assert [set(result["errors"]) for result in case["results"].values()] == [outputs] * 2


def test_an_eager_contender_is_called_on_arrays(bench, monkeypatch):
    calls, infer = [], jbn.batch_norm_infer

    def recording(x, **options):
        calls.append(x)
        return infer(x, **options)

    monkeypatch.setattr(jbn, "batch_norm_infer", recording)
    status, _ = bench("inference --shape 8,4 --contenders jbn --eager")
    assert status == 0
    assert len(calls) > CALLS
    assert not any(isinstance(x, jax.core.Tracer) for x in calls)


def test_the_width_suite_follows_its_seed():
    assert width.cases() == width.cases(seed=0) != width.cases(seed=1)


def test_the_documented_seed_keeps_its_cases():
    names = [layer.name for layer in sample(0, GPU_LIMITS)]
    assert (
        names[38] == "39: conv, function, 50x7x7x1000 to 384 3x3 dilation 4 bfloat16 y,dx,dkernel"
    )
    assert zlib.crc32("\n".join(names).encode()) == 0xE3A53082


@pytest.mark.parametrize("seed", range(3))
def test_every_seed_is_wide_and_within_its_limits(seed):
    on_cpu, on_gpu = (list(sample(seed, limits)) for limits in (CPU_LIMITS, GPU_LIMITS))
    for name in ("prefix", "dtype", "activation", "rank", "layout", "residual", "masked", "copies"):
        assert [getattr(it, name) for it in on_cpu] == [getattr(it, name) for it in on_gpu]
    for drawn, limits in ((on_cpu, CPU_LIMITS), (on_gpu, GPU_LIMITS)):
        sizes = [layer.copies * math.prod(layer.shape) for layer in drawn]
        assert limits.elements / 4 < max(sizes) <= limits.elements
    names = [layer.name for layer in on_gpu]
    words = {word.strip(",") for name in names for word in name.split()}
    assert words >= {
        *("function", "vmap", "batches", "linen", "nnx", "fused", "training", "inference"),
        *("NC", "NWC", "NHWC", "NCHW", "NDHWC", "axis", "masked", "+res"),
        *("dilation", "groups", "transposed", *TOLERANCES),
    }
    assert any("transposed" in layer.name and layer.rank == 3 for layer in on_gpu)


def test_sixty_cases_are_left_without_nnx(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    names = [layer.name for layer in width.cases()]
    assert len(names) >= 60
    assert not any("nnx" in name for name in names)
    assert "NNX cases are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "route", "dtype"),
    [
        ("conv transpose", "vmap", "float32"),
        ("norm inference", "linen", "float64"),
        pytest.param("fused training", "nnx", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_a_width_case_is_checked_in_its_own_type(bench, monkeypatch, kind, route, dtype):
    if route == "nnx" and not any(layer.route == "nnx" for layer in width.cases()):
        pytest.skip("flax.nnx cannot be imported on this JAX")
    drawn = sample(0, Limits(2**15, 2**21))
    chosen = next(it for it in drawn if f"{kind}, {route}" in it.prefix and it.dtype == dtype)
    monkeypatch.setattr(width, "sample", lambda seed, limits: [chosen])
    status, report = bench("width")
    assert status == 0
    (case,) = report["cases"]
    assert list(case["results"]) == ["jbn", "plain"]
    assert 0 < case["results"]["jbn"]["errors"]["y"] < TOLERANCES[dtype]


class TinyNetwork(models.Network):
    def features(self, images, layer):
        x = layer(16, 3, activation="relu", name="conv1")(images)
        x = self.pool(x, 3, stride=2, padding=1)
        # No ReLU: between a bfloat16 convolution and a mean, Flax's gives NaN on jax 0.11.2's CPU.
        return layer(16, 1, defer=False, name="conv2")(x, residual=x)


@pytest.fixture
def tiny_network(monkeypatch):
    """Stands in for ResNet-50, which takes a minute to compile."""
    monkeypatch.setitem(workload.MODELS, "ResNet-50", (TinyNetwork, "tiny"))


@pytest.mark.slow
def test_networks_from_separate_layers(bench, tiny_network):
    names = ["jbn-fuse", "jbn-import", "jbn-layers"]
    status, report = bench(
        f"networks --shape 4,16,16,3 --case '50 inference' --contenders {','.join(names)}"
    )
    assert status == 0
    (case,) = report["cases"]
    assert list(case["results"]) == names
    for result in case["results"].values():
        assert set(result["errors"]) == {"logits"}
        assert min(result[k] for k in ("microseconds", "temporary_bytes", "compile_seconds")) > 0


@pytest.mark.slow
def test_networks_are_compiled_then_timed_then_profiled(
    tiny_network, monkeypatch, capsys, tmp_path
):
    events = []

    def recording(event, function):
        def record(*args, **options):
            result = function(*args, **options)
            events.append(event)
            return result

        return record

    def repeat(sample, repeat, number):
        return [CALLS * 0.001] * repeat

    compile_ = jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", recording("compile", compile_))
    monkeypatch.setattr(timers.timeit, "repeat", recording("wall", repeat))
    monkeypatch.setattr(timers, "trace", recording("profile", lambda runner: launches()))
    monkeypatch.setattr("jbn.bench.cli.has_gpu", lambda: True)
    command = "networks --shape 4,16,16,3 --case ResNet --contenders jbn,flax --kernels --json"
    path = tmp_path / "results.json"
    assert main([*command.split(), str(path)]) == 0
    assert events == ["compile"] * 4 + ["wall"] * 4 + ["profile"] * 4
    training, inference = json.loads(path.read_text())["cases"]
    assert set(training["results"]["jbn"]["errors"]) == {"logits", "running_means", "update"}
    for result in (*training["results"].values(), *inference["results"].values()):
        assert (result["microseconds"], result["gpu_microseconds"]) == (pytest.approx(1000), 14)
        assert result["kernels"] == [["sum", 2], ["copy", 5], ["sum", 7]]
    printed = capsys.readouterr()
    assert "temporary MiB" in printed.out
    assert "5.0  copy" in printed.err


@pytest.mark.slow
def test_a_training_step_donates_its_variables(tiny_network):
    case = workload.Workload("ResNet-50", training=True, shape=(4, 16, 16, 3))
    with ThreadPoolExecutor(1) as pool:
        (call,) = NetworkTrial(case, pool).prepare("flax")([case.inputs()]).calls
    first, _ = call()[1], call()
    assert all(x.is_deleted() for x in jax.tree.leaves(first["params"]))


class WrongNetwork(models.Network):
    def features(self, images, layer):
        x = layer(16, 3, defer=False, name="conv1")(images)
        residual = None if self.layer is jbn.linen.ConvBatchNorm else x
        return layer(16, 1, defer=False, name="conv2")(x, residual=residual)


@pytest.mark.slow
def test_a_wrong_network_is_not_timed(bench, monkeypatch):
    monkeypatch.setitem(workload.MODELS, "ResNet-50", (WrongNetwork, "tiny"))
    status, report = bench("networks --shape 4,16,16,3 --case '50 inference' --contenders jbn")
    assert status == 1
    assert "logits has a relative error" in report["cases"][0]["results"]["jbn"]["failure"]


@pytest.fixture
def check_accuracy(tiny_network, monkeypatch):
    """Runs a command line; gives its exit status and its table's line."""
    lines = []
    monkeypatch.setattr(accuracy, "NETWORKS", ["ResNet-50"])
    monkeypatch.setattr(accuracy, "BATCH", 8)
    monkeypatch.setattr(accuracy, "STEPS", 40)
    monkeypatch.setattr(accuracy, "show_table", lines.extend)
    return lambda *command: (accuracy.main([*command, "--side", "16"]), *lines)


@pytest.mark.slow
def test_training_follows_flax(check_accuracy, monkeypatch):
    curves, loss_gap = [], accuracy.loss_gap
    monkeypatch.setattr(accuracy, "loss_gap", lambda *both: curves.extend(both) or loss_gap(*both))
    status, found = check_accuracy("training")
    assert status == 0
    for name, losses in zip(accuracy.CONTENDERS, curves, strict=True):
        assert len(losses) == 40
        assert np.mean(losses[-10:]) < np.mean(losses[:10])
        assert found[f"{name} final loss"] == np.mean(losses[-4:])
        assert 0 < found[f"{name} error"] < 0.2


@pytest.mark.slow
def test_weights_from_a_folder_are_compared_with_float32(check_accuracy, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        check_accuracy("pretrained", str(tmp_path))
    assert "tiny.safetensors" in capsys.readouterr().err
    weights = models.to_torch(workload.draw_variables(TinyNetwork()))
    save_file(weights, tmp_path / "tiny.safetensors")
    status, found = check_accuracy("pretrained", str(tmp_path))
    assert status == 0
    assert 0 < found["jbn error"] < TOLERANCES["bfloat16"]


@pytest.mark.parametrize("side", ["0", "301"])
def test_a_crop_must_fit_the_photographs(capsys, side):
    with pytest.raises(SystemExit, match="2"):
        accuracy.main(["training", "--side", side])
    assert "at most 300" in capsys.readouterr().err


def test_loss_curves_are_compared_a_tenth_at_a_time():
    flat = np.full(20, 2.0)
    assert accuracy.loss_gap(flat, flat + np.tile([1, -1], 10)) == 0
    assert accuracy.loss_gap(flat, flat - np.eye(20)[7]) == 0.25


def refuse(y):
    raise ValueError("[/no] kernel")


@pytest.mark.parametrize(
    ("spoil", "failure"),
    [
        (lambda y: y * 1.02, "y has a relative error of 0.02"),
        (lambda y: y.at[0, 0].set(jnp.nan), "y has a relative error of nan"),
        (refuse, "[/no] kernel"),
    ],
)
def test_a_wrong_result_is_not_timed(bench, monkeypatch, capsys, spoil, failure):
    infer = jbn.batch_norm_infer
    monkeypatch.setattr(jbn, "batch_norm_infer", lambda x, **rest: spoil(infer(x, **rest)))
    status, report = bench("inference --shape 16,4 --dtype float32")
    assert status == 1
    results = report["cases"][0]["results"]
    assert results["jbn"]["microseconds"] is None
    assert failure in results["jbn"]["failure"]
    printed = capsys.readouterr()
    assert failure in printed.err
    assert "geometric mean" not in printed.out
    assert results["jax"]["microseconds"] > 0


def test_a_gradient_that_cancels_passes(bench):
    status, report = bench("--shape 1,4 --contenders jbn,flax")
    assert status == 0
    assert all(it["microseconds"] > 0 for it in report["cases"][0]["results"].values())


@pytest.mark.slow
def test_a_gradient_that_should_cancel_and_does_not_is_caught(bench, monkeypatch):
    def with_fixed_statistics(x, **options):
        mean, var = jax.lax.stop_gradient(x[0]), jnp.zeros(4)
        return jbn.batch_norm_infer(x, mean, var, **options), None

    monkeypatch.setattr(jbn, "batch_norm_train", with_fixed_statistics)
    status, report = bench("--shape 1,4 --contenders jbn")
    assert status == 1
    assert "dx has a relative error" in report["cases"][0]["results"]["jbn"]["failure"]


@pytest.mark.parametrize(
    ("layer", "output", "terms"),
    [
        (Layer((1, 4), norm="training"), "dx", (4 / plain.EPSILON) ** 0.5),
        (Layer((9, 1), norm="training"), "dbias", 3),
        (Layer((1, 2, 2, 1), Conv(1, 3)), "dkernel", 6),
    ],
)
def test_only_an_output_that_cancels_is_measured_against_its_terms(layer, output, terms):
    def error(actual, expected):
        found = {output: jnp.array([actual])}, {output: jnp.array([expected])}
        return jax.jit(relative_errors, static_argnums=0)(layer, np.ones(layer.shape), *found)[
            output
        ]

    assert error(1e-3 * terms, 0.0) == pytest.approx(8e-3)
    assert error(0.202 * terms, 0.2 * terms) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--shape 8x8", "invalid integers value"),
        ("--shape 8", "two or more positive sizes"),
        ("--shape 8,0", "two or more positive sizes"),
        ("activations --shape 8,8 --residual", "unrecognized arguments: --residual"),
        ("convolution --shape 2,8,8,4", "positive --shape N,H,W,C and --filter"),
        ("convolution --shape 2,8,8,4 --filter 6,3,1,4", "groups must divide 4 and 6"),
        ("convolution --activation elu", "unrecognized arguments: --activation"),
        ("networks --shape 8,32,32", "expected positive sizes N,H,W,3"),
        ("networks --residual", "unrecognized arguments: --residual"),
        ("--filter 6,3", "unrecognized arguments: --filter"),
        ("--seed 1", "unrecognized arguments: --seed"),
        ("networks --eager", "unrecognized arguments: --eager"),
        ("width --dtype float32", "unrecognized arguments: --dtype"),
        ("--dtype int8", "--dtype"),
        ("--activation swoosh", "--activation"),
        ("--case 13x13", "is in none of these names"),
        ("inference --contenders flax", "expected some of jbn,"),
        ("--contenders jbn --json {missing}/results.json", "results.json"),
    ],
)
def test_bad_arguments(capsys, tmp_path, command, message):
    with pytest.raises(SystemExit, match="2"):
        main([word.format(missing=tmp_path / "missing") for word in command.split()])
    assert message in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize(
    ("suite", "count"),
    [
        ("training", 18),
        ("inference", 18),
        ("activations", 2 * len(NAMES)),
        ("convolution", 17),
        ("networks", 4),
    ],
)
def test_the_standard_cases(suite, count):
    assert len({case.name for case in SUITES[suite].cases()}) == count


def test_a_residual_is_added_to_every_standard_case():
    assert {case.residual for case in SUITES["training"].cases()} == {False, True}
    assert {case.residual for case in SUITES["training"].cases(residual=True)} == {True}


def test_the_plain_activations_are_jbns():
    x = jnp.linspace(-8, 8, 33)
    ours, theirs = jax.jit(
        lambda x: [{name: f(x) for name, f in fs.items()} for fs in (NAMES, plain.ACTIVATIONS)]
    )(x)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(theirs[name], ours[name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_only_gradients_beside_a_kink_go_unchecked():
    z = jnp.array([-1, -0.01, 0.01, 1, 5.99, 7])
    np.testing.assert_array_equal(silence_kinks(jnp.ones(6), z, "relu6"), [1, 0, 0, 1, 0, 1])
    np.testing.assert_array_equal(silence_kinks(jnp.ones(6), z, "gelu"), np.ones(6))


def launches():
    """Calls of three launches. The first takes 1 or 3 microseconds, and the last is its twin."""
    return [
        Launch(100 * call + start, name, duration)
        for call in range(CALLS)
        for start, name, duration in [(0, "sum", 1 + call % 2 * 2), (10, "copy", 5), (20, "sum", 7)]
    ]


def test_gpu_time_is_the_sum_of_a_mean_calls_launches():
    assert mean_call(launches()[::-1]) == (14, [("sum", 2), ("copy", 5), ("sum", 7)])


@pytest.mark.parametrize(
    ("trace", "message"), [([], "no GPU kernels"), (launches()[1:], "31 launches of sum")]
)
def test_an_incomplete_trace_gives_no_time(monkeypatch, trace, message):
    monkeypatch.setattr(timers, "trace", lambda runner: trace)
    with pytest.raises(IncompleteTraceError, match=message):
        gpu_time(Runner([dict]))


def test_a_few_stray_launches_do_not_spoil_a_long_trace():
    long = [Launch(100 * call + 30, "product", 600) for call in range(CALLS)]
    trace = [Launch(-1, "memset", 1), *launches()[1:], *long]
    microseconds, kernels = mean_call(trace)
    assert microseconds == pytest.approx(614, rel=0.005)
    assert sorted(name for name, _ in kernels) == [*["(pooled) sum"] * 2, "copy", "product"]


def test_comparisons_are_with_each_cases_fastest_peer():
    names = ["jbn", "flax", "torch"]
    times = {"a": (1, 8, 9), "b": (2, 16, 4), "c": (1, 1, None)}
    rows = [
        Row(c, 10**6, dict(zip(names, (Result(it and float(it)) for it in t), strict=True)))
        for c, t in times.items()
    ]
    report = Report("", names, "", 2e12, {row.case: row for row in rows})
    flax, _, fastest = report.comparisons()
    assert tuple(flax.values()) == ("jbn", "flax", 3, pytest.approx(4), 1, "c")
    assert tuple(fastest.values()) == ("jbn", "fastest peer", 2, pytest.approx(4), 2, "b")
    assert report.times(rows[1])["of copy speed"] == "25%"
