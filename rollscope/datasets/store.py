"""Find rows again after a scan, without holding them in memory."""

import tempfile
import threading
import weakref
from array import array
from pathlib import Path
from typing import IO

from rollscope.core.errors import InputError
from rollscope.datasets.rows import Row, parse_row, strip_line
from rollscope.datasets.sources import MAX_LINE_BYTES, RowError

_SPOOLED = -1


class RowStore:
    """Numbered rows: an offset for those of a plain file, a copy in a temporary file for the others."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._stamps: list[tuple[str, Path, tuple[int, int, int]]] = []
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
                self._stamps.append((path, Path(path).absolute(), _stamp(Path(path))))
            file, offset = self._files[path], place
        self._file_of.append(file)
        self._offset_of.append(offset)
        return len(self._offset_of) - 1

    def line(self, number: int) -> bytes:
        file, offset = self._file_of[number], self._offset_of[number]
        if file == _SPOOLED:
            assert self._spool
            with self._spool_lock:
                self._spool.seek(offset)
                return strip_line(self._spool.readline())
        name, path, (inode, size, modified) = self._stamps[file]
        try:
            now = _stamp(path)
            # A collector may still be appending, which leaves the offsets true.
            if now == (inode, size, modified) or (now[0] == inode and now[1] > size):
                with path.open("rb") as stream:
                    stream.seek(offset)
                    return strip_line(stream.readline(MAX_LINE_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {name} again: {error.strerror}.") from None
        raise InputError(f"{name} has changed since it was read. Run the command again.")

    def row(self, number: int) -> Row:
        """The row in full. A flaw in a part that the scan stepped over gives `{"unreadable": reason}`."""
        try:
            return parse_row(self.line(number).decode(errors="replace").encode()) or {}
        except RowError as error:
            return {"unreadable": str(error)}

    def _copy(self, line: bytes) -> int:
        with self._spool_lock:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
            offset = self._spool.seek(0, 2)
            self._spool.write(line.rstrip(b"\n") + b"\n")
            return offset


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
