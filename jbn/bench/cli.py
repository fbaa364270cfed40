"""Time jbn beside its peers. Every result is first checked against a reference."""

import argparse
import importlib.util
import inspect
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jbn.bench import timers
from jbn.bench.layers.plain import ACTIVATIONS
from jbn.bench.layers.trial import LayerTrial
from jbn.bench.measure import measure
from jbn.bench.networks.trial import NetworkTrial
from jbn.bench.networks.workload import MODELS
from jbn.bench.report import Report
from jbn.bench.suites import CPU_BATCH_DIVISOR, SUITES, Suite

PROGRAM = "python -m jbn.bench"


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def positive_integer(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


CASE_OPTIONS: dict[str, dict[str, Any]] = {
    "shape": {"type": integers, "metavar": "N,H,W,C", "help": "of an input of your own"},
    "axis": {"type": integers, "help": "its feature axis or axes; default: -1"},
    "filter": {"type": integers, "metavar": "OUT,WINDOW[,STRIDE[,GROUPS]]"},
    "residual": {
        "action": "store_true",
        "help": "add a residual before the activation; a convolution gets a bias, and no gradients",
    },
    "seed": {"type": int, "help": "default: 0"},
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 1 if any contender failed or gave a wrong result."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv.insert(0, "training")
    parser = make_parser()
    options = parser.parse_args(argv)
    try:
        if options.json:
            options.json.open("a").close()
        if options.command == "accuracy":
            from jbn.bench import accuracy

            return int(not accuracy.run(options))
        suite = SUITES[options.command]
        cases, contenders = chosen_cases(suite, options), chosen_contenders(suite, options)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    profiled = has_gpu() and not options.wall
    passes: list[timers.Timer]
    trials: list[Any]
    if options.command == "networks":
        # Wall time comes first, since launches stay slower once a profiler has run.
        passes = [timers.loop_time, timers.gpu_time] if profiled else [timers.loop_time]
        trials, copy_speed = [partial(NetworkTrial, case) for case in cases], None
    else:
        passes = [timers.gpu_time if profiled and not options.eager else timers.wall_time]
        trials = [partial(LayerTrial, case, options.eager) for case in cases]
        copy_speed = timers.copy_speed(passes[0])
    command = f"{PROGRAM} {shlex.join(argv)}"
    report = Report(suite.title, command, contenders, timers.DESCRIPTIONS[passes[0]], copy_speed)
    for row in measure(trials, contenders, passes, options.jobs):
        report.rows[row.case] = row
        row.log(options.kernels)
        if options.json:  # After every case, so that an interrupted run keeps its results.
            options.json.write_text(report.to_json())
    report.show()
    return int(any(it.failure for row in report.rows.values() for it in row.results.values()))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=__doc__,
        epilog="The default command is training, and each has a --help of its own. On a CPU the "
        f"standard cases have 1/{CPU_BATCH_DIVISOR} of their batch.",
    )
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, suite in SUITES.items():
        add = commands.add_parser(name, help=suite.title, parents=[shared]).add_argument
        for option in inspect.signature(suite.cases).parameters:
            add(f"--{option}", default=argparse.SUPPRESS, **CASE_OPTIONS[option])
        if name != "width":
            add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16")
        if name not in ("width", "networks"):
            add("--activation", choices=ACTIVATIONS, help="for the layers that have one")
        add("--case", action="append", metavar="TEXT", help="only names with TEXT; may be repeated")
        add(
            "--contenders",
            type=lambda text: text.split(","),
            metavar="A,B",
            help=f"default: jbn, {', '.join(suite.peers)} (PyTorch where installed, compiled only "
            f"on a GPU); others: {', '.join(suite.others) or 'none'}",
        )
        add("--wall", action="store_true", help="only wall time, even on a GPU")
        add("--kernels", action="store_true", help="print the time of every GPU kernel")
        add("--jobs", type=positive_integer, default=os.cpu_count(), help="compiles at once")
        if name != "networks":
            add("--eager", action="store_true", help="call JAX without jit, by wall time")

    accuracy = commands.add_parser("accuracy", help="jbn.models' errors in bfloat16, and Flax's")
    checks = accuracy.add_subparsers(required=True, dest="check")
    for name, side in (("training", 128), ("pretrained", 224)):
        add = checks.add_parser(name, parents=[shared]).add_argument
        if name == "training":
            add("--steps", type=positive_integer, default=300, help="default: 300")
        else:
            add("weights", type=Path, help="a folder of files such as resnet18.safetensors")
        add("--network", action="append", choices=MODELS, help="default: ResNet-18, MobileNetV2")
        add("--batch", type=positive_integer, default=64, help="default: 64")
        add("--side", type=positive_integer, default=side, help=f"of a crop; default: {side}")
        add("--seed", type=int, default=0)
    return parser


def chosen_cases(suite: Suite, options: argparse.Namespace) -> list[Any]:
    given = {name: value for name, value in vars(options).items() if name in CASE_OPTIONS}
    found = suite.cases(**given)
    if dtype := getattr(options, "dtype", None):
        found = [replace(case, dtype=dtype) for case in found]
    if activation := getattr(options, "activation", None):
        if not any(case.activation for case in found):
            raise ValueError("--activation on a convolution needs --residual")
        found = [replace(case, activation=case.activation and activation) for case in found]
    cases = {case.name: case for case in found}
    texts = options.case or [""]
    for text in texts:
        if not any(text in name for name in cases):
            raise ValueError("\n  ".join([f"--case {text!r} is in none of these names:", *cases]))
    return [case for name, case in cases.items() if any(text in name for text in texts)]


def chosen_contenders(suite: Suite, options: argparse.Namespace) -> list[str]:
    packages = ("torch", "timm") if options.command == "networks" else ("torch",)
    if options.contenders is None:
        # Inductor takes minutes to build these cases for a CPU.
        skipped = ["torch-compile"] if jax.default_backend() == "cpu" else []
        return ["jbn", *(p for p in suite.peers if p not in skipped and can_run(p, packages))]
    known = ["jbn", *suite.peers, *suite.others]
    for name in options.contenders:
        if name not in known:
            raise ValueError(f"--contenders has {name!r}; expected some of {', '.join(known)}")
        if not can_run(name, packages):
            raise ValueError(f"{name} needs {' and '.join(packages)}, built for JAX's device")
    return list(dict.fromkeys(options.contenders))


def can_run(contender: str, torch_packages: Sequence[str]) -> bool:
    if not contender.startswith("torch"):
        return True
    if not all(map(importlib.util.find_spec, torch_packages)):
        return False
    import torch

    return torch.cuda.is_available() if has_gpu() else jax.default_backend() == "cpu"


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"
