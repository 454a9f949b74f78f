"""Read files and folders bit by bit, while a trainer or a collector is still writing them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rollscope.datasets.formats.batch import Batch
from rollscope.datasets.formats.scan import Cursor, scan
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.read.files import STDIN, FileChangedError, Stamp, StrPath, files_among
from rollscope.datasets.read.lines import MAX_LINE_BYTES, Progress, RowError, is_parquet, is_plain
from rollscope.datasets.read.parquet import is_whole
from rollscope.datasets.read.rows import parse_row, strip_line

_LOOK_BACK_BYTES = 2**16


class Feed:
    """Each `read` gives what is new. Plain files may grow, and folders may gain files.

    Attributes:
        unfinished: The files whose end has been left for later, since it is not whole yet.
    """

    def __init__(self, paths: Iterable[StrPath]) -> None:
        self._paths = [os.fspath(path) for path in paths]
        self._stamps: dict[str, Stamp | None] = {}  # a pipe has none
        self._cursors: dict[str, Cursor] = {}
        self.unfinished: set[str] = set()

    def has_news(self) -> bool:
        return any(self._change(path) != "none" for path in {*self._stamps, *files_among(self._paths)})

    def read(
        self,
        grouping: Grouping,
        *,
        to_the_end: bool = False,
        workers: int = 1,
        progress: Progress | None = None,
    ) -> Iterator[tuple[str, Batch]]:
        """Raises `FileChangedError` where what was read no longer holds. A new feed must then take over."""
        for path in dict.fromkeys([*self._stamps, *files_among(self._paths)]):
            change, cursor = self._change(path), self._cursors.setdefault(path, Cursor())
            if change == "none" and not (to_the_end and path in self.unfinished):
                continue
            # More rows may belong to a verl rollout that was taken to be whole.
            if cursor.start and (change == "rewritten" or cursor.has_pieces or not is_plain(path)):
                raise FileChangedError(path)
            self._stamps[path] = stamp = (
                Stamp.of(Path(path)) if path != STDIN and Path(path).is_file() else None
            )
            self.unfinished.discard(path)
            if stamp:
                cursor.end, has_rest = (stamp.size, False) if to_the_end else _whole_rows(path, stamp.size)
                if has_rest:
                    self.unfinished.add(path)
                if cursor.end <= cursor.start:
                    continue
            yield from scan(
                [path],
                grouping.keys,
                grouping.bad_lines,
                workers=workers,
                progress=progress,
                cursors=self._cursors,
            )

    def _change(self, path: str) -> str:
        if path not in self._stamps:
            return "new"
        change = stamp.change(Path(path)) if (stamp := self._stamps[path]) else "none"
        return "rewritten" if change == "gone" else change


def _whole_rows(path: str, size: int) -> tuple[int, bool]:
    """Where they end, and whether more than padding follows."""
    if is_parquet(path) and not is_whole(path):
        return 0, True
    if not is_plain(path):
        return size, False
    tail = b""
    with Path(path).open("rb") as file:
        while b"\n" not in tail and len(tail) < min(size, MAX_LINE_BYTES):
            length = min(size, max(_LOOK_BACK_BYTES, 8 * len(tail)))
            file.seek(size - length)
            tail = file.read(length).ljust(length)
    last_line = tail.rpartition(b"\n")[2]
    try:
        is_whole_row = parse_row(last_line) is not None  # many files have no final newline
    except RowError:
        is_whole_row = len(last_line) >= MAX_LINE_BYTES
    return (size, False) if is_whole_row else (size - len(last_line), bool(strip_line(last_line)))
