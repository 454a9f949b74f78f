"""The output of `collect`: appended a row at a time, so that a run can be killed anywhere and resumed."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.values import NG_INDEX
from rollscope.datasets.read.lines import RowError
from rollscope.datasets.read.rows import Json, Row, parse_row
from rollscope.loggers.files import AppendFile, Claim
from rollscope.servers.agents import Agent
from rollscope.servers.tasks import (
    CONFIGURED_MODEL,
    NO_PERSIST,
    ROLLOUT_INDEX,
    TASK_DIGEST,
    Job,
    agent_named_in,
    has_failed,
    is_final,
)

_OPENING = f'{{"{NG_INDEX}"'.encode()
_NEW_OUTPUT = "It is left as it was; choose another --output"


class Journal:
    """The output file, locked until `stack` closes. `to_do` has the jobs that it lacks or that may retry."""

    def __init__(self, path: Path, agents: Mapping[Job, Agent], stack: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"--output {path} is not a regular file")
        if path.suffix == ".gz":
            advice = "collect plain JSONL, then compress it"
            raise InputError(f"--output {path}: a gzip file cannot be resumed; {advice}")
        self._path, self._stack = path, stack
        self._obsolete_lines: set[int] = set()
        self._ends_in_mid_line = False
        self.models = _Models()
        self.failed_for_good = 0
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
            stack.callback(Claim(path).release)
            done = self._finished(agents)
            for agent in set(agents.values()):
                self._refuse_another_model(agent.reference | agent.configured)
            self.to_do = [job for job in agents if job.key not in done]
            if not self.to_do:
                self._compact()

    def save(self, row: Row) -> None:
        if not has_failed(row):
            self._refuse_another_model(row)
            self.models.add(row)
        if not row.get(NO_PERSIST):
            with self._writing(". Run again to resume"):
                self._file.append(json.dumps(row).encode() + b"\n")

    @cached_property
    def _file(self) -> AppendFile:
        """Open the file only for the first row, which may yet show that it must stay as it is."""
        self._compact()
        return self._stack.enter_context(closing(AppendFile(self._path)))

    def _finished(self, agents: Mapping[Job, Agent]) -> set[tuple[TaskId, int]]:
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
                self._ends_in_mid_line = not line.endswith(b"\n")
                try:
                    if (row := parse_row(line)) is not None:
                        yield number, row
                except RowError as error:
                    if not (self._ends_in_mid_line and line.startswith(_OPENING[: len(line)])):
                        advice = f"{_NEW_OUTPUT}, or mend the line"
                        raise InputError(f"{self._path}:{number}: {error}. {advice}") from None
                    self._obsolete_lines.add(number)  # the last run was killed in mid-write

    def _refuse_another_model(self, row: Row) -> None:
        if change := self.models.change_in(row):
            raise InputError(f"{self._path} was collected from {change}. Choose another --output")

    def _compact(self) -> None:
        """Swap in a copy without the obsolete lines, atomically and already locked."""
        path, obsolete = self._path, self._obsolete_lines
        if not (obsolete or self._ends_in_mid_line):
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


def _conflict(row: Row, digest: str, agent: str | None) -> str | None:
    if row.get(TASK_DIGEST, digest) != digest:
        return f"for a different task {row[NG_INDEX]}: the task file has changed"
    if agent and not has_failed(row) and (earlier := agent_named_in(row)) not in (None, agent):
        return f"from {earlier}, not {agent}"
    return None


class _Source(NamedTuple):
    field: str
    agent: str | None
    asked_for: str | None  # a task may choose its own model

    def overlaps(self, other: "_Source") -> bool:
        """Say whether two agents may be the same. One that was given as a URL has no name, and may be any."""
        same_agent = self.agent == other.agent or None in (self.agent, other.agent)
        return same_agent and (self.field, self.asked_for) == (other.field, other.asked_for)


class _Models:
    """The models of a file's scored rollouts, as configured and as the replies name them."""

    def __init__(self) -> None:
        self._names: defaultdict[_Source, set[str]] = defaultdict(set)
        self._checked: set[_Source] = set()

    def add(self, row: Row) -> None:
        for source, name in _models_in(row):
            self._names[source].add(name)

    def change_in(self, row: Row) -> str | None:
        """Describe a change of model in an agent's first row. Later, a router may well name another."""
        for source, name in _models_in(row):
            if source not in self._checked:
                earlier = {
                    old for other in self._names if source.overlaps(other) for old in self._names[other]
                }
                if earlier and name not in earlier:
                    return f"the model {_listed(earlier)}, and {source.field} is now {name!r}"
                self._checked.add(source)
        return None

    def mixtures(self) -> list[str]:
        return [_listed(names) for names in self._names.values() if len(names) > 1]


def _models_in(row: Row) -> Iterator[tuple[_Source, str]]:
    agent = agent_named_in(row)
    if configured := row.get(CONFIGURED_MODEL):
        yield _Source("the configured one", agent, None), str(configured)
    if replied := _model_of(row.get("response")):
        yield _Source("the one that replies", agent, _model_of(row.get("responses_create_params"))), replied


def _model_of(node: Json) -> str | None:
    return str(node["model"]) if isinstance(node, dict) and node.get("model") else None


def _listed(names: set[str]) -> str:
    return " and ".join(map(repr, sorted(names)))
