"""Find rows again after a scan, without holding them in memory."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import IO

from rollscope.core.errors import InputError
from rollscope.datasets.read.files import FileChangedError, Stamp
from rollscope.datasets.read.lines import MAX_LINE_BYTES, RowError
from rollscope.datasets.read.rows import ParseFloat, Row, parse_row, strip_line

_SPOOLED = -1


class RowStore:
    """Numbered rows: an offset for those of a plain file, a copy in a temporary file for the others."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._stamps: list[tuple[str, Path, Stamp]] = []
        self._file_of, self._offset_of = array("i"), array("q")
        self._spool: IO[bytes] | None = None
        self._spool_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._offset_of)

    def keep(self, path: str, place: int | bytes) -> int:
        """Remember the row at an offset of `path`, or the given line, and return its number."""
        if isinstance(place, bytes):
            file, offset = _SPOOLED, self._copy(place)
        else:
            if path not in self._files:
                self._files[path] = len(self._stamps)
                self._stamps.append((path, Path(path).absolute(), Stamp.of(Path(path))))
            file, offset = self._files[path], place
        self._file_of.append(file)
        self._offset_of.append(offset)
        return len(self._offset_of) - 1

    def line(self, number: int) -> bytes:
        with self._opened(self._file_of[number]) as stream:
            stream.seek(self._offset_of[number])
            return strip_line(stream.readline(MAX_LINE_BYTES))

    def row(self, number: int) -> Row:
        return full_row(self.line(number))

    def blocks(self, numbers: range) -> Iterator[tuple[bytes, dict[int, int]]]:
        """Yield rows in few reads: a stretch of each of their files, and where in it each row starts."""
        for file, run in groupby(numbers, self._file_of.__getitem__):
            offsets = {number: self._offset_of[number] for number in run}
            first, last = min(offsets.values()), max(offsets.values())
            with self._opened(file) as stream:
                stream.seek(last)
                end = last + len(stream.readline(MAX_LINE_BYTES))
                stream.seek(first)
                block = stream.read(end - first)
            yield block, {number: offset - first for number, offset in offsets.items()}

    @contextmanager
    def _opened(self, file: int) -> Iterator[IO[bytes]]:
        if file == _SPOOLED:
            assert self._spool
            with self._spool_lock:
                yield self._spool
            return
        name, path, stamp = self._stamps[file]
        try:
            if (change := stamp.change(path)) in ("rewritten", "gone"):
                raise FileChangedError(name)
            if change == "grown":  # a collector is still appending, which leaves the offsets true
                self._stamps[file] = name, path, Stamp.of(path)
            with path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise InputError(f"Cannot read {name} again: {error.strerror}.") from None

    def _copy(self, line: bytes) -> int:
        with self._spool_lock:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
            offset = self._spool.seek(0, 2)
            self._spool.write(line.rstrip(b"\n") + b"\n")
            return offset


def line_at(path: str, place: int | bytes) -> bytes:
    """Read the line of a rollout that has just been scanned."""
    if isinstance(place, bytes):
        return place
    with Path(path).open("rb") as stream:
        stream.seek(place)
        return stream.readline(MAX_LINE_BYTES)


def full_row(line: bytes, parse_float: ParseFloat = None) -> Row:
    """Parse a line. A flaw in a part that the scan stepped over gives `{"unreadable": reason}`."""
    try:
        return parse_row(line.decode(errors="replace").encode(), parse_float) or {}
    except RowError as error:
        return {"unreadable": str(error)}
