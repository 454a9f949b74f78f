"""Tell apart the tasks that rollouts call by one id."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from rollscope.core.wording import counted
from rollscope.datasets.formats.batch import Context, TaskId

Origin = tuple[Context, TaskId | None, int]
"""Rollouts that are surely of one task: their context, the task's id, and the first prompt's checksum."""

_SHARED_ID = (
    "the same id stands for different prompts in different files, agents or steps: kept apart, with #2 after "
    "the second. Naming the id with --task-key joins them."
)
_SHARED_PROMPT = "the same prompt has several gts or uid prefixes: kept apart as different tasks."


class Names:
    """The first task of an id keeps it as its name, and later ones become `<id>#2` and so on."""

    def __init__(self, origins: Sequence[Origin], prompt_of: Callable[[int], str | None]) -> None:
        self._origins, self._prompt_of = origins, prompt_of
        self._first_origin: dict[TaskId, int] = {}
        self._kinds: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self._splits: dict[str, set[TaskId]] = defaultdict(set)

    def by_content(self, name: TaskId, origin: int) -> TaskId:
        """Apart from tasks with another prompt or ground truth. An origin that has neither is the first."""
        first = self._first_origin.setdefault(name, origin)
        if first == origin:
            return name
        (context, _, checksum), (first_context, _, first_checksum) = (
            self._origins[origin],
            self._origins[first],
        )
        if (context.truth, checksum) == (first_context.truth, first_checksum):
            return name
        if name not in self._kinds:
            self._numbered(name, name, self._content(first), "")
        return self._numbered(name, name, self._content(origin), _SHARED_ID if checksum else _SHARED_PROMPT)

    def by_draw(self, name: TaskId, context: Context) -> TaskId:
        """Apart from tasks of the same step that look the same, as they do when only an image differs."""
        among = name, context.step, context.source
        return self._numbered(name, among, context.draw, _SHARED_PROMPT, mark="~")

    def notes(self) -> list[str]:
        return [
            f"For {counted(len(names), 'task')} (such as {min(names, key=str)}), {why}"
            for why, names in self._splits.items()
        ]

    def _content(self, origin: int) -> Hashable:
        context, _, checksum = self._origins[origin]
        return self._prompt_of(origin) if checksum else context.truth

    def _numbered(self, name: TaskId, among: Hashable, kind: Hashable, why: str, mark: str = "#") -> TaskId:
        if kind is None:
            return name
        kinds = self._kinds[among]
        if (number := kinds.setdefault(kind, len(kinds) + 1)) == 1:
            return name
        self._splits[why].add(name)
        return f"{name}{mark}{number}"
