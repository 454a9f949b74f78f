"""Aggregate the columns of a file, in the layout of NeMo Gym's `example_metrics.json`."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.records import Table
from rollscope.datasets.formats.prompts import role_of
from rollscope.datasets.profile.figures import Figures
from rollscope.datasets.profile.report import MAX_TABLE_ROWS, Report
from rollscope.datasets.read.files import StrPath, as_paths, display_name
from rollscope.datasets.read.lines import Progress
from rollscope.datasets.read.rows import BadLines, Json, Row, read_rows

EXAMPLES = "Number of examples"
_TOOLS = "Number of tools"
_WORDS = "Json-dumped number of words (proxy for token count)"
_TURNS = "Number of turns"
_TEMPERATURE = "Temperature"
_SHORT_NAMES = {_TOOLS: "num_tools", _WORDS: "num_words", _TURNS: "num_turns"}
_HEADINGS = {
    "Total # non-null values": "numbers",
    "Average": "mean",
    "Standard deviation": "std",
    "Min": "min",
    "Median": "median",
    "Max": "max",
    "total_count": "strings",
    "unique_count": "unique",
}


def aggregate_metrics(
    paths: StrPath | Iterable[StrPath],
    *,
    median: bool = False,
    bad_lines: BadLines | None = None,
    progress: Progress | None = None,
) -> Figures:
    """Summarise the requests and the top-level columns of task or rollout files.

    Args:
        paths: One file or several shards.
        median: Add each column's exact median, which keeps its distinct values in memory.
        bad_lines: Takes the lines that are skipped. Without it, a bad line raises `InputError`.
        progress: Called with each number of bytes read.
    """
    paths, aggregate = as_paths(paths), Aggregate(median=median)
    for path in paths:
        for _, row in read_rows(path, bad_lines, progress=progress):
            aggregate.add(row)
    if not aggregate.rows:
        skipped = bad_lines.describe() if bad_lines else ""
        raise InputError(f"No rows in {', '.join(map(display_name, paths))}. {skipped}".strip())
    return aggregate.metrics()


def metrics_table(metrics: Figures) -> Table:
    """Make a row for each column of `aggregate_metrics`' result that has any values."""
    columns = {
        name: figures for name, figures in metrics.items() if name != EXAMPLES and any(figures.values())
    }
    shown = [name for name in _HEADINGS if any(name in figures for figures in columns.values())]
    rows = tuple((name, *map(figures.get, shown)) for name, figures in columns.items())
    return Table(("column", *(_HEADINGS[name] for name in shown)), rows)


def metrics_report(metrics: Figures) -> Report:
    """Give the trackers the table, the number of rows, and the mean of each numeric column."""
    table = metrics_table(metrics)
    note = f"The first {MAX_TABLE_ROWS} of {len(table.rows):,} columns." * (len(table.rows) > MAX_TABLE_ROWS)
    table = Table(table.columns, table.rows[:MAX_TABLE_ROWS], note)
    report: Report = {"stats/examples": float(metrics[EXAMPLES]), "stats/columns": table}
    for name in (str(row[0]) for row in table.rows):
        if "Average" in metrics[name]:
            report[f"stats/{_SHORT_NAMES.get(name, name)}/mean"] = metrics[name]["Average"]
    return report


class Aggregate:
    """Keeps the metrics of the rows added so far."""

    def __init__(self, *, median: bool = False) -> None:
        self.rows = 0
        self._median = median
        self._request = {name: _Column(median) for name in (_TOOLS, _WORDS, _TURNS, _TEMPERATURE)}
        self._columns: dict[str, _Column] = {}

    def add(self, row: Row) -> None:
        self.rows += 1
        request = row.get("responses_create_params")
        if isinstance(request, dict):
            self._add_request(request)
        for key, value in row.items():
            if key in ("response", "responses_create_params"):
                continue
            for item in value if isinstance(value, list) else (value,):
                if isinstance(item, str | int | float):
                    if key not in self._columns:
                        self._columns[key] = _Column(self._median)
                    self._columns[key].add(item)

    def _add_request(self, request: Row) -> None:
        if isinstance(tools := request.get("tools"), list):
            self._request[_TOOLS].add(len(tools))
        self._request[_WORDS].add(_words(json.dumps(request).encode()))
        if turns := _user_turns(request.get("input")):
            self._request[_TURNS].add(turns)
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            self._request[_TEMPERATURE].add(float(request["temperature"]))

    def metrics(self) -> Figures:
        metrics = {EXAMPLES: self.rows} | {name: column.metrics() for name, column in self._request.items()}
        for name, column in self._columns.items():
            metrics[f"{name} (column)" if name in metrics else name] = column.metrics()
        return metrics


def _words(dumped: bytes) -> int:
    """Count the words without listing them. JSON has no white space but the blank, and none at its ends."""
    blank = np.frombuffer(dumped, np.uint8) == ord(" ")
    return 1 + int(np.count_nonzero(blank[1:] > blank[:-1]))


def _user_turns(request_input: Json) -> int:
    if isinstance(request_input, list):
        return sum(role_of(item) == "user" for item in request_input)
    return int(isinstance(request_input, str))


class _Column:
    """Keeps running statistics of numbers and of strings. A column that has both reports both."""

    def __init__(self, median: bool) -> None:
        self._count, self._total, self._mean, self._spread = 0, 0.0, 0.0, 0.0
        self._min, self._max = math.inf, -math.inf
        self._values: Counter[float] | None = Counter() if median else None
        self._strings = 0
        self._hashes: set[int] = set()  # not the strings themselves, which may be most of the file

    def add(self, value: str | float) -> None:
        if isinstance(value, str):
            self._strings += 1
            self._hashes.add(hash(value))
        elif abs(value) <= sys.float_info.max:  # false for NaN too
            value = float(value)
            self._count += 1
            self._total += value
            before, self._mean = self._mean, self._total / self._count
            self._spread += (value - before) * (value - self._mean)
            self._min, self._max = min(self._min, value), max(self._max, value)
            if self._values is not None:
                self._values[value] += 1

    def metrics(self) -> dict[str, float]:
        strings = {"unique_count": len(self._hashes), "total_count": self._strings} if self._strings else {}
        if strings and not self._count:
            return {**strings}
        figures = {"Average": self._mean, "Min": self._min, "Max": self._max}
        if self._values is not None:
            figures["Median"] = _median(self._values) if self._count else 0.0
        figures["Standard deviation"] = math.sqrt(max(self._spread, 0) / max(self._count - 1, 1))
        rounded = {name: _round(value) if self._count else 0.0 for name, value in figures.items()}
        return {"Total # non-null values": self._count, **rounded, **strings}


def _median(counts: Counter[float]) -> float:
    values = sorted(counts)
    ranks = np.cumsum([counts[value] for value in values])
    low, high = np.searchsorted(ranks, [(ranks[-1] - 1) // 2, ranks[-1] // 2], side="right")
    return (values[low] + values[high]) / 2


def _round(value: float) -> float:
    return round(value, 2 if abs(value) >= 1 else 3)
