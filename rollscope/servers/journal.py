"""The output of `collect`: appended a row at a time, so that a run can be killed anywhere and resumed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.values import NG_INDEX
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Row, parse_row
from rollscope.loggers.files import AppendFile, Claim
from rollscope.servers.agents import Agent
from rollscope.servers.failures import has_failed, is_final, is_kept
from rollscope.servers.models import ModelLedger
from rollscope.servers.tasks import ROLLOUT_INDEX, TASK_DIGEST, Job, agent_named_in

_NEW_OUTPUT = "It is left as it was; choose another --output"


class Journal:
    """Holds the file until `stack` closes. Jobs that failed last time are to do again, unless for good."""

    def __init__(self, path: Path, agents: Mapping[Job, Agent], stack: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"--output {path} is not a regular file")
        if path.suffix == ".gz":
            raise InputError(
                f"--output {path}: a gzip file cannot be resumed; collect plain JSONL, then compress it"
            )
        self._path, self._stack = path, stack
        self._obsolete_lines: set[int] = set()
        self.models = ModelLedger()
        self.failed_for_good = 0
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
            stack.callback(Claim(path).release)
            done = self._survey(agents)
            for agent in set(agents.values()):
                self._refuse_another_model(agent.signature())
            self.to_do = [job for job in agents if job.key not in done]
            if not self.to_do:
                self._tidy()

    def save(self, row: Row) -> None:
        if not has_failed(row):
            self._refuse_another_model(row)
            self.models.add(row)
        if is_kept(row):
            with self._writing(". Run again to resume"):
                self._file.append(json.dumps(row).encode() + b"\n")

    @cached_property
    def _file(self) -> AppendFile:
        """Opened at the first row, which may yet show that the file must stay as it is."""
        self._tidy()
        return self._stack.enter_context(closing(AppendFile(self._path)))

    def _survey(self, agents: Mapping[Job, Agent]) -> set[tuple[TaskId, int]]:
        """Return the rollouts that are done."""
        tasks = {job.task_index: (job.digest, agent.name) for job, agent in agents.items()}
        wanted, done = {job.key for job in agents}, set()
        for number, row in self._rows():
            task, repeat = row.get(NG_INDEX), row.get(ROLLOUT_INDEX)
            if not (isinstance(task, int | str) and isinstance(repeat, int)):
                raise InputError(f"{self._path}:{number} is not a rollout that collect wrote. {_NEW_OUTPUT}")
            if task in tasks and (conflict := _conflict(row, *tasks[task])):
                raise InputError(f"{self._path}:{number} was collected {conflict}. {_NEW_OUTPUT}")
            if not has_failed(row):
                self.models.add(row)
            elif (task, repeat) in wanted:
                if not is_final(row):
                    self._obsolete_lines.add(number)
                    continue
                self.failed_for_good += 1
            done.add((task, repeat))
        return done

    def _rows(self) -> Iterator[tuple[int, Row]]:
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if (row := parse_row(line)) is not None:
                        yield number, row
                except RowError as error:
                    if line.endswith(b"\n") or not _starts_like_ours(line):
                        raise InputError(
                            f"{self._path}:{number}: {error}. {_NEW_OUTPUT}, or mend the line"
                        ) from None
                    self._obsolete_lines.add(number)  # the last run was killed in mid-write

    def _refuse_another_model(self, row: Row) -> None:
        if change := self.models.change_in(row):
            raise InputError(f"{self._path} was collected from {change}. Choose another --output")

    def _tidy(self) -> None:
        """Swap in a copy without the obsolete lines, atomically and already locked."""
        path, obsolete = self._path, self._obsolete_lines
        if not (obsolete or _lacks_final_newline(path)):
            return
        with replacing(path, is_only_writer=True) as draft, path.open("rb") as old, draft.open("wb") as new:
            self._stack.callback(Claim(draft).release)
            new.writelines(
                line.rstrip(b"\n") + b"\n" for number, line in enumerate(old, 1) if number not in obsolete
            )

    @contextmanager
    def _writing(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}{advice}") from error


def _starts_like_ours(line: bytes) -> bool:
    opening = f'{{"{NG_INDEX}"'.encode()
    return line.startswith(opening) or opening.startswith(line)


def _conflict(row: Row, digest: str, agent: str | None) -> str | None:
    if row.get(TASK_DIGEST, digest) != digest:
        return f"for a different task {row[NG_INDEX]}: the task file has changed"
    if agent and not has_failed(row) and (earlier := agent_named_in(row)) not in (None, agent):
        return f"from {earlier}, not {agent}"
    return None


def _lacks_final_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read() not in (b"", b"\n")
