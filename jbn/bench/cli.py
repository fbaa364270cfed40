"""Time jbn beside its peers. Every result is first checked against a reference."""

import argparse
import importlib.util
import inspect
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
from jbn.bench.report import Report
from jbn.bench.suites import CPU_BATCH_DIVISOR, SUITES, Suite


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


CASE_OPTIONS: dict[str, dict[str, Any]] = {
    "shape": {"type": integers, "metavar": "N,H,W,C", "help": "of an input of your own"},
    "filter": {"type": integers, "metavar": "OUT,WINDOW[,STRIDE[,GROUPS]]"},
    "activation": {"choices": ACTIVATIONS, "help": "default: relu"},
    "residual": {"action": "store_true", "help": "add a residual before the activation"},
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
    report = Report(suite.title, contenders, timers.DESCRIPTIONS[passes[0]], copy_speed)
    for row in measure(trials, contenders, passes):
        report.rows[row.case] = row
        row.log(options.kernels)
        if options.json:  # After every case, so that an interrupted run keeps its results.
            options.json.write_text(report.to_json())
    report.show()
    return int(any(it.failure for row in report.rows.values() for it in row.results.values()))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jbn.bench",
        description=__doc__,
        epilog="The default command is training, and each has a --help of its own. On a CPU the "
        f"standard cases have 1/{CPU_BATCH_DIVISOR} of their batch.",
    )
    commands = parser.add_subparsers(required=True, dest="command")
    for name, suite in SUITES.items():
        add = commands.add_parser(name, help=suite.title).add_argument
        for option in inspect.signature(suite.cases).parameters:
            add(f"--{option}", default=argparse.SUPPRESS, **CASE_OPTIONS[option])
        if name != "width":
            add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16")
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
        add("--json", type=Path, metavar="FILE", help="also write the results to FILE")
        if name != "networks":
            add("--eager", action="store_true", help="call JAX without jit, by wall time")
    return parser


def chosen_cases(suite: Suite, options: argparse.Namespace) -> list[Any]:
    given = {name: value for name, value in vars(options).items() if name in CASE_OPTIONS}
    found = suite.cases(**given)
    if dtype := getattr(options, "dtype", None):
        found = [replace(case, dtype=dtype) for case in found]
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
