"""A task file, indexed in every way that a rollout may refer to one of its rows."""

from collections import defaultdict
from hashlib import blake2b

from rollscope.core.errors import InputError
from rollscope.datasets.batch import TaskId
from rollscope.datasets.formats import (
    EXAMPLE_ID,
    NG_INDEX,
    OLD_INDEX,
    PROMPT,
    SPARE_IDS,
    Keys,
    as_id,
    as_label,
)
from rollscope.datasets.prompts import prompt_id, prompt_of
from rollscope.datasets.rows import BadLines, Row, dig, parse_row, strip_line
from rollscope.datasets.sources import Progress, RowError, display_name, is_plain, lines_in
from rollscope.datasets.store import RowStore
from rollscope.datasets.wording import counted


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
        self._prompts: list[str | None] = []
        self._by_field: dict[str, dict[TaskId, int]] = defaultdict(dict)
        self._by_rank: dict[TaskId, int] = {}
        self._by_line: dict[TaskId, int] = {}
        self._repeated: dict[str, set[TaskId]] = defaultdict(set)
        self._ambiguous: set[int] = set()
        self._moved: set[TaskId] = set()
        self._disputed: set[TaskId] = set()
        self._read(path, bad_lines, progress)
        if not self.ids:
            raise InputError(f"No tasks in {self.name}. {bad_lines.describe()}".strip())

    def find(self, field: str, value: TaskId, prompt: str | None) -> int | None:
        """The task of a rollout that has this `value` in `field`, and this prompt."""
        task = self._look_up(field, value)
        if task is None and field == NG_INDEX:
            task = self._by_rank.get(value)
        elif task is None and field == OLD_INDEX:
            task = self._by_line.get(value)
        elif task is None and field not in self._by_field and prompt:
            return self._look_up(PROMPT, prompt)
        if task is None or self._keys.task or not prompt or self._prompts[task] in (None, prompt):
            return task
        # The index points at another prompt, as happens when the task file is edited after collecting.
        if prompt in self._by_field[PROMPT] and prompt not in self._repeated[PROMPT]:
            self._moved.add(value)
            return self._by_field[PROMPT][prompt]
        self._disputed.add(value)
        return task

    def notes(self) -> list[str]:
        """What the user should know about the joins made so far."""
        doubts = (
            (self._moved, f"the index points at another prompt in {self.name}; joined by prompt instead."),
            (self._disputed, f"the rollouts' prompt is not the one in {self.name}; is it the right file?"),
            (
                {self.ids[task] for task in self._ambiguous},
                f"other rows of {self.name} have the same prompt or id, and this first one got the rollouts; "
                "--task-key can tell them apart.",
            ),
        )
        return [
            f"For {counted(len(ids), 'task')} (such as {min(ids, key=str)}), {doubt}"
            for ids, doubt in doubts
            if ids
        ]

    def _look_up(self, field: str, value: TaskId) -> int | None:
        task = self._by_field.get(field, {}).get(value)
        if task is not None and value in self._repeated[field]:
            self._ambiguous.add(task)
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
            # A bad line keeps its rank, so that the tasks after it keep theirs.
            if seen.setdefault(digest, None) is None:
                try:
                    if (row := parse_row(line)) is not None:
                        seen[digest] = self._add(row, rank=len(seen) - 1)
                        self.rows.keep(path, offset if plain else text)
                except RowError as error:
                    bad_lines.add(path, number, str(error))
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
        group = dig(row, self._keys.group or "agent_ref.name")
        self.groups.append(None if group is None else as_label(group))
        return task
