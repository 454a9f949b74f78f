"""Stream rollout files as batches, in order, with large plain files split across processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from rollscope.datasets.formats import trl, verl
from rollscope.datasets.formats.batch import Batch
from rollscope.datasets.formats.identity import Identities
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.reader import Keys, RolloutReader
from rollscope.datasets.read.files import FileChangedError, is_regular, total_bytes
from rollscope.datasets.read.lines import Chunk, Line, Progress, chunks_in_span, is_plain, lines_in
from rollscope.datasets.read.rows import BadLines, read_rows

SPAN_BYTES = 16 * 2**20
"""A file is cut in the same places for any number of workers, so the result is the same to the last bit."""

_SPAN_ROWS = 20_000  # a batch of very short rows is larger in memory than on disk
_ROWS_OF_TASKS = 200
_OUTCOMES = {"reward", "score", "response", "output", "completion", "choices", "traces", "_ng_failure_class"}
_MOST_WORKERS = 8


class _Span(NamedTuple):
    path: str
    start: int
    end: int


@dataclass
class Cursor:
    """The bytes of a plain file to read, and the lines before them. A scan moves it on.

    `joined` names the verl rollouts that have been put together from its rows.
    """

    start: int = 0
    end: int = 0
    lines: int = 0
    joined: set[str] = field(default_factory=set)


class Scanner:
    """Reads files, and remembers what their rows showed about each other for the rows that follow.

    Args:
        by_offset: Whether rollouts may point into their file. If not, each carries its line.
    """

    def __init__(self, keys: Keys, bad_lines: BadLines, *, by_offset: bool = True) -> None:
        self._keys, self._bad_lines, self._by_offset = keys, bad_lines, by_offset
        self._reader, self._identities = RolloutReader(keys), Identities()
        self._runs: dict[Path, trl.Run] = defaultdict(
            lambda: trl.Run(with_totals=not (keys.reward or keys.weights))
        )

    def scan(
        self,
        paths: Sequence[str],
        cursors: Mapping[str, Cursor] | None = None,
        *,
        workers: int | None = None,
        progress: Progress | None = None,
    ) -> Iterator[tuple[str, Batch]]:
        """Yield each file's rollouts, with true line numbers.

        Raises `FileChangedError` if new rows change the meaning of rows that an earlier scan gave.
        """
        of_tasks = set(filter(_holds_tasks, paths)) if len(paths) > 1 and not self._keys.reward else set()
        if 0 < len(of_tasks) < len(paths):
            for path in sorted(of_tasks):
                self._bad_lines.add(path, 1, "the whole file, as it holds tasks and no rollouts")
            paths = [path for path in paths if path not in of_tasks]
        held, folders = 0, set[Path]()
        with tempfile.TemporaryFile() as spool:
            for path, batch in self._batches(paths, cursors or {}, workers, progress):
                batch = self._identities.settle(path, batch)
                if any(extra and extra.columns is not None for extra in batch.extras):
                    self._runs[Path(path).parent].add(path, batch)
                    pickle.dump((path, batch), spool)  # until all files have shown what they can
                    held, folders = held + 1, folders | {Path(path).parent}
                else:
                    yield path, batch
            for folder in folders:
                if self._runs[folder].infer():
                    raise FileChangedError(f"What {folder} shows of its rewards")
            spool.seek(0)
            for path, batch in (pickle.load(spool) for _ in range(held)):
                yield path, self._runs[Path(path).parent].settle(path, batch)

    def _batches(
        self,
        paths: Sequence[str],
        given: Mapping[str, Cursor],
        workers: int | None,
        progress: Progress | None,
    ) -> Iterator[tuple[str, Batch]]:
        cursors = {path: given.get(path) or Cursor(end=total_bytes([path]) or 0) for path in paths}
        for plain, run in groupby(paths, is_plain):
            if plain:
                spans = [span for path in run for span in _spans_of(path, cursors[path])]
                batches = self._read_spans(spans, workers, progress)
            else:
                batches = (item for path in run for item in _read_stream(path, self._reader, progress))
            for path, of_file in groupby(batches, lambda item: item[0]):
                pieces, cursor = verl.Pieces(), cursors.pop(path)
                for _, batch in of_file:
                    for number, reason in batch.bad:
                        self._bad_lines.add(path, cursor.lines + number, reason)
                    batch.lines += cursor.lines
                    cursor.lines += batch.last_line if plain else 0
                    yield path, pieces.take_from(batch)
                cursor.start = cursor.end
                if rollouts := pieces.rollouts:
                    if rollouts & cursor.joined:
                        raise FileChangedError(path)
                    cursor.joined |= rollouts
                    yield path, pieces.joined()

    def _read_spans(
        self, spans: list[_Span], workers: int | None, progress: Progress | None
    ) -> Iterator[tuple[str, Batch]]:
        if workers is None:
            # A spawned process runs the caller's script again, so that is done only when asked for.
            workers = available_workers() if _can_fork() else 1
        size = sum(span.end - span.start for span in spans)
        if (workers := min(workers, size // SPAN_BYTES)) > 1 and self._by_offset:
            batches = _in_processes(spans, self._keys, workers)
        else:
            batches = (self._reader.read(chunks_in_span(*span), by_offset=self._by_offset) for span in spans)
        for span, batch in zip(spans, batches, strict=True):
            if progress:
                progress(span.end - span.start)
            yield span.path, batch


def _holds_tasks(path: str) -> bool:
    """Say whether a file starts with prompts that have no outcome, as a task file does."""
    rows = (row for _, row in islice(read_rows(path, BadLines()), _ROWS_OF_TASKS))
    kinds = (bool(prompt_of(row)) and not row.keys() & _OUTCOMES for row in rows)
    return is_regular(path) and next(kinds, False) and all(kinds)


def available_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def _read_stream(path: str, reader: RolloutReader, progress: Progress | None) -> Iterator[tuple[str, Batch]]:
    lines = lines_in(path, progress)

    def one_span() -> Iterator[Line]:
        size = 0
        for line in islice(lines, _SPAN_ROWS):
            yield line
            size += len(line[2]) if isinstance(line[2], bytes) else 0
            if size >= SPAN_BYTES:
                return

    while span := list(one_span()):
        yield path, reader.read([Chunk(*zip(*span, strict=True))], by_offset=False)


def _spans_of(path: str, cursor: Cursor) -> list[_Span]:
    size, sample = cursor.end, SPAN_BYTES // 64
    rows = sum(len(chunk.lines) for chunk in chunks_in_span(path, 0, sample))
    length = min(SPAN_BYTES, _SPAN_ROWS * sample // max(rows, 1))
    return [_Span(path, start, min(start + length, size)) for start in range(cursor.start, size, length)]


def _can_fork() -> bool:
    """Say whether no other thread, such as JAX's or a tracker's, could deadlock a fork."""
    return sys.platform == "linux" and threading.active_count() == 1 and "jax" not in sys.modules


def _in_processes(spans: list[_Span], keys: Keys, workers: int) -> Iterator[Batch]:
    context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (keys,))
    pending: deque[Future[Batch]] = deque()
    try:
        for span in spans:
            pending.append(pool.submit(_read_in_worker, span))
            if len(pending) > 2 * workers:  # finished batches must not pile up in memory
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


_worker_reader: RolloutReader


def _start_worker(keys: Keys) -> None:
    global _worker_reader
    _worker_reader = RolloutReader(keys)
    gc.freeze()  # collecting would walk, and so copy, everything inherited from the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _read_in_worker(span: _Span) -> Batch:
    return _worker_reader.read(chunks_in_span(*span), by_offset=True)
