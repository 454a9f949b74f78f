"""Read files and folders bit by bit, while a trainer or a collector is still writing them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import Batch, TaskId
from rollscope.datasets.formats.reader import RolloutReader
from rollscope.datasets.formats.scan import Cursor, Scanner
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.read import parquet
from rollscope.datasets.read.files import STDIN, FileChangedError, Stamp, files_in, natural_order
from rollscope.datasets.read.lines import MAX_LINE_BYTES, Progress, RowError, is_parquet, is_plain
from rollscope.datasets.read.rows import BadLines, parse_row, strip_line

_LOOK_BACK_BYTES = 2**16
_FILES_A_TURN = 100


@dataclass
class _File:
    """Says how far a file has been read. `tasks` are those of its rollouts that have no step."""

    stamp: Stamp | None = None  # a pipe has none
    cursor: Cursor = field(default_factory=Cursor)
    steps: set[int] = field(default_factory=set)
    tasks: set[TaskId | None] = field(default_factory=set)

    def note(self, batch: Batch) -> None:
        steps = {context.step for context in batch.contexts if isinstance(context.step, int)}
        self.steps |= steps
        self.tasks.update(() if steps else batch.tasks)

    def is_continued_by(self, other: "_File") -> bool:
        if self.steps and other.steps:
            return min(self.steps) < min(other.steps) >= max(self.steps)
        return not self.tasks & other.tasks


class Feed:
    """Gives what is new at each `read`. Plain files may grow, and folders may gain files.

    Args:
        keeps_rows: Whether rollouts stay when their file is rotated or deleted.

    Attributes:
        unfinished: The files whose end has been left for later, since it is not whole yet.
    """

    def __init__(self, paths: Iterable[str], grouping: Grouping, *, keeps_rows: bool = False) -> None:
        self._paths, self._grouping, self._keeps_rows = list(paths), grouping, keeps_rows
        reader = RolloutReader(grouping.config, with_checksums=True, with_lines=keeps_rows)
        self._scanner = Scanner(reader, grouping.bad_lines)
        self._files: dict[str, _File] = {}
        self._turn = 0
        self._unread: set[str] = set()
        self.unfinished: set[str] = set()
        self._gone: dict[str, _File] = {}

    def has_news(self) -> bool:
        return bool(self._changes())

    def read(
        self, *, to_the_end: bool = False, progress: Progress | None = None
    ) -> Iterator[tuple[str, Batch]]:
        """Yield new rollouts. Raises `FileChangedError` where those before no longer hold."""
        try:
            changes = self._changes(of_all=to_the_end or not self._keeps_rows)
            due = self._follow_moves(changes) | (self.unfinished if to_the_end else set())
            self._unread |= {path for path in due if self._find_end(path, to_the_end)}
            paths = sorted(self._unread, key=self._order)
            cursors = {path: self._files[path].cursor for path in paths}
            for path, batch in self._scanner.scan(paths, progress, cursors):
                self._files[path].note(batch)
                yield path, batch
            self._unread.clear()
        except (InputError, FileNotFoundError):
            # A file may be deleted at any moment, and the next read takes note of that.
            if not (self._keeps_rows and "gone" in self._changes().values()):
                raise

    def _changes(self, *, of_all: bool = True) -> dict[str, str]:
        """Look for new files, and at the known ones: all, or else the newest and some others in turn."""
        listed = (name for path in self._paths for name in files_in(path) if name not in self._files)
        new = {path: "new" for path in listed if path == STDIN or Path(path).exists()}
        known = list(self._files.items())
        if not of_all and len(known) > 2 * _FILES_A_TURN:
            self._turn = self._turn + _FILES_A_TURN if self._turn < len(known) else 0
            known = known[self._turn : self._turn + _FILES_A_TURN] + known[-_FILES_A_TURN:]
        changes = ((path, file.stamp.change(path)) for path, file in known if file.stamp)
        return new | {path: change for path, change in changes if change != "none"}

    def _order(self, path: str) -> tuple[int, str]:
        """Sort files as they were given. One that was rotated away is older than all."""
        given = (at for at, name in enumerate(self._paths) if Path(name) in (Path(path), Path(path).parent))
        return next(given, -1), natural_order(path)

    def _follow_moves(self, changes: dict[str, str]) -> set[str]:
        """Keep each cursor with its rows, and return the files that may have more."""
        left = {path: self._files.pop(path) for path in changes if changes[path] in ("gone", "rewritten")}
        self._unread -= left.keys()
        self.unfinished -= left.keys()
        left = {path: file for path, file in left.items() if file.cursor.start}
        if left and not self._keeps_rows:
            raise FileChangedError(min(left))
        due = {path for path, change in changes.items() if change != "gone"}
        for path, file in left.items():
            if moved := self._new_name(path, file):
                self._files[moved] = file
                due.add(moved)
            else:
                self._gone[path] = file
        for path in due - self._files.keys():
            if path in self._gone and not self._takes_over(path, self._gone[path]):
                due.remove(path)
            elif path not in self._files:
                self._files[path] = _File()
                self._grouping.origins.next_file()
        return due

    def _new_name(self, path: str, file: _File) -> str | None:
        assert file.stamp
        for other in Path(path).parent.glob("*"):
            is_alike = other.name.startswith(Path(path).stem) or other.lstat().st_ino == file.stamp.inode
            is_unknown = other != Path(path) and str(other) not in self._files
            if is_alike and is_unknown and file.stamp.starts(other):
                return str(other)
        return None

    def _takes_over(self, path: str, before: _File) -> bool:
        """Say whether a file in the place of another has begun. Raise unless it goes on where that ended."""
        if not (end := _whole_rows(path, Path(path).stat().st_size)[0]):
            return False
        start, scanner = _File(), Scanner(RolloutReader(self._grouping.config), BadLines())
        for _, batch in scanner.scan([path], None, {path: Cursor(end=min(end, _LOOK_BACK_BYTES))}):
            start.note(batch)
        if not before.is_continued_by(start):
            raise FileChangedError(path)
        del self._gone[path]
        return True

    def _find_end(self, path: str, to_the_end: bool) -> bool:
        """Set the cursor's end after the last whole row, and say whether there is anything to read."""
        file = self._files[path]
        if path == STDIN or not Path(path).is_file():
            return True
        if file.cursor.start and not is_plain(path):
            if file.stamp and file.stamp.size != Path(path).stat().st_size:
                raise FileChangedError(path)
            return False
        file.stamp = Stamp.of(path)
        file.cursor.end, has_rest = _whole_rows(path, file.stamp.size)
        if has_rest and to_the_end and _is_unfinished_parquet(path):
            self._grouping.bad_lines.add(path, 1, "the whole file, as this Parquet file is not finished")
        elif to_the_end:
            file.cursor.end = file.stamp.size
        self.unfinished = self.unfinished - {path} | ({path} if has_rest else set())
        return file.cursor.end > file.cursor.start


def _is_unfinished_parquet(path: str) -> bool:
    return (parquet.has_parquet_name(path) or is_parquet(path)) and not parquet.is_whole(path)


def _whole_rows(path: str, size: int) -> tuple[int, bool]:
    """Find where the whole rows end, and say whether more than padding follows."""
    if _is_unfinished_parquet(path):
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
