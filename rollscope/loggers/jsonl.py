"""One record a line, as strict JSON. docs/formats.md specifies the format."""

import base64
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.logger import Logger, RunInfo
from rollscope.core.records import Cell, Record
from rollscope.core.settings import plain
from rollscope.loggers.files import AppendFile, Claim, already_holds_a_run, local_path, make_writable
from rollscope.loggers.jsonl_reader import FORMAT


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
        line["time"] = round(time.time(), 3)
        if self._start is not None:
            line["start"] = self._start
        self._file.append(self._line_break + _encode(line) + b"\n")
        self._start, self._line_break = None, b""

    def flush(self) -> None:
        if self._file is not None:
            self._file.sync()

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            self._claim.release()
            file.close()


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
        "stages": record.stages,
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


def _spelled(nonfinite: float) -> str:
    return json.dumps(float(nonfinite))  # NaN, Infinity or -Infinity


def _cell_to_json(cell: Cell) -> Cell | dict[str, str]:
    # A bare "NaN" would read back as text.
    return {"float": _spelled(cell)} if isinstance(cell, float) and not math.isfinite(cell) else cell
