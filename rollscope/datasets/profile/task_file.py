"""A task file, indexed in every way that a rollout may refer to one of its rows."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from rollscope.core.errors import InputError
from rollscope.core.wording import counted
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.reader import Keys
from rollscope.datasets.formats.values import (
    EXAMPLE_ID,
    NG_INDEX,
    OLD_INDEX,
    PROMPT,
    SPARE_IDS,
    as_id,
    as_label,
)
from rollscope.datasets.profile.templates import TemplatedPrompts
from rollscope.datasets.read import parquet
from rollscope.datasets.read.files import FileChangedError, Stamp, StrPath, display_name
from rollscope.datasets.read.lines import Progress, RowError, is_parquet, is_plain, lines_in
from rollscope.datasets.read.output import drafting, write_lines
from rollscope.datasets.read.rows import BadLines, Json, Row, dig, parse_row, strip_line
from rollscope.datasets.read.store import RowStore


class Reference(NamedTuple):
    """How a rollout names its task: a field and the value in it, its prompt's id, and verl's ground truth."""

    field: str
    value: TaskId | None
    prompt: str | None
    truth: TaskId | None
    read_prompt: Callable[[], Json]


_MOVED = "the index does not point at the rollouts' prompt in {}: joined by prompt instead."
_DISOWNED = (
    "the index points at another prompt in {}: counted as orphans. "
    "Naming the index with --task-key joins them all the same."
)
_TRUSTED = "the rollouts' prompt is not the one in {}: joined by index. Is it the right task file?"
_OTHER_TRUTH = "{} has the prompt, but with another ground truth than the rollouts' gts: counted as orphans."
_AMBIGUOUS = (
    "later rows of {} have the same prompt or id, and got no rollouts. --task-key can tell them apart."
)


class TaskFile:
    """The distinct rows of a task file, numbered in order.

    Attributes:
        ids: Each task's own index, or else its rank among distinct lines.
        groups: Each task's value in the column of the breakdown.
    """

    def __init__(self, path: str, keys: Keys, bad_lines: BadLines, progress: Progress | None = None) -> None:
        self.name = display_name(path)
        self.rows = RowStore()
        self.ids: list[TaskId] = []
        self.groups: list[str | None] = []
        self._keys = keys
        self._parquet = (Path(path).absolute(), Stamp.of(Path(path))) if is_parquet(path) else None
        self._line_numbers = array("q")
        self._truths: list[TaskId | None] = []
        self._with_prompt: dict[TaskId, list[int]] = {}
        self._prompts: list[str | None] = []
        self._by_field: dict[str, dict[TaskId, int]] = defaultdict(dict)
        self._by_rank: dict[TaskId, int] = {}
        self._by_line: dict[TaskId, int] = {}
        self._repeated: dict[str, set[TaskId]] = defaultdict(set)
        self._prompts_survive = False
        self._doubts: dict[str, set[TaskId]] = defaultdict(set)
        self._read(path, bad_lines, progress)
        if not self.ids:
            raise InputError(f"No tasks in {self.name}. {bad_lines.describe()}".strip())

    def join(self, references: Sequence[Reference]) -> list[int | None]:
        """The task of each reference, or None for an orphan."""
        # Some agents rewrite every prompt. Only when one comes back intact does a mismatch mean anything.
        self._prompts_survive |= any(reference.prompt in self._by_field[PROMPT] for reference in references)
        return list(map(self._find, references))

    def write_subset(self, output: StrPath, tasks: Iterable[int]) -> int:
        """Copy these tasks as they are, and count them."""
        if self._parquet:
            source, stamp = self._parquet
            if stamp.change(source) != "none":
                raise FileChangedError(self.name)
            if parquet.has_parquet_name(os.fspath(output)):
                rows = [self._line_numbers[task] - 1 for task in tasks]
                with drafting(output) as draft:
                    parquet.copy_rows(str(source), rows, draft)
                return len(rows)
            if columns := parquet.binary_columns(str(source)):
                raise InputError(f"JSONL would lose the bytes in {columns[0]!r}. Name a .parquet file.")
        return write_lines(output, (self.rows.line(task).removesuffix(b",") for task in tasks))

    def notes(self) -> list[str]:
        """What the user should know about the joins made so far."""
        return [
            f"For {counted(len(ids), 'task')} (such as {min(ids, key=str)}), {doubt.format(self.name)}"
            for doubt, ids in self._doubts.items()
        ]

    def _find(self, reference: Reference) -> int | None:
        field, value, prompt, _, _ = reference
        if value is None:
            return None
        if field == PROMPT and not self._keys.task:
            return self._by_prompt(reference)
        task, is_own_id = self._look_up(field, value), field in self._by_field
        if task is None and field in (NG_INDEX, OLD_INDEX):
            task = (self._by_rank if field == NG_INDEX else self._by_line).get(value)
        elif task is None and not is_own_id and prompt:
            return self._by_prompt(reference)
        if self._keys.task or not prompt or (task is None and is_own_id):
            return task
        if task is not None and self._prompts[task] in (None, prompt):
            return task
        if prompt not in self._by_field[PROMPT] and (inside := self._with_prompt_of(reference)):
            if task in inside:
                return task
            if len(inside) == 1:
                self._doubts[_MOVED].add(value)
                return inside[0]
        # The index and the prompt disagree, as they do once the task file is filtered or reordered.
        if prompt in self._by_field[PROMPT] and prompt not in self._repeated[PROMPT]:
            self._doubts[_MOVED].add(value)
            return self._by_field[PROMPT][prompt]
        if task is not None:
            self._doubts[_DISOWNED if self._prompts_survive else _TRUSTED].add(value)
        return None if self._prompts_survive else task

    def _with_prompt_of(self, reference: Reference) -> list[int]:
        """The tasks that have the rollout's prompt, as it is or inside a chat template."""
        if (prompt := reference.prompt or "") not in self._with_prompt:
            text = reference.read_prompt()
            self._with_prompt[prompt] = self._templated.tasks_in(text) if isinstance(text, str) else []
        return self._with_prompt[prompt]

    def _by_prompt(self, reference: Reference) -> int | None:
        tasks, truth = self._with_prompt_of(reference), reference.truth
        if tasks and truth is not None:
            alike, tasks = tasks, [task for task in tasks if self._truths[task] in (None, truth)]
            if not tasks:
                self._doubts[_OTHER_TRUTH].add(self.ids[alike[0]])
        if len(tasks) > 1:
            self._doubts[_AMBIGUOUS].add(self.ids[tasks[0]])
        return tasks[0] if tasks else None

    @cached_property
    def _templated(self) -> TemplatedPrompts:
        return TemplatedPrompts(prompt_of(self.rows.row(task)) for task in range(len(self.ids)))

    def _look_up(self, field: str, value: TaskId) -> int | None:
        task = self._by_field.get(field, {}).get(value)
        if task is not None and value in self._repeated[field]:
            self._doubts[_AMBIGUOUS].add(self.ids[task])
        return task

    def _read(self, path: str, bad_lines: BadLines, progress: Progress | None) -> None:
        plain = is_plain(path)
        seen: dict[bytes, int | None] = {}
        position = 0
        for number, offset, line in lines_in(path, progress):
            text = strip_line(line) if isinstance(line, bytes) else b"line %d" % number
            if not text:
                continue
            digest = blake2b(text, digest_size=16).digest()
            if seen.setdefault(digest, None) is None:
                try:
                    if (row := parse_row(line)) is not None:
                        seen[digest] = self._add(row, rank=len(seen) - 1)
                        self.rows.keep(path, offset if plain else text)
                        self._line_numbers.append(number)
                except RowError as error:
                    bad_lines.add(path, number, str(error))
                    # A damaged task keeps its rank, so that later ones keep theirs. A comment never had one.
                    if isinstance(line, bytes) and b'"' not in text:
                        del seen[digest]
                        continue
            if (task := seen[digest]) is not None:
                self._by_line[position] = task
            position += 1

    def _add(self, row: Row, rank: int) -> int:
        task, prompt = len(self.ids), prompt_id(prompt_of(row))
        fields = (self._keys.task,) if self._keys.task else (NG_INDEX, OLD_INDEX, EXAMPLE_ID, *SPARE_IDS)
        own = {name: value for name in fields if (value := as_id(dig(row, name), name)) is not None}
        for name, value in {PROMPT: prompt, **own}.items():
            if value is not None and self._by_field[name].setdefault(value, task) != task:
                self._repeated[name].add(value)
        if NG_INDEX not in own:
            self._by_rank[rank] = task
        self.ids.append(next((value for name, value in own.items() if name not in SPARE_IDS), rank))
        self._prompts.append(prompt)
        if prompt:
            self._with_prompt.setdefault(prompt, []).append(task)
        self._truths.append(as_id(dig(row, "reward_model.ground_truth"), "the ground truth"))
        group = dig(row, self._keys.group or "agent_ref.name")
        self.groups.append(None if group is None else as_label(group))
        return task
