"""Time jbn beside its peers. Every result is first checked against a reference."""

import argparse
import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jbn.bench.case import Case, Contender, Eager, Jitted, NetworkCase, Suite
from jbn.bench.layers import CPU_BATCH_DIVISOR
from jbn.bench.measure import copy_speed, measure
from jbn.bench.plain import ACTIVATIONS
from jbn.bench.report import Report, show_row
from jbn.bench.suites import SUITES
from jbn.bench.timers import TIMERS

PROGRAM = "python -m jbn.bench"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a suite. The status is 1 if any contender failed or gave a wrong result."""
    argv = sys.argv[1:] if argv is None else argv
    parser = make_parser()
    options = parser.parse_args(argv)
    suite = SUITES[options.suite]
    try:
        cases = chosen_cases(suite, options)
        contenders = chosen_contenders(suite, options.contenders)
        timer = TIMERS[
            chosen_timer(options.timer or ("wall" if options.eager else None), contenders)
        ]
        if options.json:
            options.json.open("a").close()
    except (ValueError, OSError) as error:
        parser.error(str(error))

    command = f"{PROGRAM} {shlex.join(argv)}".strip()
    report = Report(suite, command, contenders, timer.description, copy_speed(timer))
    log = make_console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=log, transient=True, refresh_per_second=2) as progress:
        for row in measure(cases, contenders, timer, options.jobs, progress):
            report.rows.append(row)
            show_row(log, row, options.kernels)
            if options.json:  # After every case, so that an interrupted run keeps its results.
                options.json.write_text(report.to_json())
    report.show(make_console(stderr=False))
    return int(report.failed)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=__doc__,
        epilog=f"On a CPU the standard cases have 1/{CPU_BATCH_DIVISOR} of their batch.",
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="training", help="default: training")
    add(
        "--case",
        action="append",
        metavar="TEXT",
        help="only cases whose name holds TEXT, such as NCHW or 14x14; may be repeated",
    )
    offered = "; ".join(f"{name}: {', '.join(contenders_of(s))}" for name, s in SUITES.items())
    add(
        "--contenders",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"{offered}. A -stable peer has use_fast_variance=False. By default jbn, flax, "
        "jax, lax or plain, and PyTorch where installed (torch-compile only on a GPU)",
    )
    add("--seed", type=int, help="draws the cases of the width suite; default: 0")
    add("--eager", action="store_true", help="call JAX's contenders without jit, by wall time")
    add("--json", type=Path, metavar="FILE", help="also write times, errors and kernels to FILE")
    add("--kernels", action="store_true", help="print the time of every GPU kernel")
    add(
        "--timer",
        choices=TIMERS,
        help="wall time, or GPU time from JAX's or PyTorch's profiler; by default the latter "
        "on a GPU (PyTorch's if it is a contender)",
    )
    add("--jobs", type=positive_integer, default=os.cpu_count(), help="programs compiled at once")
    add = parser.add_argument_group("a layer of your own").add_argument
    add(
        "--shape",
        type=integers,
        metavar="N,H,W,C",
        help="the input's shape, of any rank from 2; for networks, the images'",
    )
    add("--axis", type=integers, help="the feature axis or axes; default: -1")
    add(
        "--residual",
        action="store_true",
        help="add a residual before the activation; a convolution gets a bias, and no gradients",
    )
    add("--filter", type=integers, metavar="OUT,WINDOW[,STRIDE[,GROUPS]]", help="a convolution's")
    add = parser.add_argument_group("for your own layer or the standard ones").add_argument
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="default: bfloat16")
    add("--activation", choices=ACTIVATIONS, help="default: relu")
    return parser


def integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected integers and commas") from None


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def chosen_cases(suite: Suite, options: argparse.Namespace) -> list[Case | NetworkCase]:
    if options.filter and options.suite != "convolution":
        raise ValueError(f"--filter describes a convolution; the suite is {options.suite}")
    if options.seed is not None and options.suite != "width":
        raise ValueError(f"--seed draws the width suite's cases; the suite is {options.suite}")
    if options.eager and options.suite == "networks":
        raise ValueError("--eager applies to layers; the suite is networks")
    cases = suite.cases(options)
    texts = options.case or [""]
    for text in texts:
        if not any(text in case.name for case in cases):
            names = "".join(f"\n  {case.name}" for case in cases)
            raise ValueError(f"--case {text!r} is in none of these names:{names}")
    chosen = [case for case in cases if any(text in case.name for text in texts)]
    return list(map(without_jit, chosen)) if options.eager else chosen


def without_jit(case: Case | NetworkCase) -> Case | NetworkCase:
    def contender(name: str) -> Contender:
        found = case.contender(name)
        return Eager(found.function) if isinstance(found, Jitted) else found

    return replace(case, contender=contender)


def contenders_of(suite: Suite) -> list[str]:
    return [*suite.own, *suite.peers, *suite.optional_peers]


def chosen_contenders(suite: Suite, asked: list[str] | None) -> list[str]:
    if asked is None:
        # Inductor takes minutes to build these cases for a CPU.
        skipped = ["torch-compile"] if jax.default_backend() == "cpu" else []
        peers = [
            name
            for name in suite.peers
            if name not in skipped and can_run(name, suite.torch_packages)
        ]
        return [suite.own[0], *peers]
    known = contenders_of(suite)
    for name in asked:
        if name not in known:
            raise ValueError(f"--contenders has {name!r}; expected some of {', '.join(known)}")
        if not can_run(name, suite.torch_packages):
            needs = " and ".join(suite.torch_packages)
            raise ValueError(f"{name} needs {needs}, built for the device that JAX uses")
    return list(dict.fromkeys(asked))


def chosen_timer(asked: str | None, contenders: list[str]) -> str:
    if jax.default_backend() != "gpu":
        if asked not in (None, "wall"):
            raise ValueError(f"--timer {asked} needs a GPU; JAX runs on {jax.default_backend()}")
        return "wall"
    timer = asked or ("torch" if any(map(uses_torch, contenders)) else "jax")
    if not can_run(timer):
        raise ValueError("--timer torch needs PyTorch, built for CUDA")
    return timer


def uses_torch(name: str) -> bool:
    return name.startswith("torch")


def can_run(name: str, torch_packages: Sequence[str] = ("torch",)) -> bool:
    if not uses_torch(name):
        return True
    if not all(map(importlib.util.find_spec, torch_packages)):
        return False
    from jbn.bench.pytorch import shares_device_with_jax

    return shares_device_with_jax()


def make_console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A file has no edge to wrap at.
    return console
