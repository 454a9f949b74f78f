"""Index the rollouts of some files in the background, so that the first page need not wait."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollscope.core.errors import InputError
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.live.feed import Feed
from rollscope.datasets.profile.notes import why_unusable
from rollscope.datasets.read.files import (
    STDIN,
    FileChangedError,
    as_paths,
    display_name,
    files_among,
    total_bytes,
)
from rollscope.viewer.index import Index

_SMALL_BYTES = 2**22
_HEAD_START_SECONDS = 1.0


class Catalog:
    """Keeps an index in step with the files: it grows with them, and starts anew if one is rewritten.

    Attributes:
        problem: What went wrong while reading, if anything.
        reloads: How often the files have been read anew.
    """

    def __init__(self, paths: Iterable[str | Path], config: ProfileConfig) -> None:
        self._paths, self._config = list(map(str, paths)), config
        as_paths(self._paths)
        self.names = [display_name(path) for path in self._paths]
        self.indexed, self.finished = threading.Event(), threading.Event()
        self.problem: str | None = None
        self.reloads, self._unreadable, self._lock = 0, False, threading.Lock()
        self._begin_index()
        self._start()

    def check(self) -> None:
        """Let a small file be read whole, and a large one begin. Raise if there is nothing to show."""
        is_small = self._bytes is not None and self._bytes < _SMALL_BYTES
        self.indexed.wait(None if is_small or self._config.strict else _HEAD_START_SECONDS)
        # Unscored transcripts are worth showing.
        first = map(self.index.conversation, range(min(len(self.index), 20)))
        if self.problem and (self._unreadable or not any(conversation.entries for conversation in first)):
            raise InputError(self.problem)

    def version(self) -> str:
        """Give a text that changes whenever a page may."""
        counts = self.reloads, len(self.index), self.index.grouping.bad_lines.count
        return str(hash((*counts, self.progress(), self.problem, *self.notices())))

    def refresh(self) -> None:
        """Take in what has happened to the files. A small change is in the index when this returns."""
        with self._lock:
            if not self.indexed.is_set() or not (self.index.is_stale or self._feed.has_news()):
                return
            self.indexed.clear()  # which also stops the aggregate metrics
            self._reader.join()
            self.finished.clear()
            self._start()
        self.indexed.wait(_HEAD_START_SECONDS)

    def progress(self) -> str | None:
        if self.finished.is_set():
            return None
        if self.indexed.is_set():
            return f"Aggregate metrics cover {self.index.aggregated_share():.0%} of the rows so far."
        read = f"{self._bytes_read / 1e6:,.0f} MB"
        if self._bytes and self._bytes_read <= self._bytes:
            read = f"{self._bytes_read / self._bytes:.0%}"
        return f"Read {read} so far. Figures and the list cover that part."

    def notices(self) -> list[str]:
        notices = [
            f"{name} ends in an unfinished row. It is cut off, or is still being written."
            for name in sorted(self._feed.unfinished.copy())
        ]
        gone = [f"{path} is gone, and so are its rollouts." for path in self._paths if _is_gone(path)]
        if self.reloads and not gone and not self._unreadable:
            tense = "was" if self.indexed.is_set() else "is being"
            notices.append(f"A file has changed, and everything {tense} read again.")
        return notices + gone

    def _begin_index(self) -> None:
        self.index = Index(self._config)
        self._feed = Feed(self._paths, self.index.grouping)
        self._bytes_read, self._bytes = 0, total_bytes(files_among(self._paths))

    def _start(self) -> None:
        self._reader = threading.Thread(target=self._read, name="rollscope-catalog", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        try:
            self._take_news()
            self._unreadable = False
            is_left = not all(map(_is_gone, self._paths))
            self.problem = why_unusable(self.index.grouping, self._paths) if is_left else None
        except (InputError, OSError) as error:
            self._unreadable, self.problem = True, str(error)
        finally:
            self.indexed.set()
        with suppress(InputError):  # the file has changed, which the next refresh deals with
            while self.indexed.is_set() and self.index.aggregate_next():
                pass
        self.finished.set()

    def _take_news(self) -> None:
        try:
            if self.index.is_stale or self._unreadable:
                raise FileChangedError(self.names[0])
            read_before = len(self.index)
            self._read_feed()
            self.index.verify(read_before)
        except FileChangedError:
            if not all(Path(path).is_file() or Path(path).is_dir() or _is_gone(path) for path in self._paths):
                raise  # a pipe cannot be read twice
            self._begin_index()
            self.reloads += 1
            self._read_feed()

    def _read_feed(self) -> None:
        def advance(size: int) -> None:
            self._bytes_read += size

        for path, batch in self._feed.read(progress=advance):
            self.index.add(path, batch)


def _is_gone(path: str) -> bool:
    return path != STDIN and not Path(path).exists()
