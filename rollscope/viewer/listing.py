"""Which rollouts a page lists, and in what order. It all lives in the address, so any view can be shared."""

from typing import Literal
from urllib.parse import urlencode

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from rollscope.datasets.tally import Indices
from rollscope.datasets.verdicts import VERDICTS, Verdict
from rollscope.viewer.catalog import Snapshot


class Listing(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    task: str | None = None
    verdict: Verdict | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    unscored: bool = False
    sort: Literal["task", "reward", "verdict", "mean", "rollout"] = "task"
    descending: bool = False
    page: PositiveInt = 1

    @property
    def is_filtered(self) -> bool:
        return bool(self.model_dump(exclude_defaults=True, exclude={"sort", "descending", "page"}))

    def query(self, **changes: str | int | None) -> str:
        """The query string of this listing with some changes, on its first page unless they name another."""
        fields = self.model_copy(update={"page": 1, **changes}).model_dump(exclude_defaults=True)
        return f"?{urlencode(fields)}" if fields else ""

    def select(self, snapshot: Snapshot) -> Indices:
        """The numbers of the rollouts that pass the filters, in order. Unscored ones sort last either way."""
        task, reward = snapshot.task, snapshot.reward
        kept = np.isnan(reward) if self.unscored else np.ones(len(task), bool)
        if self.task is not None:
            exact = [label == self.task for label in snapshot.labels]
            kept &= np.array(exact if any(exact) else [self.task in label for label in snapshot.labels])[task]
        if self.verdict:
            kept &= snapshot.task_verdict[task] == VERDICTS.index(self.verdict)
        if self.min_reward is not None:
            kept &= reward >= self.min_reward
        if self.max_reward is not None:
            kept &= reward <= self.max_reward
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
