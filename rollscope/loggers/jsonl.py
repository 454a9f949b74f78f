"""Write and read `metrics.jsonl`: one record a line, as strict JSON. docs/formats.md has the format."""

import io
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypedDict, TypeVar

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Alarm, Cell, CheckState, Histogram, Media, Record, StageState, Table
from rollscope.core.settings import plain
from rollscope.loggers.files import AppendFile, Claim, already_holds_a_run, local_path, make_writable

FORMAT = 1
_LINE_OPENING = '{"format":'

Opener = Callable[[Path], io.BufferedReader]


class Start(msgspec.Struct):
    """What a logger stores of its `RunInfo`."""

    config: dict[str, object] = {}
    total_steps: float | None = None
    id: str | int = ""
    resume_step: int | None = None


class ScalarLine(msgspec.Struct, omit_defaults=True):
    """The fields of a line that curves are made from. Decoding passes over the others, which is faster."""

    format: int
    step: int
    run: int
    num_runs: int
    scalars: dict[str, float]
    alarms: list[Alarm] = []
    group: str = ""
    seed: int | None = None
    settings: dict[str, object] = {}
    time: float = math.nan
    start: Start | None = None


class _StoredTable(msgspec.Struct):
    """A table on disk. The writer does not check a user's table, so the reader takes what it can."""

    columns: list[Any] | str
    rows: list[list[Any]]
    note: Any

    @classmethod
    def of(cls, table: Table) -> Self:
        return cls(list(table.columns), [list(map(_stored_cell, row)) for row in table.rows], table.note)

    def table(self) -> Table:
        rows = tuple(tuple(map(_loaded_cell, row)) for row in self.rows)
        return Table(tuple(self.columns), rows, self.note)


class Line(ScalarLine):
    """All the fields of a line."""

    histograms: dict[str, Histogram] = {}
    tables: dict[str, _StoredTable] = {}
    media: dict[str, Media] = {}
    checks: list[CheckState] = []
    stages: list[StageState] = []

    @classmethod
    def of(cls, record: Record, start: Start | None) -> Self:
        line = cls(FORMAT, **_fields_of(record), time=round(time.time(), 3), start=start)
        scalars: Mapping[str, float | str] = record.scalars
        if not math.isfinite(sum(record.scalars.values())):
            scalars = {key: x if math.isfinite(x) else _spelled(x) for key, x in record.scalars.items()}
        tables = {key: _StoredTable.of(table) for key, table in record.tables.items()}
        return msgspec.structs.replace(line, scalars=scalars, tables=tables, settings=plain(record.settings))

    def record(self) -> Record:
        record = Record(**_fields_of(self))
        record.tables = {key: stored.table() for key, stored in self.tables.items()}
        return record


def _fields_of(source: Record | Line) -> dict[str, Any]:
    return {name: getattr(source, name) for name in Record.__dataclass_fields__}


def _spelled(nonfinite: float) -> str:
    return json.dumps(float(nonfinite))  # NaN, Infinity or -Infinity


def _stored_cell(cell: Cell) -> Cell | dict[str, str]:
    # A bare "NaN" would read back as text.
    return {"float": _spelled(cell)} if isinstance(cell, float) and not math.isfinite(cell) else cell


def _loaded_cell(cell: Cell) -> Cell:
    match cell:
        case {"float": "NaN" | "Infinity" | "-Infinity" as text}:
            return float(text)
    return cell


