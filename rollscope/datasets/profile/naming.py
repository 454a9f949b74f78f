"""Tell apart the tasks that rollouts call by one id."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from rollscope.core.wording import counted
from rollscope.datasets.formats.batch import Context, TaskId

Origin = tuple[Context, TaskId | None, int]
"""Rollouts that are surely of one task: their context, the task's id, and the first prompt's checksum."""

_SHARED_ID = (
    "the same id stands for different prompts or envs in different files, agents or steps: kept apart, "
    "with #2 after the second. Naming the id with --task-key joins them."
)
_SHARED_PROMPT = "the same prompt has several gts, uids or groups: kept apart as different tasks."


class Names:
    """The first task of an id keeps it as its name, and later ones become `<id>#2` and so on.

    Attributes:
        prompts_vary: The rollouts of one task have different prompts, so a prompt tells no tasks apart.
    """

    def __init__(self, origins: Sequence[Origin], prompt_of: Callable[[int], str | None]) -> None:
        self.prompts_vary = False
        self._origins, self._prompt_of = origins, prompt_of
        self._first_origin: dict[TaskId, int] = {}
        self._name_of_draw: dict[Hashable, TaskId] = {}
        self._kinds: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self._splits: dict[str, set[TaskId]] = defaultdict(set)

    def by_content(self, name: TaskId, origin: int) -> TaskId:
        """Set a task apart from those with another env, prompt or ground truth."""
        first = self._first_origin.setdefault(name, origin)
        if first == origin:
            return name
        (context, _, checksum), (earlier, _, its_checksum) = self._origins[origin], self._origins[first]
        if (context.env, context.truth, checksum) == (earlier.env, earlier.truth, its_checksum):
            return name
        if self.prompts_vary and checksum and context.env == earlier.env:
            return name
        if name not in self._kinds:
            self._numbered(name, name, self._content(first), "")
        return self._numbered(name, name, self._content(origin), _SHARED_ID if checksum else _SHARED_PROMPT)

    def by_draw(self, name: TaskId, context: Context) -> TaskId:
        """Name a group after its first prompt, apart from groups that look the same, as with two images."""
        draw = context.step, context.source, context.draw
        if draw not in self._name_of_draw:
            among = name, context.step, context.source
            self._name_of_draw[draw] = self._numbered(name, among, context.draw, _SHARED_PROMPT, mark="~")
        return self._name_of_draw[draw]

    def notes(self) -> list[str]:
        return [
            f"For {counted(len(names), 'task')} (such as {min(names, key=str)}), {why}"
            for why, names in self._splits.items()
        ]

    def _content(self, origin: int) -> Hashable:
        context, _, checksum = self._origins[origin]
        content = self._prompt_of(origin) if checksum and not self.prompts_vary else context.truth
        return content if context.env is None else (context.env, content)

    def _numbered(self, name: TaskId, among: Hashable, kind: Hashable, why: str, mark: str = "#") -> TaskId:
        if kind is None:
            return name
        kinds = self._kinds[among]
        if (number := kinds.setdefault(kind, len(kinds) + 1)) == 1:
            return name
        self._splits[why].add(name)
        return f"{name}{mark}{number}"
