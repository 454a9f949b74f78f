"""Profile files that are still being written, with a point of the curves for each step that ends."""

import math
import re
import time
from collections.abc import Iterator, Sequence

from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.live.feed import Feed
from rollscope.datasets.profile.curves import Curves
from rollscope.datasets.profile.grouping import REPEAT, Grouping
from rollscope.datasets.profile.notes import check_usable, notes_on, why_unusable
from rollscope.datasets.profile.report import Report, prefixed
from rollscope.datasets.profile.rewards import RewardProfile
from rollscope.datasets.read.files import FileChangedError, as_paths, files_among

QUIET_SECONDS = 3.0


class Follower:
    """Gives a step once a later one is there, or nothing has been written for `QUIET_SECONDS`.

    If it gains rollouts after all, it is given again, and so is every step after it. Rollouts without steps
    give the figures of all so far, with their number for a step.
    """

    def __init__(self, paths: Sequence[str], tasks: str | None, config: ProfileConfig) -> None:
        as_paths(paths)
        self._paths, self._tasks, self._config = paths, tasks, config
        self._remarks: list[str] = []
        self._told: set[str] = set()
        self._given: dict[int, object] = {}
        self._news_at = -math.inf
        self._rollouts = self._rollouts_noted = 0
        self._begin()

    def poll(self, *, is_last: bool = False) -> Iterator[tuple[int, Report]]:
        """Read what is new, and give the steps that have ended or changed."""
        try:
            self._read(is_last)
        except FileChangedError as change:
            before = self._rollouts
            self._begin()
            self._read(is_last)
            self._remarks.append(f"{change} There were {before:,} rollouts, and are now {self._rollouts:,}.")
        if self._changed:
            is_new = False
            for step, report in self._points(is_last or time.monotonic() >= self._news_at + QUIET_SECONDS):
                totals = report["rollouts"], report.get("reward/mean")
                if is_new := is_new or totals != self._given.get(step):
                    self._given[step] = totals
                    yield step, prefixed("profile", report)
        self._remarks += [f"Skipped {bad}" for bad in self._grouping.bad_lines.examples]
        if self._rollouts > 1.25 * self._rollouts_noted:  # notes take a look at every task
            self._rollouts_noted = self._rollouts
            problem = why_unusable(self._grouping, self._paths)
            self._remarks += problem.splitlines()[:1] if problem else notes_on(self._grouping)

    def remarks(self) -> list[str]:
        """List what the user should know now. Each is given once, though the counts in it go on to rise."""
        by_kind = {re.sub(r"[\d,]+ \w+", "", remark): remark for remark in self._remarks}
        new = [remark for kind, remark in by_kind.items() if kind not in self._told]
        self._told |= by_kind.keys()
        self._remarks = []
        return new

    def profile(self) -> RewardProfile:
        check_usable(self._grouping, self._paths)
        return RewardProfile(self._grouping, [*files_among(self._paths), *filter(None, [self._tasks])])

    def _begin(self) -> None:
        self._grouping = Grouping(self._config, self._tasks)
        self._feed, self._curves = Feed(self._paths, self._grouping, keeps_rows=True), Curves()
        self._changed: set[object] = set()
        self._rollouts = self._rollouts_noted = 0

    def _read(self, to_the_end: bool) -> None:
        for path, batch in self._feed.read(to_the_end=to_the_end):
            self._rollouts += int((self._grouping.add(path, batch) != REPEAT).sum())
            self._changed |= {context.step for context in batch.contexts}
            self._news_at = time.monotonic()

    def _points(self, is_quiet: bool) -> Iterator[tuple[int, Report]]:
        grouping, changed = self._grouping, self._changed
        if not (steps := grouping.steps()):
            self._changed = set()
            if grouping.by_origin["graded"].any():
                outcomes = grouping.outcomes()
                yield int(outcomes.tally["rollouts"].sum()), Curves().point(0, outcomes)
            return
        ended = steps if is_quiet else steps[:-1]
        self._changed = changed.intersection(steps[len(ended) :])
        if (first := next((step for step in ended if step in changed), None)) is None:
            return
        if first < self._curves.step:
            self._curves, first = Curves(), steps[0]
        for step in ended[ended.index(first) :]:
            yield step, self._curves.point(step, grouping.outcomes(step))
