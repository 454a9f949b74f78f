"""Reads what `JsonlLogger` wrote. docs/loggers.md specifies the format."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.records import Alarm, CheckState, Histogram, Record, StageState, Table, Video

FORMAT = 1
_LINE_OPENING = '{"format":'


class _AtAStep(Protocol):
    @property
    def step(self) -> int: ...


Line = TypeVar("Line", bound=_AtAStep)


def read_jsonl(path: str | os.PathLike[str]) -> list[Record]:
    """The records that `JsonlLogger` wrote, without those that a resume made void.

    A line that a crash cut off is skipped. Any other damage is an error that names the line.
    """
    return read_with_config(Path(path).expanduser(), record_of)[0]


def read_with_config(
    path: Path, convert: Callable[[dict[str, Any]], Line], shape: Any = Any
) -> tuple[list[Line], dict[str, Any]]:
    """As `read_jsonl`, with the hyperparameters of the latest start.

    Args:
        convert: Makes what is kept of each parsed line.
        shape: The type of a line for msgspec, which skips the fields that it lacks.
    """
    records: list[Line] = []
    config: dict[str, Any] = {}
    for number, line in _whole_lines(path, shape):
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
            records.append(convert(line))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{path}, line {number}: not a valid record: {reason}.") from None
    return records, config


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


def _whole_lines(path: Path, shape: Any) -> Iterator[tuple[int, Any]]:
    """Numbered, parsed lines. A crash can cut off only the last line, or the last before a resume."""
    cut_off: InputError | None = None
    decoder = msgspec.json.Decoder(shape, strict=False)
    for number, text in enumerate(_text_lines(path), start=1):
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
