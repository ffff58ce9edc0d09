"""Running totals, and the table or JSON that `dumps` makes of them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ophost.errors import ParameterError

_MOST_NAMES = 10_000  # a program may put a step's number in each task's name
_SORT_KEYS = ("total", "avg", "min", "max", "count")
_TIMES = ("Total Count", "Time (ms)", "Min Time (ms)", "Max Time (ms)", "Avg Time (ms)")
_NS_PER_MS, _BYTES_PER_KB = 1e6, 1e3
_Key = TypeVar("_Key")


@dataclass(slots=True)
class Tally:
    count: int = 0
    total: float = 0
    min: float = float("inf")
    max: float = float("-inf")

    @property
    def avg(self) -> float:
        return self.total / self.count

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        if value < self.min:
            self.min = value
        if value > self.max:
            self.max = value

    def plus(self, other: "Tally") -> "Tally":
        lowest, highest = min(self.min, other.min), max(self.max, other.max)
        return Tally(self.count + other.count, self.total + other.total, lowest, highest)

    def figures(self, unit: float) -> dict[str, float]:
        values = {"Total": self.total, "Min": self.min, "Max": self.max, "Avg": self.avg}
        return {"Count": self.count} | {name: value / unit for name, value in values.items()}


class Source(NamedTuple):
    """What one row of the operators' table is about."""

    operator: str
    direction: str
    plugin: str
    kernel: str | None

    @property
    def name(self) -> str:
        """As in MXNet's traces."""
        return self.operator if self.direction == "forward" else f"_backward_{self.operator}"


@dataclass(slots=True)
class OperatorTally(Tally):
    own_ns: int = 0
    most_bytes: int = 0


@dataclass
class Totals:
    operators: dict[Source, OperatorTally] = field(default_factory=dict)
    #: By domain and name: the times of tasks, counters' values, and the pools' bytes in use.
    spans: dict[tuple[str, str], Tally] = field(default_factory=dict)
    counters: dict[tuple[str, str], Tally] = field(default_factory=dict)
    memory: dict[tuple[str, str], Tally] = field(default_factory=dict)


def add_to(tallies: dict[tuple[str, str], Tally], domain: str, name: str, value: float) -> None:
    key = domain, name
    if key not in tallies:
        key = key if len(tallies) < _MOST_NAMES else ("(others)", "(others)")
        tallies.setdefault(key, Tally())
    tallies[key].add(value)


def formatter(format: str, sort_by: str, ascending: bool) -> Callable[[Totals], str]:
    if format not in ("table", "json"):
        raise ParameterError(f"format should be 'table' or 'json', but is {format!r}")
    if sort_by not in _SORT_KEYS:
        raise ParameterError(f"sort_by should be one of {_SORT_KEYS}, but is {sort_by!r}")

    def order(tallies: Mapping[_Key, Any]) -> dict[_Key, Any]:
        keys = sorted(tallies, key=lambda k: getattr(tallies[k], sort_by), reverse=not ascending)
        return {key: tallies[key] for key in keys}

    def write(totals: Totals) -> str:
        ordered = Totals(*map(order, vars(totals).values()))
        if format == "table":
            return _table(ordered)
        by_name: dict[tuple[str, str], Tally] = dict(totals.spans)
        for source, tally in totals.operators.items():
            key = "operator", source.name
            by_name[key] = by_name.get(key, Tally()).plus(tally)
        return _json(ordered, order(by_name))

    return write


def _by_domain(tallies: Mapping[tuple[str, str], Tally], unit: float) -> dict[str, Any]:
    domains: dict[str, Any] = {}
    for (domain, name), tally in tallies.items():
        domains.setdefault(domain, {})[name] = tally.figures(unit)
    return domains


def _operator_rows(totals: Totals) -> list[dict[str, Any]]:
    return [
        {"Name": source.name, **{name.title(): value for name, value in source._asdict().items()}}
        | tally.figures(_NS_PER_MS)
        | {"Self": tally.own_ns / _NS_PER_MS, "Output": tally.most_bytes / _BYTES_PER_KB}
        for source, tally in totals.operators.items()
    ]


def _json(totals: Totals, times: Mapping[tuple[str, str], Tally]) -> str:
    sections = {
        "Time": _by_domain(times, _NS_PER_MS),
        "Memory": _by_domain(totals.memory, _BYTES_PER_KB),
        "Counters": _by_domain(totals.counters, 1),
        "Operators": _operator_rows(totals),
        "Unit": {"Time": "ms", "Memory": "kB"},
    }
    return json.dumps(sections, indent=4)


def _table(totals: Totals) -> str:
    # The first six columns are MXNet's, for the scripts that read them.
    shown = ("Name", "Count", "Total", "Min", "Max", "Avg", "Self", "Output")
    rows = [
        [*(row[name] for name in shown), row["Direction"], row["Plugin"], row["Kernel"] or "-"]
        for row in _operator_rows(totals)
    ]
    header = ["Name", *_TIMES, "Self (ms)", "Output (kB)", "Direction", "Plugin", "Kernel"]
    parts = ["Profile Statistics:", _section("operator", header, rows)]
    for domain, names in _by_domain(totals.spans, _NS_PER_MS).items():
        rows = [[name, *figures.values()] for name, figures in names.items()]
        parts.append(_section(domain, ["Name", *_TIMES], rows))
    for tallies, unit, label in (
        (totals.counters, 1, ""),
        (totals.memory, _BYTES_PER_KB, " Use (kB)"),
    ):
        header = ["Name", "Total Count", f"Min{label}", f"Max{label}", f"Avg{label}"]
        for domain, names in _by_domain(tallies, unit).items():
            rows = [[name, f["Count"], f["Min"], f["Max"], f["Avg"]] for name, f in names.items()]
            parts.append(_section(domain, header, rows))
    return "\n\n".join(parts) + "\n"


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [header, ["-" * len(name) for name in header], *([*map(_cell, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.ljust if isinstance(v, str) else str.rjust for v in (*rows, header)[0]]
    lines = (
        "  ".join(fit(cell, n) for cell, n, fit in zip(row, widths, aligners, strict=True)).rstrip()
        for row in cells
    )
    return "\n".join([_cell(title), "=" * 17, *lines])


def _cell(value: Any) -> str:
    text = f"{value:.4f}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]  # a name must not start a new row
