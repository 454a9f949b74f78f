"""Present a rollout to the templates, with the excerpt that the list shows of it."""

import re
from collections.abc import Sequence
from functools import cached_property

from rollscope.core.wording import format_cell
from rollscope.datasets.formats.conversation import Conversation, Entry, conversation_of
from rollscope.datasets.formats.prompts import prompt_of, shared_length
from rollscope.datasets.formats.reader import why_unscored
from rollscope.datasets.profile.figures import finite
from rollscope.datasets.profile.verdicts import VERDICTS
from rollscope.datasets.read.store import full_row
from rollscope.viewer.index import Snapshot
from rollscope.viewer.marks import matches, with_matches
from rollscope.viewer.search import texts_of

_EXCERPT_LETTERS = 200
_LEAD_LETTERS = 30
_LONG_PREAMBLE = 60


class Rollout:
    """Reads its line only when a page asks. `number` counts from 1, and `pattern` is what is searched for."""

    def __init__(self, snapshot: Snapshot, index: int, pattern: re.Pattern[str] | None) -> None:
        self._snapshot, self.index, self._pattern = snapshot, index, pattern
        row, task = snapshot.table[index], snapshot.task[index]
        self.number, self.address, self._trace = index + 1, snapshot.address(index), row["trace"]
        self.source = f"{snapshot.index.rows.file_name(index)}:{row['line']}"
        self.reward, self.cut_off = finite(row["reward"]), row["cut_off"] == 1
        self.outcome = str(snapshot.outcome[index])
        self.task, self.task_mean = snapshot.labels[task], finite(snapshot.task_mean[task])
        self.verdict = VERDICTS[snapshot.task_verdict[task]]

    @property
    def reward_text(self) -> str:
        """Round the reward, unless that would make a failure look like the reward that passes."""
        text, passing = format_cell(self.reward), format_cell(self._snapshot.summary["pass_threshold"])
        return repr(self.reward) if self.outcome == "fail" and text == passing else text or "unscored"

    @property
    def why_unscored(self) -> str:
        return why_unscored(self._line, self._snapshot.index.grouping.config, self._trace)

    @cached_property
    def _line(self) -> bytes:
        return self._snapshot.index.lines([self.index])[0]

    @cached_property
    def conversation(self) -> Conversation:
        return self._snapshot.index.conversation(self.index, self._line)

    @cached_property
    def marked_entries(self) -> list[Entry]:
        return [with_matches(e, self._pattern) if self._pattern else e for e in self.conversation.entries]

    @cached_property
    def prompt(self) -> str:
        """Give the user's words, and then the rest of the prompt, in case only that differs."""
        prompt = prompt_of(full_row(self._line), self.task.partition("@")[0])
        entries = conversation_of({"prompt": prompt}).entries
        if not entries:  # the environment spoke first, in the response
            entries = [entry for entry in self.conversation.entries if entry.name == "user"][:1]
        entries.sort(key=lambda entry: entry.name != "user")
        return " · ".join(value for entry in entries for kind, value in entry.parts if kind == "text")

    def excerpt(self, among: Sequence[str]) -> str:
        """Give the first match of the search, or else the prompt from where it differs from its like."""
        if self._pattern:
            for text in (text for entry in self.conversation.entries for text in texts_of(entry)):
                if match := self._pattern.search(text):
                    return matches(_from(text, match.start(), match.end()), self._pattern)
        shared = max((shared_length(self.prompt, text) for text in among if text != self.prompt), default=0)
        return _from(self.prompt, shared if shared > _LONG_PREAMBLE else 0)


def _from(text: str, at: int, end: int = 0) -> str:
    """Cut an excerpt that starts at a word a little before `at`."""
    start = max(at - _LEAD_LETTERS, 0)
    start = start and (text.find(" ", start, at) + 1 or start)
    return "… " * bool(start) + text[start : max(start + _EXCERPT_LETTERS, end)]