class JsonlLogger(Logger):
    """Appends each record to a file as one line of JSON. `read_jsonl` gives the records back."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path)
        self._file: AppendFile | None = None
        self._opened = ExitStack()

    def start(self, info: RunInfo) -> None:
        # This rides on the first record, so that every line is a record and an idle start changes nothing.
        self._start: Start | None = Start(**plain(vars(info)))
        make_writable(self._path.parent)
        with ExitStack() as opened:
            try:
                self._path.open("ab").close()
                opened.callback(Claim(self._path).release)
            except OSError as error:
                reason = f"{error.strerror}. Choose another file."
                raise InputError(f"Cannot write to {self._path}: {reason}") from None
            file = opened.enter_context(closing(AppendFile(self._path)))
            if file.size and info.resume_step is None:
                raise already_holds_a_run(self._path)
            self._line_break = b"\n" if file.ends_in_mid_line() else b""
            self._file, self._opened = file, opened.pop_all()

    def write(self, record: Record) -> None:
        if self._file is None:
            raise RuntimeError("JsonlLogger.write needs start first.")
        line = Line.of(record, self._start)
        try:
            encoded = msgspec.json.encode(line, enc_hook=plain)
        except UnicodeEncodeError:  # a lone surrogate, which only an escape can hold
            encoded = json.dumps(msgspec.to_builtins(line, enc_hook=plain), separators=(",", ":")).encode()
        self._file.append(self._line_break + encoded + b"\n")
        self._start, self._line_break = None, b""

    def flush(self) -> None:
        if self._file is not None:
            self._file.sync()

    def close(self) -> None:
        self._file = None
        self._opened.close()


AnyLine = TypeVar("AnyLine", bound=ScalarLine)


@dataclass
class StoredRun(Generic[AnyLine]):
    """The lines of one run, with its first start in the file and its latest."""

    first: Start
    latest: Start
    lines: list[AnyLine]


def read_jsonl(path: str | os.PathLike[str]) -> list[Record]:
    """Return the records that `JsonlLogger` wrote, without those that a resume made void.

    A line that a crash cut off is skipped. Any other damage is an error that names the line.
    """
    runs = read_runs(Path(path).expanduser(), Line, lambda path: path.open("rb"))
    return [line.record() for run in runs for line in run.lines]


def read_runs(
    path: Path, line_type: type[AnyLine], opener: Opener, keys: Sequence[str] | None = None
) -> list[StoredRun[AnyLine]]:
    """Return the runs in a file. It has several if files were joined.

    Args:
        keys: The only scalars that are needed. msgspec passes over the others without making objects of them.
    """
    decoded: type[Any] = line_type
    if keys is not None and all(map(str.isascii, keys)):  # msgspec would not find the other keys
        scalars = TypedDict("scalars", dict.fromkeys(keys, float), total=False)  # type: ignore[misc]
        decoded = msgspec.defstruct("Line", [("scalars", scalars)], bases=(line_type,))
    decoder = msgspec.json.Decoder(decoded, strict=False)  # so that "NaN" is a number
    runs: list[StoredRun[AnyLine]] = []
    for line in _whole_lines(path, opener, lambda text: _decoded(text, decoder, line_type)):
        if line.start or not runs:
            run = _started(line.start or Start(), runs)
        run.lines.append(line)
    return runs


def _started(start: Start, runs: list[StoredRun[AnyLine]]) -> StoredRun[AnyLine]:
    """Return the run that a start continues, without the lines that it voids, or else add a new run."""
    run = next((run for run in reversed(runs) if run.latest.id == start.id), None)
    # A loop may resume without giving the id, and a job without a checkpoint starts afresh under a new one.
    if run is None and runs and (start.resume_step or start.config == runs[-1].latest.config):
        run = runs[-1]
    if run is None or start.resume_step is None:
        runs.append(StoredRun(start, start, []))
        return runs[-1]
    run.latest, run.lines = start, [line for line in run.lines if line.step <= start.resume_step]
    return run


def _whole_lines(path: Path, opener: Opener, decode: Callable[[str], AnyLine]) -> Iterator[AnyLine]:
    """Yield the decoded lines. A crash can cut off only the last line, or the last before a resume."""
    cut_off: InputError | None = None
    for number, text in enumerate(_text_lines(path, opener), start=1):
        if not (text := text.strip("\ufeff\0\x1a \t\r\n")):
            continue
        try:
            line = decode(text)
        except (ValueError, RecursionError) as error:
            cause = error if isinstance(error, InputError) else f"not one record of JSON: {error}"
            cut_off = cut_off or InputError(f"{path}, line {number}: {cause}.")
            if _is_cut_off(text, error):
                continue
            raise cut_off from None
        if cut_off and not line.start:
            raise cut_off
        cut_off = None
        yield line


def _decoded(text: str, decoder: msgspec.json.Decoder[AnyLine], line_type: type[AnyLine]) -> AnyLine:
    try:
        if (line := decoder.decode(text)).format <= FORMAT:
            return line
    except msgspec.DecodeError:
        pass
    fields = json.loads(text)  # this parser takes lone surrogates, and says where a line is damaged
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int:
        raise InputError("not a rollscope record, as it has no format number")
    if version > FORMAT:
        raise InputError(f"format {version} needs a newer rollscope")
    if isinstance(scalars := fields.get("scalars"), dict):  # msgspec does not take a boolean for a number
        scalars.update({key: float(value) for key, value in scalars.items() if isinstance(value, bool)})
    try:
        return msgspec.convert(fields, line_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"not a valid record: {error}") from None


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
