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

from rollscope.core.errors import InputError
from rollscope.datasets.formats import trl, verl
from rollscope.datasets.formats.batch import Batch, Rollout
from rollscope.datasets.formats.identity import Identities
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.reader import Reading, RolloutReader
from rollscope.datasets.read.files import STDIN, FileChangedError, is_regular, total_bytes
from rollscope.datasets.read.lines import Progress, is_plain, lines_in, lines_in_span
from rollscope.datasets.read.rows import BadLines, read_rows

SPAN_BYTES = 16 * 2**20
"""A file is cut in the same places for any number of workers, so the result is the same to the last bit."""

_SPAN_ROWS = 20_000  # a batch of very short rows is larger in memory than on disk
_ROWS_OF_TASKS = 200
_OUTCOMES = {"reward", "score", "response", "output", "completion", "choices", "traces", "_ng_failure_class"}
_MOST_WORKERS = 8

_Span = tuple[str, int, int]
"""A plain file, and the bytes between which its lines begin."""


@dataclass
class Cursor:
    """Marks the bytes of a plain file to read, and counts the lines before them. A scan moves it on.

    `joined` names the verl rollouts that have been put together from its rows.
    """

    start: int = 0
    end: int = 0
    lines: int = 0
    joined: set[str] = field(default_factory=set)


