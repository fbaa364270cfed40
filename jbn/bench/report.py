"""The results of a run, as tables and as JSON. The names of jbn's contenders start with "jbn"."""

import json
import os
import platform
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

FASTEST_PEER = "fastest peer"

OUT = Console(width=200, markup=False, highlight=False)
LOG = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
track = partial(progress.track, console=LOG, transient=True, refresh_per_second=2)


def is_peer(contender: str) -> bool:
    return not contender.startswith("jbn")


@dataclass
class Result:
    """One contender on one case."""

    microseconds: float | None = None
    failure: str | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    """The relative L2 error of each output; None where it is not finite."""
    kernels: Sequence[tuple[str, float]] = ()
    gpu_microseconds: float | None = None
    """This and the rest are measured for networks only."""
    temporary_bytes: int | None = None
    compile_seconds: float | None = None


class Row(NamedTuple):
    case: str
    bytes_moved: int | None
    results: dict[str, Result]

    def speedup(self, contender: str, peer: str) -> float | None:
        peers = filter(is_peer, self.results) if peer == FASTEST_PEER else [peer]
        own, *times = (self.results[name].microseconds or 0 for name in (contender, *peers))
        # The peer that failed might have been the fastest.
        return min(times) / own if own and all(times) else None

    def log(self, with_kernels: bool) -> None:
        for name, result in self.results.items():
            LOG.print(f"{self.case}: {name} {result.failure or cell(result.microseconds)}")
            for kernel, time in result.kernels if with_kernels else ():
                LOG.print(f"{time:10.1f}  {kernel[:120]}")


class Comparison(NamedTuple):
    """How many times faster `contender` is than `peer`, over the cases in which both ran."""

    contender: str
    peer: str
    cases: int
    geometric_mean: float
    worst: float
    worst_case: str


@dataclass
class Report:
    suite: str
    command: str
    contenders: list[str]
    timer: str
    copy_bytes_per_second: float | None = None
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def peers(self) -> list[str]:
        """What jbn is compared with: each peer and, if there are several, each case's fastest."""
        peers = [name for name in self.contenders if is_peer(name)]
        return [*peers, FASTEST_PEER] if len(peers) > 1 else peers

    def comparisons(self) -> list[Comparison]:
        found = []
        for name in (name for name in self.contenders if not is_peer(name)):
            for peer in self.peers:
                if ratios := {k: r for k, it in self.rows.items() if (r := it.speedup(name, peer))}:
                    mean = statistics.geometric_mean(ratios.values())
                    worst, worst_case = min((ratio, case) for case, ratio in ratios.items())
                    found.append(Comparison(name, peer, len(ratios), mean, worst, worst_case))
        return found

    def to_json(self) -> str:
        document = environment() | vars(self)
        document["cases"] = [row._asdict() for row in document.pop("rows").values()]
        document["comparisons"] = [comparison._asdict() for comparison in self.comparisons()]
        return json.dumps(document, indent=1, default=asdict) + "\n"

    def show(self) -> None:
        found = environment()
        software = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
        OUT.print(f"\n{self.suite}\n{found['hardware']['device']}; {software}")
        OUT.print(f"Microseconds: {self.timer}.")
        if self.copy_bytes_per_second:
            OUT.print(f"A copy runs at {self.copy_bytes_per_second / 1e9:,.1f} GB/s.")
        show_table([self.times(row) for row in self.rows.values()])
        show_table([it for row in self.rows.values() for it in network_costs(row)])
        show_table([comparison._asdict() for comparison in self.comparisons()])

    def times(self, row: Row) -> dict[str, Any]:
        """Each contender's time, and how the first of jbn's compares."""
        subject = min(self.contenders, key=is_peer)
        line = {"case": row.case, **{name: it.microseconds for name, it in row.results.items()}}
        for peer in () if is_peer(subject) else self.peers[:1] + self.peers[-1:]:
            line[f"vs {peer}"] = row.speedup(subject, peer)
        if row.bytes_moved and self.copy_bytes_per_second:
            least, time = 1e6 * row.bytes_moved / self.copy_bytes_per_second, line[subject]
            line["of copy speed"] = f"{least / time:.0%}" if isinstance(time, float) else None
        return line


def network_costs(row: Row) -> list[dict[str, Any]]:
    return [
        {
            "case": row.case,
            "contender": name,
            "GPU time": result.gpu_microseconds,
            "temporary MiB": result.temporary_bytes and result.temporary_bytes / 2**20,
            "compile s": result.compile_seconds,
        }
        for name, result in row.results.items()
        if result.compile_seconds
    ]


def show_table(lines: Sequence[dict[str, Any]]) -> None:
    if lines:
        first, *rest = (header.replace("_", " ") for header in lines[0])
        table = Table(first, *(Column(it, justify="right") for it in rest), box=box.MARKDOWN)
        for line in lines:
            table.add_row(*map(cell, line.values()))
        OUT.print(table)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 10 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def environment() -> dict[str, Any]:
    device = jax.devices()[0]
    host = f"{platform.machine()} CPU, {os.cpu_count()} cores"
    hardware = {
        "device": host if device.platform == "cpu" else device.device_kind,
        "platform": f"{device.platform} {device.client.platform_version}",
        "host": host,
    }
    loaded = [name for name in ("jbn", "jax", "flax", "torch", "timm") if name in sys.modules]
    packages = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"hardware": hardware, "versions": packages | {"python": platform.python_version()}}
