"""Find rows again after a scan, without holding them in memory."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import IO

from rollscope.core.errors import InputError
from rollscope.datasets.read.files import FileChangedError, Stamp, display_name
from rollscope.datasets.read.lines import MAX_LINE_BYTES, Place, RowError
from rollscope.datasets.read.rows import ParseFloat, Row, parse_row, strip_line


class RowStore:
    """Numbers rows, and keeps an offset for those of a plain file and a temporary copy of the others."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[Path, Stamp]] = {}
        self._file_of: list[str] = []
        self._offset_of = array("q")
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._offset_of)

    def keep(self, path: str, place: Place) -> None:
        if isinstance(place, bytes):
            with self._lock:
                offset = self._copies.seek(0, 2)
                self._copies.write(place.rstrip(b"\n") + b"\n")
        elif path not in self._files:
            self._files[path] = Path(path).absolute(), Stamp.of(path)
        self._file_of.append(path)
        self._offset_of.append(offset if isinstance(place, bytes) else place)

    def file_name(self, number: int) -> str:
        return display_name(self._file_of[number])

    def row(self, number: int) -> Row:
        return full_row(self.line(number))

    def line(self, number: int) -> bytes:
        return strip_line(self.lines([number])[0])

    def lines(self, numbers: Iterable[int]) -> list[bytes]:
        """Read these rows' lines. Raises `FileChangedError` if their file has done more than grow."""
        lines = []
        for name, run in groupby(numbers, self._file_of.__getitem__):
            offsets = [self._offset_of[number] for number in run]
            if name in self._files:
                lines += self._lines_of(name, offsets)
            else:
                with self._lock:
                    lines += [_line_at(self._copies, offset) for offset in offsets]
        return lines

    def _lines_of(self, name: str, offsets: list[int]) -> list[bytes]:
        path, stamp = self._files[name]
        try:
            if (change := stamp.change(path)) in ("rewritten", "gone"):
                raise FileChangedError(name)
            if change == "grown":  # a collector is still appending, which leaves the offsets true
                self._files[name] = path, Stamp.of(path)
            with path.open("rb", buffering=2**13 if len(offsets) == 1 else 2**18) as file:
                return [_line_at(file, offset) for offset in offsets]
        except OSError as error:
            raise InputError(f"Cannot read {name} again: {error.strerror}.") from None

    @cached_property
    def _copies(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def row_at(path: str, place: Place) -> Row:
    """Parse the row of a rollout that has just been scanned."""
    if isinstance(place, bytes):
        return full_row(place)
    with Path(path).open("rb") as file:
        return full_row(_line_at(file, place))


def full_row(line: bytes, parse_float: ParseFloat = None) -> Row:
    """Parse a line. A flaw in a part that the scan stepped over gives `{"unreadable": reason}`."""
    try:
        return parse_row(line.decode(errors="replace").encode(), parse_float) or {}
    except RowError as error:
        return {"unreadable": str(error)}


def _line_at(file: IO[bytes], offset: int) -> bytes:
    file.seek(offset)
    return file.readline(MAX_LINE_BYTES)
