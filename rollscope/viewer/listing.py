"""Choose and sort the rollouts of a page. It all lives in the address, so any view can be shared."""

from typing import Literal
from urllib.parse import urlencode

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from rollscope.datasets.formats.batch import Indices
from rollscope.datasets.profile.verdicts import VERDICTS, Verdict
from rollscope.viewer.index import Snapshot


class Listing(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    search: str | None = None
    outcome: Literal["pass", "fail", "unscored"] | None = None
    task: str | None = None
    verdict: Verdict | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    below_reward: float | None = None
    unscored: bool = False
    sort: Literal["task", "reward", "verdict", "mean", "rollout"] = "task"
    descending: bool = False
    page: PositiveInt = 1

    @property
    def is_filtered(self) -> bool:
        return bool(self.model_dump(exclude_defaults=True, exclude={"sort", "descending", "page"}))

    def fields(self, **changes: str | float | None) -> dict[str, object]:
        """List what sets this listing apart, with some changes. Its page is 1 unless they name one."""
        return self.model_copy(update={"page": 1, **changes}).model_dump(exclude_defaults=True)

    def task_query(self, task: str, page: int = 1) -> str:
        """Address a task's page, where the list's own `task` and `page` are `list_task` and `list_page`."""
        fields = self.fields(page=self.page)
        own = {f"list_{name}": fields.pop(name) for name in ("task", "page") if name in fields}
        return f"?{urlencode({'task': task} | ({'page': page} if page > 1 else {}) | fields | own)}"

    @property
    def here(self) -> str:
        """Address this very page of the list."""
        return self.query(page=self.page)

    def query(self, **changes: str | float | None) -> str:
        fields = self.fields(**changes)
        return f"?{urlencode(fields)}" if fields else ""

    def select(self, snapshot: Snapshot, found: Indices | None = None) -> Indices:
        """Sort the rollouts that pass the filters and were `found`. Unscored ones always come last."""
        task, reward = snapshot.task, snapshot.reward
        kept = np.isnan(reward) if self.unscored else np.ones(len(task), bool)
        if found is not None:
            kept &= np.isin(np.arange(len(task)), found)
        if self.outcome:
            kept &= snapshot.outcome == self.outcome
        if self.task is not None:
            exact = [label == self.task for label in snapshot.labels]
            kept &= np.array(exact if any(exact) else [self.task in label for label in snapshot.labels])[task]
        if self.verdict:
            kept &= snapshot.task_verdict[task] == VERDICTS.index(self.verdict)
        if self.min_reward is not None:
            kept &= reward >= self.min_reward
        if self.max_reward is not None:
            kept &= reward <= self.max_reward
        if self.below_reward is not None:
            kept &= reward < self.below_reward
        rollouts = np.flatnonzero(kept)
        tasks = task[rollouts]
        keys: dict[str, np.ndarray] = {
            "task": snapshot.task_rank[tasks],
            "reward": reward[rollouts],
            "verdict": snapshot.task_verdict[tasks],
            "mean": snapshot.task_mean[tasks],
            "rollout": rollouts,
        }
        return rollouts[np.lexsort((keys["task"], -keys[self.sort] if self.descending else keys[self.sort]))]
