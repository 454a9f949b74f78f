"""A profile of files that are still being written, with a point of its curves for each step that ends."""

import math
import re
import time
from collections.abc import Iterator, Sequence

from rollscope.core.errors import InputError
from rollscope.datasets.live.feed import Feed
from rollscope.datasets.profile.curves import points_of
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.profile.notes import notes_on
from rollscope.datasets.profile.report import Report
from rollscope.datasets.profile.rewards import RewardProfile
from rollscope.datasets.profile.schema import ProfileConfig
from rollscope.datasets.read.files import FileChangedError, as_paths

QUIET_SECONDS = 3.0


class Follower:
    """A step has ended once a later one is there, or nothing has been written for `QUIET_SECONDS`.

    If it gains rollouts after all, it is given again, and so is every step after it. Rollouts without steps
    give the figures of all so far, with their number for a step.
    """

    def __init__(self, paths: Sequence[str], tasks: str | None, config: ProfileConfig) -> None:
        self._paths, self._tasks, self._config = paths, tasks, config
        self._remarks: list[str] = []
        self._told: set[str] = set()
        self._given: dict[int, tuple[float, ...]] = {}
        self._has_news, self._holds_back, self._news_at = False, False, -math.inf
        self._begin()

    def poll(self, *, is_last: bool = False) -> Iterator[tuple[int, Report]]:
        """Read what is new, and give the steps that have ended or changed."""
        try:
            self._read(is_last)
        except FileChangedError as change:
            self._remarks.append(str(change))
            self._begin()
            self._read(is_last)
        is_quiet = is_last or time.monotonic() >= self._news_at + QUIET_SECONDS
        if self._has_news or (self._holds_back and is_quiet):
            self._has_news = False
            yield from self._points(is_quiet)
            self._remarks += self._doubts()

    def remarks(self) -> list[str]:
        """What the user should know now. Each is given once, though the counts in it go on to rise."""
        by_kind = {re.sub(r"[\d,]+ \w+", "", remark): remark for remark in self._remarks}
        new = [remark for kind, remark in by_kind.items() if kind not in self._told]
        self._told |= by_kind.keys()
        self._remarks = []
        return new

    def profile(self) -> RewardProfile:
        paths = as_paths(self._paths)
        self._grouping.check_usable(paths)
        return RewardProfile(self._grouping, paths + ([self._tasks] if self._tasks else []))

    def _begin(self) -> None:
        self._feed = Feed(self._paths)
        self._grouping = Grouping(self._config, self._tasks, with_checksums=True)

    def _read(self, to_the_end: bool) -> None:
        for path, batch in self._feed.read(self._grouping, to_the_end=to_the_end):
            self._grouping.add(path, batch)
            self._has_news, self._news_at = True, time.monotonic()

    def _doubts(self) -> list[str]:
        grouping = self._grouping
        try:
            if grouping.origins:
                grouping.check_usable(self._paths)
        except InputError as error:
            return [str(error).partition("\n")[0]]
        return [*notes_on(grouping), *(f"Skipped {bad}" for bad in grouping.bad_lines.examples)]

    def _points(self, is_quiet: bool) -> Iterator[tuple[int, Report]]:
        steps = self._grouping.steps()
        self._holds_back = bool(steps) and not is_quiet
        by_task = self._grouping.by_task()
        if not steps and by_task["scored"].any():
            steps = {int(by_task["rollouts"].sum()): list(range(len(by_task)))}
        ended = dict(list(steps.items())[: -1 if self._holds_back else None])
        totals = {
            step: (by_task["rollouts"][tasks].sum(), by_task["total"][tasks].sum())
            for step, tasks in ended.items()
        }
        if changed := [step for step in ended if totals[step] != self._given.get(step)]:
            self._given |= totals
            yield from points_of(self._grouping, ended, since=changed[0])
