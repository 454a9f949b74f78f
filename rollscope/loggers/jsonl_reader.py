"""Read what `JsonlLogger` wrote. docs/formats.md specifies the format."""

import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.records import Alarm, CheckState, Histogram, Record, StageState, Table, Video

FORMAT = 1
_LINE_OPENING = '{"format":'

Opener = Callable[[Path], io.BufferedReader]


class _AtAStep(Protocol):
    @property
    def step(self) -> int: ...


Line = TypeVar("Line", bound=_AtAStep)


class Start(msgspec.Struct):
    """What a logger stores of its `RunInfo`."""

    config: dict[str, Any] = {}
    total_steps: float | None = None
    id: str | int = ""
    resume_step: int | None = None


@dataclass
class StoredRun(Generic[Line]):
    """The lines of one run, with its first start in the file and its latest."""

    first: Start
    latest: Start
    lines: list[Line] = field(default_factory=list)


def read_jsonl(path: str | os.PathLike[str]) -> list[Record]:
    """Return the records that `JsonlLogger` wrote, without those that a resume made void.

    A line that a crash cut off is skipped. Any other damage is an error that names the line.
    """
    return [record for run in read_runs(Path(path).expanduser(), record_of) for record in run.lines]


def read_runs(
    path: Path,
    convert: Callable[[dict[str, Any]], Line],
    shape: Any = Any,
    opener: Opener = lambda path: path.open("rb"),
) -> list[StoredRun[Line]]:
    """Return the runs in a file. It has several if files were joined.

    Args:
        convert: Makes what is kept of each parsed line.
        shape: The type of a line for msgspec, which skips the fields that it lacks.
    """
    runs: list[StoredRun[Line]] = []
    for number, line in _whole_lines(path, shape, opener):
        version = line.get("format") if isinstance(line, dict) else None
        if type(version) is not int:
            raise InputError(f"{path}, line {number}: not a rollscope record, as it has no format number.")
        if version > FORMAT:
            raise InputError(f"{path}, line {number}: format {version} needs a newer rollscope.")
        try:
            if "start" in line or not runs:
                run = _started(msgspec.convert(line.get("start", {}), Start, strict=False), runs)
            run.lines.append(convert(line))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}: not a valid record: {reason}.") from None
    return runs


def _started(start: Start, runs: list[StoredRun[Line]]) -> StoredRun[Line]:
    """Return the run that a start continues, without the lines that it voids, or else add a new run."""
    run = next((run for run in reversed(runs) if run.latest.id == start.id), None)
    # A loop may resume without giving the id, and a job without a checkpoint starts afresh under a new one.
    if run is None and runs and (start.resume_step or start.config == runs[-1].latest.config):
        run = runs[-1]
    if run is None or start.resume_step is None:
        runs.append(StoredRun(start, start))
        return runs[-1]
    run.latest, run.lines = start, [line for line in run.lines if line.step <= start.resume_step]
    return run


def record_of(line: dict[str, Any]) -> Record:
    return Record(
        step=msgspec.convert(line["step"], int, strict=False),
        run=msgspec.convert(line["run"], int, strict=False),
        num_runs=msgspec.convert(line["num_runs"], int, strict=False),
        scalars={key: float(value) for key, value in line["scalars"].items()},
        histograms={
            key: msgspec.convert(value, Histogram) for key, value in line.get("histograms", {}).items()
        },
        tables={key: _table_of(table) for key, table in line.get("tables", {}).items()},
        media={
            key: media if isinstance(media, str) else msgspec.convert(media, Video)
            for key, media in line.get("media", {}).items()
        },
        alarms=msgspec.convert(line.get("alarms", []), list[Alarm]),
        checks=msgspec.convert(line.get("checks", []), list[CheckState]),
        stages=msgspec.convert(line.get("stages", []), list[StageState]),
        group=msgspec.convert(line.get("group", ""), str),
        seed=msgspec.convert(line.get("seed"), int | None),
        settings=msgspec.convert(line.get("settings", {}), dict[str, Any]),
    )


def _table_of(table: dict[str, Any]) -> Table:
    rows = (
        tuple(float(cell["float"]) if isinstance(cell, dict) else cell for cell in row)
        for row in table["rows"]
    )
    return Table(tuple(table["columns"]), tuple(rows), table["note"])


def _whole_lines(path: Path, shape: Any, opener: Opener) -> Iterator[tuple[int, Any]]:
    """Yield numbered, parsed lines. A crash can cut off only the last line, or the last before a resume."""
    cut_off: InputError | None = None
    decoder = msgspec.json.Decoder(shape, strict=False)
    for number, text in enumerate(_text_lines(path, opener), start=1):
        if not (text := text.strip("\ufeff\0\x1a \t\r\n")):
            continue
        try:
            line = _decoded(text, decoder)
        except (ValueError, RecursionError) as error:
            damage = InputError(f"{path}, line {number}: not one record of JSON: {error}.")
            if not _is_cut_off(text, error):
                raise cut_off or damage from None
            cut_off = cut_off or damage
            continue
        if cut_off and not (isinstance(line, dict) and "start" in line):
            raise cut_off
        cut_off = None
        yield number, line


def _decoded(text: str, decoder: msgspec.json.Decoder) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError:  # this parser takes lone surrogates, and says where a line is damaged
        return json.loads(text)


def _is_cut_off(text: str, error: Exception) -> bool:
    """Tell whether the text begins as our lines do, and only its end is missing."""
    if not isinstance(error, json.JSONDecodeError) or not text.startswith(_LINE_OPENING[: len(text)]):
        return False
    return error.msg.startswith("Unterminated") or (
        error.msg != "Extra data" and "}" not in text[error.pos :]
    )


def _text_lines(path: Path, opener: Opener) -> Iterator[str]:
    try:
        with opener(path) as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield from io.TextIOWrapper(file, encoding, errors="replace")  # a cut can split a character
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
