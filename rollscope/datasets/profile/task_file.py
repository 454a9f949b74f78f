"""Join rollouts to the rows of a task file."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from rollscope.core.errors import InputError
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.prompts import prompt_id, prompt_of
from rollscope.datasets.formats.values import INDEXES, NG_INDEX, OLD_INDEX, PROMPT, SPARE_IDS, as_id, as_label
from rollscope.datasets.profile.origins import Origins
from rollscope.datasets.profile.templates import TemplatedPrompts
from rollscope.datasets.read import parquet
from rollscope.datasets.read.files import FileChangedError, Stamp, StrPath, display_name
from rollscope.datasets.read.lines import Progress, RowError, is_parquet, lines_in
from rollscope.datasets.read.output import drafting, write_lines
from rollscope.datasets.read.rows import BadLines, Row, dig, parse_row, strip_line
from rollscope.datasets.read.store import RowStore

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
    """Numbers the distinct rows of a task file, and indexes them in every way that a rollout may name one.

    Attributes:
        ids: Each task's own index, or else its rank among distinct lines.
        groups: Each task's value in the column of the breakdown.
        caveats: What the user should know about the joins so far, and of which ids.
    """

    def __init__(
        self, path: str, config: ProfileConfig, bad_lines: BadLines, progress: Progress | None
    ) -> None:
        self.name, self.rows, self._config = display_name(path), RowStore(), config
        self.ids: list[TaskId] = []
        self.groups: list[str | None] = []
        self.caveats: dict[str, set[TaskId]] = defaultdict(set)
        self._parquet = (Path(path).absolute(), Stamp.of(path)) if is_parquet(path) else None
        self._line_numbers = array("q")
        self._prompts: list[str | None] = []
        self._truths: list[TaskId | None] = []
        self._with_prompt: dict[str, list[int]] = {}
        self._in_template: dict[str, list[int]] = {}
        self._by_field: dict[str, dict[TaskId, list[int]]] = defaultdict(dict)
        self._by_position: dict[str, dict[TaskId, int]] = {NG_INDEX: {}, OLD_INDEX: {}}
        self._prompts_survive = False
        self._read(path, bad_lines, progress)
        if not self.ids:
            raise InputError(f"No tasks in {self.name}. {bad_lines.describe()}".strip())

    def join(self, origins: Origins, numbers: range) -> list[int | None]:
        """Find the task of each of these origins, or None for an orphan."""
        prompts = {
            n: str(origins[n].id) if origins[n].context.field == PROMPT else prompt_id(origins.prompt(n))
            for n in numbers
        }
        # Some agents rewrite every prompt. Only when one comes back intact does a mismatch mean anything.
        self._prompts_survive |= any(prompt in self._with_prompt for prompt in prompts.values())
        return [self._find(origins, number, prompt) for number, prompt in prompts.items()]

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

    def _find(self, origins: Origins, number: int, prompt: str | None) -> int | None:
        context, value = origins[number].context, origins[number].id
        if value is None:
            return None
        has_field = context.field in self._by_field
        task = self._first_of(self._by_field[context.field].get(value, [])) if has_field else None
        if task is None and context.field in self._by_position:
            task = self._by_position[context.field].get(value)
        elif not has_field and prompt:
            return self._with_truth(self._tasks_with(prompt, origins, number), context.truth)
        if self._config.task_key or not prompt or (task is None and has_field):
            return task
        if task is not None and self._prompts[task] in (None, prompt):
            return task
        alike = self._tasks_with(prompt, origins, number)
        if task in alike:
            return task
        # The index and the prompt disagree, as they do once the task file is filtered or reordered.
        if len(alike) == 1:
            self._add_caveat(_MOVED, value)
            return alike[0]
        if task is not None:
            self._add_caveat(_DISOWNED if self._prompts_survive else _TRUSTED, value)
        return None if self._prompts_survive else task

    def _tasks_with(self, prompt: str, origins: Origins, number: int) -> list[int]:
        """List the tasks that have an origin's prompt, as it is or inside a chat template."""
        if prompt not in self._with_prompt and prompt not in self._in_template:
            text = origins.prompt(number)
            self._in_template[prompt] = self._templated.tasks_in(text) if isinstance(text, str) else []
        return self._with_prompt.get(prompt) or self._in_template[prompt]

    def _with_truth(self, alike: list[int], truth: TaskId | None) -> int | None:
        tasks = [task for task in alike if truth is None or self._truths[task] in (None, truth)]
        if alike and not tasks:
            self._add_caveat(_OTHER_TRUTH, self.ids[alike[0]])
        return self._first_of(tasks)

    def _first_of(self, tasks: list[int]) -> int | None:
        if len(tasks) > 1:
            self._add_caveat(_AMBIGUOUS, self.ids[tasks[0]])
        return tasks[0] if tasks else None

    def _add_caveat(self, template: str, task: TaskId) -> None:
        self.caveats[template.format(self.name)].add(task)

    @cached_property
    def _templated(self) -> TemplatedPrompts:
        return TemplatedPrompts(prompt_of(self.rows.row(task)) for task in range(len(self.ids)))

    def _read(self, path: str, bad_lines: BadLines, progress: Progress | None) -> None:
        seen: dict[bytes, int | None] = {}
        position = 0
        for number, place, line in lines_in(path, progress):
            if not (text := strip_line(line)):
                continue
            digest = blake2b(text, digest_size=16).digest()
            if seen.setdefault(digest, None) is None:
                try:
                    if (row := parse_row(line)) is not None:
                        seen[digest] = self._add(row, rank=len(seen) - 1)
                        self.rows.keep(path, place)
                        self._line_numbers.append(number)
                except RowError as error:
                    bad_lines.add(path, number, str(error))
                    # A damaged task keeps its rank, so that later ones keep theirs. A comment never had one.
                    if b'"' not in text:
                        del seen[digest]
                        continue
            if (task := seen[digest]) is not None:
                self._by_position[OLD_INDEX][position] = task
            position += 1

    def _add(self, row: Row, rank: int) -> int:
        task, prompt, key = len(self.ids), prompt_id(prompt_of(row)), self._config.task_key
        fields = (key,) if key else (*INDEXES, *SPARE_IDS)
        own = {name: value for name in fields if (value := as_id(dig(row, name), name)) is not None}
        for name, value in own.items():
            self._by_field[name].setdefault(value, []).append(task)
        if NG_INDEX not in own:
            self._by_position[NG_INDEX][rank] = task
        if prompt:
            self._with_prompt.setdefault(prompt, []).append(task)
        self.ids.append(next((value for name, value in own.items() if name not in SPARE_IDS), rank))
        self._prompts.append(prompt)
        self._truths.append(as_id(dig(row, "reward_model.ground_truth"), "the ground truth"))
        group = dig(row, self._config.by or "agent_ref.name")
        self.groups.append(None if group is None else as_label(group))
        return task
