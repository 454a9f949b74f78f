"""Read the runs in a `metrics.jsonl` as curves."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np

from rollscope.core.records import SUMMARY_RUN, Alarm
from rollscope.core.settings import flattened
from rollscope.loggers.jsonl_reader import Opener, read_runs
from rollscope.runs.run import Curve, Run, is_wanted, joined, seconds_of_training


class _Fields(msgspec.Struct):
    step: int
    run: int
    num_runs: int
    group: str = ""
    seed: int | None = None
    settings: dict[str, Any] = {}
    time: float = math.nan
    alarms: list[Alarm] = []
    start: object = None


class _Row(NamedTuple):
    """The values are packed, since a Python float takes four times the memory."""

    step: int
    fields: _Fields
    keys: tuple[str, ...]
    packed: bytes


def runs_in_jsonl(file: Path, source: str, wanted: Sequence[str] | None, opener: Opener) -> Iterator[Run]:
    layouts: dict[tuple[str, ...], tuple[str, ...]] = {}
    starts = 0

    def row_of(line: dict[str, Any]) -> _Row:
        nonlocal starts
        fields, scalars = msgspec.convert(line, _Fields, strict=False), line["scalars"]
        fields.start = starts = starts + (fields.start is not None)
        keys = layouts.setdefault(names := tuple(scalars), names)
        try:
            return _Row(fields.step, fields, keys, struct.pack(f"{len(keys)}d", *scalars.values()))
        except struct.error:  # "NaN" is still text in a line that msgspec could not parse
            return _Row(fields.step, fields, keys, np.array([*map(float, scalars.values())]).tobytes())

    stored_runs = read_runs(file, row_of, _shape_of_a_line(wanted), opener)
    for number, stored in enumerate(stored_runs, start=1):
        by_run = defaultdict(list)
        for row in stored.lines:
            if row.fields.run != SUMMARY_RUN:
                by_run[row.fields.group, row.fields.run, row.fields.num_runs].append(row)
        for rows in by_run.values():
            last = rows[-1].fields
            yield Run(
                source + f"#{number}" * (len(stored_runs) > 1),
                str(stored.latest.id),
                dict(flattened(stored.latest.config, ".")) | dict(flattened(last.settings, ".")),
                _curves(rows, wanted),
                _clock(rows),
                last.group,
                None
                if last.num_runs == 1
                else last.seed
                if last.group or last.seed is not None
                else last.run,
                resume_step=stored.first.resume_step,
                total_steps=stored.latest.total_steps,
                alarms={
                    each.name: (row.step, each.message) for row in rows[::-1] for each in row.fields.alarms
                },
            )


def _curves(rows: list[_Row], wanted: Sequence[str] | None) -> dict[str, Curve]:
    by_layout = defaultdict(list)
    for place, row in enumerate(rows):
        by_layout[id(row.keys)].append(place)  # hashing the keys of every row would be slow
    pieces = defaultdict(list)
    for places in by_layout.values():
        values = np.frombuffer(b"".join(rows[place].packed for place in places)).reshape(len(places), -1)
        at = np.array(places)
        for key, column in zip(rows[places[0]].keys, values.T, strict=True):
            if is_wanted(key, wanted):
                pieces[key].append(Curve(at, column))
    steps = np.array([row.step for row in rows])
    in_order_of_writing = {key: joined(own) for key, own in pieces.items()}
    return {key: joined([Curve(steps[at], values)]) for key, (at, values) in in_order_of_writing.items()}


def _clock(rows: list[_Row]) -> Curve:
    times, starts = np.array([(row.fields.time, row.fields.start) for row in rows]).T
    seconds = seconds_of_training(times, np.diff(starts, prepend=0) > 0)
    return joined([Curve(np.array([row.step for row in rows]), seconds)])


def _shape_of_a_line(wanted: Sequence[str] | None) -> Any:
    """Given the keys, msgspec passes over the other values without making objects of them."""
    typed_dict: Any = TypedDict
    scalars: Any = dict[str, float]
    if wanted is not None and not any(set(key) & set("*?[") for key in wanted):
        scalars = typed_dict("Scalars", dict.fromkeys(wanted, float), total=False)
    fields = dict.fromkeys(("format", *_Fields.__struct_fields__), Any)
    return typed_dict("Line", {**fields, "scalars": scalars}, total=False)
