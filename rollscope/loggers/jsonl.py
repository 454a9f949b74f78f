"""One record a line, as strict JSON. docs/loggers.md specifies the format."""

import base64
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Alarm, Cell, CheckState, Histogram, Record, Table, Video
from rollscope.loggers.config import plain
from rollscope.loggers.files import AppendFile, Claim, already_holds_a_run, local_path, make_writable

FORMAT = 1
_LINE_OPENING = '{"format":'


class JsonlLogger(Logger):
    """Appends each record to a file as one line of JSON. `read_jsonl` gives the records back."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path)
        self._file: AppendFile | None = None

    def start(self, info: RunInfo) -> None:
        # These ride on the first record, so that every line is a record and an idle start changes nothing.
        self._start: dict[str, object] | None = plain(vars(info))
        make_writable(self._path.parent)
        try:
            self._path.open("ab").close()
            claim = Claim(self._path)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._path}: {error.strerror}. Choose another file."
            ) from None
        file = AppendFile(self._path)
        if file.size and info.resume_step is None:
            file.close()
            claim.release()
            raise already_holds_a_run(self._path)
        self._line_break = b"\n" if file.size and _ends_in_mid_line(self._path) else b""
        self._file, self._claim = file, claim

    def write(self, record: Record) -> None:
        if self._file is None:
            raise RuntimeError("JsonlLogger.write needs start first.")
        line = _line_of(record)
        if self._start is not None:
            line["start"] = self._start
        self._file.append(self._line_break + _encode(line) + b"\n")
        self._start, self._line_break = None, b""

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            self._claim.release()
            file.close()


def read_jsonl(path: str | os.PathLike[str]) -> list[Record]:
    """The records that `JsonlLogger` wrote, without those that a resume made void.

    A line that a crash cut off is skipped. Any other damage is an error that names the line.
    """
    return read_with_config(Path(path).expanduser())[0]


def read_with_config(path: Path) -> tuple[list[Record], dict[str, Any]]:
    """As `read_jsonl`, with the hyperparameters of the latest start."""
    records: list[Record] = []
    config: dict[str, Any] = {}
    for number, line in _whole_lines(path):
        version = line.get("format") if isinstance(line, dict) else None
        if type(version) is not int:
            raise InputError(f"{path}, line {number}: not a rollscope record, as it has no format number.")
        if version > FORMAT:
            raise InputError(f"{path}, line {number}: format {version} needs a newer rollscope.")
        try:
            start = line.get("start", {})
            config = start["config"] if isinstance(start.get("config"), dict) else config
            if (resume_step := start.get("resume_step")) is not None:
                records = [record for record in records if record.step <= resume_step]
            records.append(_record_of(line))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}: not a valid record: {reason}.") from None
    return records, config


def _ends_in_mid_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _encode(line: dict[str, object]) -> bytes:
    try:
        return msgspec.json.encode(line, enc_hook=plain)
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can hold
        return json.dumps(line, default=plain, separators=(",", ":")).encode()


def _line_of(record: Record) -> dict[str, object]:
    scalars: Mapping[str, float | str] = record.scalars
    if not math.isfinite(sum(record.scalars.values())):
        scalars = {
            key: value if math.isfinite(value) else _spelled(value) for key, value in record.scalars.items()
        }
    optional = {
        "histograms": record.histograms,
        "tables": {
            key: {**vars(table), "rows": [[_cell_to_json(cell) for cell in row] for row in table.rows]}
            for key, table in record.tables.items()
        },
        "media": {
            key: media
            if isinstance(media, str)
            else {**vars(media), "gif": base64.b64encode(media.gif).decode()}
            for key, media in record.media.items()
        },
        "alarms": record.alarms,
        "checks": record.checks,
        "group": record.group,
        "settings": plain(record.settings),
    }
    line: dict[str, object] = {
        "format": FORMAT,
        "step": record.step,
        "run": record.run,
        "num_runs": record.num_runs,
    }
    if record.seed is not None:
        line["seed"] = record.seed
    return {**line, "scalars": scalars, **{name: part for name, part in optional.items() if part}}


def _record_of(line: dict[str, Any]) -> Record:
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
        group=msgspec.convert(line.get("group", ""), str),
        seed=msgspec.convert(line.get("seed"), int | None),
        settings=msgspec.convert(line.get("settings", {}), dict[str, Any]),
    )


def _spelled(nonfinite: float) -> str:
    return json.dumps(float(nonfinite))  # NaN, Infinity or -Infinity


def _cell_to_json(cell: Cell) -> Cell | dict[str, str]:
    # A bare "NaN" would read back as text.
    return {"float": _spelled(cell)} if isinstance(cell, float) and not math.isfinite(cell) else cell


def _table_of(table: dict[str, Any]) -> Table:
    rows = (
        tuple(float(cell["float"]) if isinstance(cell, dict) else cell for cell in row)
        for row in table["rows"]
    )
    return Table(tuple(table["columns"]), tuple(rows), table["note"])


def _whole_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Numbered, parsed lines. A crash can cut off only the last line, or the last before a resume."""
    cut_off: InputError | None = None
    for number, text in enumerate(_text_lines(path), start=1):
        if not (text := text.strip("\ufeff\0\x1a \t\r\n")):
            continue
        try:
            line = json.loads(text)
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


def _is_cut_off(text: str, error: Exception) -> bool:
    """Whether the text begins as our lines do, and only its end is missing."""
    if not isinstance(error, json.JSONDecodeError) or not text.startswith(_LINE_OPENING[: len(text)]):
        return False
    return error.msg.startswith("Unterminated") or (
        error.msg != "Extra data" and "}" not in text[error.pos :]
    )


def _text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="replace") as lines:  # a cut can split a character
            yield from lines
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
