"""Stream rollout files as batches, in order, with large plain files split across processes."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

from rollscope.datasets.formats.batch import Batch, Sample
from rollscope.datasets.formats.reader import Keys, RolloutReader
from rollscope.datasets.read.files import total_bytes
from rollscope.datasets.read.lines import Line, Progress, is_plain, lines_in, lines_in_span
from rollscope.datasets.read.rows import BadLines

SPAN_BYTES = 8 * 2**20
"""A file is cut in the same places for any number of workers, so the result is the same to the last bit."""

_SPAN_ROWS = 20_000  # a batch of very short rows is larger in memory than on disk
_MOST_WORKERS = 8
_SPANS_PER_WORKER = 2  # fewer do not repay starting a process


class _Span(NamedTuple):
    path: str
    start: int
    end: int


@dataclass
class Cursor:
    """The bytes of a plain file to read, and the lines before them. A scan moves it on."""

    start: int = 0
    end: int = 0
    lines: int = 0
    has_pieces: bool = False


def scan(
    paths: Sequence[str],
    keys: Keys,
    bad_lines: BadLines,
    *,
    workers: int | None = None,
    progress: Progress | None = None,
    cursors: Mapping[str, Cursor] | None = None,
) -> Iterator[tuple[str, Batch]]:
    """Each file's rollouts, with true line numbers and with verl's multi-row rollouts made one."""
    reader = RolloutReader(keys)
    if cursors is None:
        cursors = {path: Cursor(end=total_bytes([path]) or 0) for path in paths}
    for plain, run in groupby(paths, is_plain):
        if plain:
            spans = [span for path in run for span in _spans_of(path, cursors[path])]
            batches = _read_spans(spans, keys, reader, workers, progress)
        else:
            batches = (item for path in run for item in _read_stream(path, reader, progress))
        for path, of_file in groupby(batches, lambda item: item[0]):
            pieces, cursor = _Pieces(), cursors[path]
            for _, batch in of_file:
                for number, reason in batch.bad:
                    bad_lines.add(path, cursor.lines + number, reason)
                batch.lines += cursor.lines
                cursor.lines += batch.last_line if plain else 0
                yield path, pieces.take_from(batch) if batch.extras else batch
            cursor.start, cursor.has_pieces = cursor.end, bool(pieces.first)
            if pieces.first:
                yield path, pieces.joined()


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

    while (batch := reader.read(one_span(), by_offset=False)).last_line:
        yield path, batch


def _read_spans(
    spans: list[_Span], keys: Keys, reader: RolloutReader, workers: int | None, progress: Progress | None
) -> Iterator[tuple[str, Batch]]:
    if workers is None:
        # A spawned process runs the caller's script again, so that is done only when asked for.
        workers = available_workers() if _can_fork() else 1
    workers = min(workers, sum(span.end - span.start for span in spans) // (SPAN_BYTES * _SPANS_PER_WORKER))
    if workers > 1:
        batches = _in_processes(spans, keys, workers)
    else:
        batches = (reader.read(lines_in_span(*span), by_offset=True) for span in spans)
    for span, batch in zip(spans, batches, strict=True):
        if progress:
            progress(span.end - span.start)
        yield span.path, batch


def _spans_of(path: str, cursor: Cursor) -> list[_Span]:
    size, sample = cursor.end, SPAN_BYTES // 32
    rows = sum(1 for _ in lines_in_span(path, 0, sample))
    length = min(SPAN_BYTES, _SPAN_ROWS * sample // max(rows, 1))
    return [_Span(path, start, min(start + length, size)) for start in range(cursor.start, size, length)]


def _can_fork() -> bool:
    """A fork starts at once, but can deadlock beside other threads, such as JAX's or a tracker's."""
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
    return _worker_reader.read(lines_in_span(*span), by_offset=True)


class _Pieces:
    """The first and last row of each verl rollout: the first has its prompt, the last its outcome."""

    def __init__(self) -> None:
        self.first: dict[str, tuple[int, Sample]] = {}
        self.last: dict[str, tuple[int, Sample]] = {}

    def take_from(self, batch: Batch) -> Batch:
        """Hold back the rows that are part of a rollout, and return the rest."""
        if not any(extra and extra.piece for extra in batch.extras):
            return batch
        whole: list[object] = []
        for sample in batch.samples():
            if sample.extra and sample.extra.piece:
                rollout, part = sample.extra.piece
                if rollout not in self.first or part < self.first[rollout][0]:
                    self.first[rollout] = (part, sample)
                if rollout not in self.last or part >= self.last[rollout][0]:
                    self.last[rollout] = (part, sample)
            else:
                whole += sample
        return Batch.of(whole)

    def joined(self) -> Batch:
        cells: list[object] = []
        for rollout, (_, first) in self.first.items():
            cells += self.last[rollout][1]._replace(context=first.context, task=first.task)
        return Batch.of(cells)
