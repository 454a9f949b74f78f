"""The output of `collect`: appended a row at a time, so that a run can be killed anywhere and resumed."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.datasets.batch import TaskId
from rollscope.datasets.formats import NG_INDEX
from rollscope.datasets.rows import Row, parse_row
from rollscope.datasets.sources import RowError
from rollscope.loggers.files import AppendFile, Claim
from rollscope.servers.tasks import ROLLOUT_INDEX, TASK_DIGEST, Job

_NEW_OUTPUT = "It is left as it was; choose another --output"


def has_failed(row: Row) -> bool:
    return row.get("reward") is None and bool(row.get("error"))


@contextmanager
def open_journal(
    path: Path, jobs: Mapping[Job, str | None]
) -> Iterator[tuple[list[Job], Callable[[Row], None]]]:
    """Yield the jobs that are still to do, and a function that saves a rollout.

    `jobs` maps each job to its agent's name. Jobs that failed last time are to do again.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"--output {path} is not a regular file")
    if path.suffix == ".gz":
        raise InputError(
            f"--output {path}: a gzip file cannot be resumed; collect plain JSONL, then compress it"
        )
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            stack.callback(Claim(path).release)
            done, obsolete = _survey(path, jobs)
            if obsolete or _lacks_final_newline(path):
                _rewrite(path, obsolete, stack)
            file = stack.enter_context(closing(AppendFile(path)))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

        def save(row: Row) -> None:
            try:
                file.append(json.dumps(row).encode() + b"\n")
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}. Run again to resume") from error

        yield [job for job in jobs if job.key not in done], save


def _survey(path: Path, jobs: Mapping[Job, str | None]) -> tuple[set[tuple[TaskId, int]], set[int]]:
    """The rollouts that are done, and the numbers of the lines that will be collected again."""
    tasks = {job.task_index: (job.digest, agent) for job, agent in jobs.items()}
    wanted = {job.key for job in jobs}
    done, obsolete = set(), set()
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = parse_row(line)
            except RowError as error:
                if line.endswith(b"\n") or not _starts_like_ours(line):
                    raise InputError(f"{path}:{number}: {error}. {_NEW_OUTPUT}, or mend the line") from None
                obsolete.add(number)  # the last run was killed in mid-write
                continue
            if row is None:
                continue
            key = row.get(NG_INDEX), row.get(ROLLOUT_INDEX)
            if not (isinstance(key[0], int | str) and isinstance(key[1], int)):
                raise InputError(f"{path}:{number} is not a rollout that collect wrote. {_NEW_OUTPUT}")
            if key[0] in tasks and (conflict := _conflict(row, *tasks[key[0]])):
                raise InputError(f"{path}:{number} was collected {conflict}. {_NEW_OUTPUT}")
            if key in wanted and has_failed(row):
                obsolete.add(number)
            else:
                done.add((key[0], key[1]))
    return done, obsolete


def _starts_like_ours(line: bytes) -> bool:
    opening = f'{{"{NG_INDEX}"'.encode()
    return line.startswith(opening) or opening.startswith(line)


def _conflict(row: Row, digest: str, agent: str | None) -> str | None:
    if row.get(TASK_DIGEST, digest) != digest:
        return f"for a different task {row[NG_INDEX]}: the task file has changed"
    if agent and not has_failed(row) and (earlier := agent_named_in(row)) not in (None, agent):
        return f"from {earlier}, not {agent}"
    return None


def agent_named_in(row: Row) -> str | None:
    reference = row.get("agent_ref")
    return str(reference["name"]) if isinstance(reference, dict) and reference.get("name") else None


def _lacks_final_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read() not in (b"", b"\n")


def _rewrite(path: Path, obsolete: set[int], stack: ExitStack) -> None:
    """Swap in a copy without the obsolete lines, atomically and already locked."""
    with replacing(path, is_only_writer=True) as draft, path.open("rb") as old, draft.open("wb") as new:
        stack.callback(Claim(draft).release)
        new.writelines(
            line.rstrip(b"\n") + b"\n" for number, line in enumerate(old, 1) if number not in obsolete
        )
