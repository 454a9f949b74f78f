"""A rollout as the templates see it, and what the list shows of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rollscope.core.wording import format_cell
from rollscope.datasets.formats.conversation import Conversation, Entry, conversation_of
from rollscope.datasets.formats.prompts import prompt_of, shared_length
from rollscope.datasets.profile.figures import finite
from rollscope.datasets.profile.verdicts import VERDICTS
from rollscope.viewer.index import Snapshot
from rollscope.viewer.marks import matches, with_matches
from rollscope.viewer.search import texts_of

_EXCERPT_LETTERS = 200
_LEAD_LETTERS = 30
_LONG_PREAMBLE = 60


@dataclass
class Rollout:
    """Numbers count from 1. `pattern` is what is being searched for."""

    snapshot: Snapshot
    index: int
    pattern: re.Pattern[str] | None = None

    def __post_init__(self) -> None:
        snapshot = self.snapshot
        task = snapshot.task[self.index]
        self.number, self.address = self.index + 1, snapshot.index.address(self.index)
        self.source = snapshot.index.source(self.index)
        self.reward = finite(snapshot.reward[self.index])
        self.outcome = str(snapshot.outcome[self.index])
        self.cut_off = bool(snapshot.cut_off[self.index])
        self.task = snapshot.labels[task]
        self.task_mean = finite(snapshot.task_mean[task])
        self.verdict = VERDICTS[snapshot.task_verdict[task]]

    @property
    def reward_text(self) -> str:
        """Round the reward, unless that would make a failure look like the reward that passes."""
        if self.reward is None:
            return "unscored"
        text = format_cell(self.reward)
        is_misleading = self.outcome == "fail" and text == format_cell(
            self.snapshot.summary["pass_threshold"]
        )
        return repr(self.reward) if is_misleading else text

    @property
    def why_unscored(self) -> str | None:
        return self.snapshot.index.why_unscored(self.index) if self.reward is None else None

    @cached_property
    def conversation(self) -> Conversation:
        return self.snapshot.index.conversation(self.index)

    @cached_property
    def marked_entries(self) -> list[Entry]:
        return with_matches(self.conversation.entries, self.pattern)

    @cached_property
    def prompt(self) -> str:
        """Give the user's words, and then the rest of the prompt, in case only that differs."""
        row = self.snapshot.index.row(self.index)
        entries = conversation_of({"prompt": prompt_of(row, self.task.partition("@")[0])}).entries
        if not entries:  # the environment spoke first, in the response
            entries = [entry for entry in self.conversation.entries if entry.name == "user"][:1]
        entries.sort(key=lambda entry: entry.name != "user")
        return " · ".join(value for entry in entries for kind, value in entry.parts if kind == "text")

    def excerpt(self, among: Sequence[str]) -> str:
        """Give the first match of the search, or else the prompt from where it differs from its like."""
        if self.pattern:
            for text in (text for entry in self.conversation.entries for text in texts_of(entry)):
                if match := self.pattern.search(text):
                    return matches(_from(text, match.start(), match.end()), self.pattern)
        shared = max((shared_length(self.prompt, text) for text in among if text != self.prompt), default=0)
        return _from(self.prompt, shared if shared > _LONG_PREAMBLE else 0)


def _from(text: str, at: int, end: int = 0) -> str:
    """Cut an excerpt that starts at a word a little before `at`."""
    start = max(at - _LEAD_LETTERS, 0)
    start = start and (text.find(" ", start, at) + 1 or start)
    return "… " * bool(start) + text[start : max(start + _EXCERPT_LETTERS, end)]
