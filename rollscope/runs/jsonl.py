"""Read the runs in a `metrics.jsonl` as curves."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from rollscope.core.records import SUMMARY_RUN, Record, seed_of
from rollscope.core.settings import flattened
from rollscope.loggers.jsonl import Opener, ScalarLine, read_runs
from rollscope.runs.run import Curve, Run, is_wanted, joined, seconds_of_training


class _PackedLine(ScalarLine):
    """Packs its scalars as soon as it is decoded, since a Python float takes four times the memory."""

    keys: tuple[str, ...] = ()
    packed: bytes = b""

    def __post_init__(self) -> None:
        self.keys = _interned(tuple(self.scalars))
        self.packed = struct.pack(f"{len(self.keys)}d", *self.scalars.values())
        self.scalars.clear()


@lru_cache(1024)
def _interned(keys: tuple[str, ...]) -> tuple[str, ...]:
    """Return one tuple for all the lines that have these keys."""
    return keys


def runs_in_jsonl(file: Path, source: str, wanted: Sequence[str] | None, opener: Opener) -> Iterator[Run]:
    has_patterns = any(set(key) & set("*?[") for key in wanted or ())
    stored_runs = read_runs(file, _PackedLine, opener, None if has_patterns else wanted)
    for number, stored in enumerate(stored_runs, start=1):
        by_seed, starts = defaultdict(list), 0
        for line in stored.lines:
            starts += line.start is not None
            if line.run != SUMMARY_RUN:
                by_seed[line.group, line.run, line.num_runs].append((line, line.step, line.time, starts))
        for rows in by_seed.values():
            lines, *columns = zip(*rows, strict=True)
            (steps, times, sessions), last = map(np.array, columns), lines[-1]
            yield Run(
                source + f"#{number}" * (len(stored_runs) > 1),
                str(stored.latest.id),
                dict(flattened(stored.latest.config, ".")) | dict(flattened(last.settings, ".")),
                _curves(lines, steps, wanted),
                joined([Curve(steps, seconds_of_training(times, sessions))]),
                last.group,
                seed_of(Record(0, run=last.run, num_runs=last.num_runs, group=last.group, seed=last.seed)),
                resume_step=stored.first.resume_step,
                total_steps=stored.latest.total_steps,
                alarms={each.name: (line.step, each.message) for line in lines[::-1] for each in line.alarms},
            )


def _curves(
    lines: Sequence[_PackedLine], steps: np.ndarray, wanted: Sequence[str] | None
) -> dict[str, Curve]:
    by_keys, pieces = defaultdict(list), defaultdict(list)
    for index, line in enumerate(lines):
        by_keys[id(line.keys)].append(index)  # hashing the keys of every line again would be slow
    for indexes in map(np.array, by_keys.values()):
        values = np.frombuffer(b"".join(lines[index].packed for index in indexes)).reshape(len(indexes), -1)
        for key, column in zip(lines[indexes[0]].keys, values.T, strict=True):
            if is_wanted(key, wanted):
                pieces[key].append(Curve(indexes, column))
    in_order_of_writing = {key: joined(own) for key, own in pieces.items()}
    return {key: joined([Curve(steps[at], values)]) for key, (at, values) in in_order_of_writing.items()}
