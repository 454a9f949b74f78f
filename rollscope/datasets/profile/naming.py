"""Tell apart the tasks that rollouts call by one id."""

from collections import defaultdict
from collections.abc import Hashable

from rollscope.datasets.formats.batch import Context, TaskId
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.profile.origins import Origins

_SHARED_ID = (
    "the same id stands for different prompts or envs in different files, agents or steps: kept apart, "
    "with #2 after the second. Naming the id with --task-key joins them."
)
_SHARED_PROMPT = "the same prompt has several gts, uids or groups: kept apart as different tasks."


class Names:
    """Lets the first task of an id keep it as its name, and calls later ones `<id>#2` and so on.

    Attributes:
        caveats: What the user should know, and of which ids.
    """

    def __init__(self, origins: Origins) -> None:
        self.caveats: dict[str, set[TaskId]] = defaultdict(set)
        self._origins = origins
        self._first_origin: dict[TaskId, int] = {}
        self._name_of_draw: dict[Hashable, TaskId] = {}
        self._kinds: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def by_content(self, name: TaskId, origin: int) -> TaskId:
        """Set a task apart from those with another env, prompt or ground truth."""
        if (first := self._first_origin.setdefault(name, origin)) == origin:
            return name
        new, old = self._origins[origin], self._origins[first]
        is_alike = new.context.truth == old.context.truth and new.checksum == old.checksum
        may_vary = new.checksum and self._origins.reworded is not None
        if new.context.env == old.context.env and (is_alike or may_vary):
            return name
        if name not in self._kinds:
            self._numbered(name, name, self._content(first), "")
        return self._numbered(
            name, name, self._content(origin), _SHARED_ID if new.checksum else _SHARED_PROMPT
        )

    def by_draw(self, name: TaskId, context: Context) -> TaskId:
        """Name a group after its first prompt, apart from groups that look the same, as with two images."""
        draw = context.step, context.source, context.draw
        if draw not in self._name_of_draw:
            among = name, context.step, context.source
            self._name_of_draw[draw] = self._numbered(name, among, context.draw, _SHARED_PROMPT, mark="~")
        return self._name_of_draw[draw]

    def _content(self, origin: int) -> Hashable:
        context, checksum = self._origins[origin].context, self._origins[origin].checksum
        by_prompt = checksum and self._origins.reworded is None  # prompts that vary tell no tasks apart
        content = prompt_id(self._origins.prompt(origin)) if by_prompt else context.truth
        return content if context.env is None else (context.env, content)

    def _numbered(self, name: TaskId, among: Hashable, kind: Hashable, why: str, mark: str = "#") -> TaskId:
        if kind is None:
            return name
        kinds = self._kinds[among]
        if (number := kinds.setdefault(kind, len(kinds) + 1)) == 1:
            return name
        self.caveats[why].add(name)
        return f"{name}{mark}{number}"