class Scanner:
    """Reads files, and remembers what their rows showed about each other for the rows that follow.

    Args:
        workers: The processes for large files. None takes all cores where forking is safe, and otherwise one.
    """

    def __init__(self, reader: RolloutReader, bad_lines: BadLines, workers: int | None = 1) -> None:
        self._reader, self._bad_lines, self._identities = reader, bad_lines, Identities()
        # A spawned process runs the caller's script again, so that is done only when asked for.
        self._workers = (available_workers() if _can_fork() else 1) if workers is None else workers
        self._runs: dict[Path, trl.Run] = defaultdict(trl.Run)

    def scan(
        self,
        paths: Sequence[str],
        progress: Progress | None = None,
        cursors: Mapping[str, Cursor] | None = None,
    ) -> Iterator[tuple[str, Batch]]:
        """Yield each file's rollouts. Raises `FileChangedError` if they change what an earlier scan gave."""
        config, held = self._reader.config, list[str]()
        paths = paths if config.reward_key else self._without_task_files(paths)
        cursors = cursors or {path: Cursor(end=total_bytes([path]) or 0) for path in paths}
        with tempfile.TemporaryFile() as spool:
            read = self._rollouts_while_there if self._reader.with_lines else self._rollouts
            for path, batch, rollouts in read(paths, cursors, progress):
                if batch.tasks or not rollouts:  # an empty batch may come with new bad lines
                    yield path, batch
                self._identities.settle(path, rollouts)
                if any(rollout.scores is not None for rollout in rollouts):
                    self._runs[Path(path).parent].add(path, rollouts)
                    pickle.dump(rollouts, spool)  # TRL's rows wait until all files have shown what they can
                    held.append(path)
                elif rollouts:
                    yield path, Batch.of(rollouts)
            for folder in {Path(path).parent for path in held}:
                if self._runs[folder].infer():
                    raise FileChangedError(f"What {folder} shows of its rewards")
            spool.seek(0)
            for path in held:
                rollouts, run = pickle.load(spool), self._runs[Path(path).parent]
                run.settle(path, rollouts, with_totals=not (config.reward_key or config.reward_weights))
                yield path, Batch.of(rollouts)

    def _without_task_files(self, paths: Sequence[str]) -> Sequence[str]:
        of_tasks = set(filter(_holds_tasks, paths)) if len(paths) > 1 else set()
        if len(of_tasks) == len(paths):
            return paths
        for path in sorted(of_tasks):
            self._bad_lines.add(path, 1, "the whole file, as it holds tasks and no rollouts")
        return [path for path in paths if path not in of_tasks]

    def _rollouts_while_there(
        self, paths: Sequence[str], cursors: Mapping[str, Cursor], progress: Progress | None
    ) -> Iterator[tuple[str, Batch, list[Rollout]]]:
        """Pass over a file that is deleted in mid-scan. An error would lose the rows that are held back."""
        for path in paths:
            try:
                yield from self._rollouts([path], cursors, progress)
            except (InputError, FileNotFoundError):
                if path == STDIN or Path(path).exists():
                    raise

    def _rollouts(
        self, paths: Sequence[str], cursors: Mapping[str, Cursor], progress: Progress | None
    ) -> Iterator[tuple[str, Batch, list[Rollout]]]:
        """Give lines their true numbers, and hold back verl's rollouts in pieces until their file ends."""
        for plain, run in groupby(paths, is_plain):
            if plain:
                spans = [span for path in run for span in _spans_of(path, cursors[path])]
                readings = self._read_spans(spans, progress)
            else:
                readings = (reading for path in run for reading in self._read_stream(path, progress))
            for path, of_file in groupby(readings, lambda item: item[0]):
                cursor, pieces = cursors[path], dict[str, tuple[Rollout, Rollout]]()
                for _, (batch, rollouts, bad_lines, last_line) in of_file:
                    for number, reason in bad_lines:
                        self._bad_lines.add(path, cursor.lines + number, reason)
                    batch.numbers["line"] += cursor.lines
                    for rollout in rollouts:
                        rollout.line += cursor.lines
                    cursor.lines += last_line if plain else 0
                    yield path, batch, verl.without_pieces(rollouts, pieces)
                if not cursor.joined.isdisjoint(pieces):
                    raise FileChangedError(path)
                cursor.start = cursor.end
                cursor.joined.update(pieces)
                if pieces:
                    yield path, Batch.of([]), [verl.joined(*ends) for ends in pieces.values()]

    def _read_stream(self, path: str, progress: Progress | None) -> Iterator[tuple[str, Reading]]:
        lines, size = [], 0
        for line in lines_in(path, progress):
            lines.append(line)
            if (size := size + len(line[2])) >= SPAN_BYTES or len(lines) == _SPAN_ROWS:
                yield path, self._reader.read(lines)
                lines, size = [], 0
        yield path, self._reader.read(lines)

    def _read_spans(self, spans: list[_Span], progress: Progress | None) -> Iterator[tuple[str, Reading]]:
        if (workers := min(self._workers, sum(end - start for _, start, end in spans) // SPAN_BYTES)) > 1:
            readings = _in_processes(spans, self._reader, workers)
        else:
            readings = (self._reader.read(lines_in_span(*span)) for span in spans)
        for (path, start, end), reading in zip(spans, readings, strict=True):
            if progress:
                progress(end - start)
            yield path, reading


def _holds_tasks(path: str) -> bool:
    """Say whether a file starts with prompts that have no outcome, as a task file does."""
    rows = (row for _, row in islice(read_rows(path, BadLines()), _ROWS_OF_TASKS))
    kinds = (bool(prompt_of(row)) and not row.keys() & _OUTCOMES for row in rows)
    return is_regular(path) and next(kinds, False) and all(kinds)


def available_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def _spans_of(path: str, cursor: Cursor) -> list[_Span]:
    sample = SPAN_BYTES // 64
    rows = sum(1 for _ in lines_in_span(path, 0, sample))
    length = min(SPAN_BYTES, _SPAN_ROWS * sample // max(rows, 1))
    starts = range(cursor.start, cursor.end, length)
    return [(path, start, min(start + length, cursor.end)) for start in starts]


def _can_fork() -> bool:
    """Say whether no other thread, such as JAX's or a tracker's, could deadlock a fork."""
    return sys.platform == "linux" and threading.active_count() == 1 and "jax" not in sys.modules


def _in_processes(spans: list[_Span], reader: RolloutReader, workers: int) -> Iterator[Reading]:
    context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (reader,))
    pending: deque[Future[Reading]] = deque()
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


def _start_worker(reader: RolloutReader) -> None:
    global _worker_reader
    _worker_reader = reader
    gc.freeze()  # collecting would walk, and so copy, everything inherited from the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _read_in_worker(span: _Span) -> Reading:
    return _worker_reader.read(lines_in_span(*span))
