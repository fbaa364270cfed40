"""The results of a run, as tables and as JSON. The names of jbn's contenders start with "jbn"."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import filterfalse, product
from typing import Any, NamedTuple

import jax
from rich import box
from rich.console import Console
from rich.table import Column, Table

FASTEST_PEER = "fastest peer"

OUT = Console(width=200, markup=False, highlight=False)
LOG = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)


def is_peer(contender: str) -> bool:
    return not contender.startswith("jbn")


@dataclass
class Result:
    """One contender on one case."""

    microseconds: float | None = None
    failure: str | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """The relative L2 error of each output that passed its check."""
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


@dataclass
class Report:
    suite: str
    contenders: list[str]
    timer: str
    copy_bytes_per_second: float | None = None
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def peers(self) -> list[str]:
        """What jbn is compared with: each peer and, if there are several, each case's fastest."""
        peers = [name for name in self.contenders if is_peer(name)]
        return [*peers, FASTEST_PEER] if len(peers) > 1 else peers

    def comparisons(self) -> Iterator[dict[str, Any]]:
        """How many times faster each of jbn's is than each peer, over the cases that both ran."""
        for name, peer in product(filterfalse(is_peer, self.contenders), self.peers):
            if ratios := {k: r for k, it in self.rows.items() if (r := it.speedup(name, peer))}:
                mean = statistics.geometric_mean(ratios.values())
                worst, case = min((ratio, case) for case, ratio in ratios.items())
                line = {"contender": name, "peer": peer, "cases": len(ratios)}
                yield line | {"geometric mean": mean, "worst": worst, "worst case": case}

    def to_json(self) -> str:
        document = environment() | vars(self)
        document["cases"] = [row._asdict() for row in document.pop("rows").values()]
        return json.dumps(document, indent=1, default=asdict) + "\n"

    def show(self) -> None:
        setting = ", ".join(f"{name} {value}" for name, value in environment().items())
        OUT.print(f"\n{self.suite}\n{setting}")
        OUT.print(f"Microseconds: {self.timer}.")
        if self.copy_bytes_per_second:
            OUT.print(f"A copy runs at {self.copy_bytes_per_second / 1e9:,.1f} GB/s.")
        show_table([self.times(row) for row in self.rows.values()])
        show_table([it for row in self.rows.values() for it in network_costs(row)])
        show_table(list(self.comparisons()))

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


def network_costs(row: Row) -> Iterator[dict[str, Any]]:
    for name, result in row.results.items():
        if result.compile_seconds:
            yield {
                "case": row.case,
                "contender": name,
                "GPU time": result.gpu_microseconds,
                "temporary MiB": result.temporary_bytes and result.temporary_bytes / 2**20,
                "compile s": result.compile_seconds,
            }


def show_table(lines: Sequence[dict[str, Any]]) -> None:
    if lines:
        first, *rest = lines[0]
        table = Table(first, *(Column(it, justify="right") for it in rest), box=box.MARKDOWN)
        for line in lines:
            table.add_row(*map(cell, line.values()))
        OUT.print(table)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 10 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def environment() -> dict[str, Any]:
    loaded = [name for name in ("jbn", "jax", "flax", "torch", "timm") if name in sys.modules]
    versions: dict[str, str] = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"device": jax.devices()[0].device_kind, **versions}
