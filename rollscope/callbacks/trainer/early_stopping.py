"""Stops a run on the value of any key."""

import difflib
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rollscope.core.callback import Callback, Host
from rollscope.core.errors import InputError, checked_count
from rollscope.core.records import Record


class KeyWatcher:
    """Follows one key, signed so that higher is better and averaged over each group's seeds."""

    def __init__(self, key: str, mode: str) -> None:
        if mode not in ("max", "min"):
            raise InputError(f"`mode` must be 'max' or 'min', not {mode!r}.")
        self.key, self.sign = key, 1 if mode == "max" else -1
        self._unscored: dict[tuple[str, int], float] = {}
        self._runs: dict[str, list[int]] = {}
        self._other_keys: set[str] | None = set()

    def scores(self, record: Record) -> dict[str, float]:
        """Return new scores by group, after a report's last record. A score waits for all of its seeds."""
        self._runs.setdefault(record.group, []).append(record.run)
        if self.key in record.scalars:
            self._unscored[record.group, record.run] = self.sign * record.scalars[self.key]
            self._other_keys = None
        elif self._other_keys is not None:
            self._other_keys.update(record.scalars)
        if record.run < record.num_runs - 1:
            return {}
        groups, self._runs = self._runs, {}
        if self.key not in record.scalars and record.num_runs == 1:  # it may be a note among several runs
            return {}
        return {
            group: sum(self._unscored.pop((group, run)) for run in runs) / len(runs)
            for group, runs in groups.items()
            if all(math.isfinite(self._unscored.get((group, run), math.nan)) for run in runs)
        }

    def warn_if_never_seen(self, owner: str) -> None:
        if self._other_keys:
            near = ", ".join(difflib.get_close_matches(self.key, self._other_keys, cutoff=0.4))
            logging.getLogger("rollscope").warning(
                "%s waited for %r, which was never logged. The nearest keys: %s.",
                owner,
                self.key,
                near or "none",
            )


class EarlyStoppingCallback(Callback):
    """Stops when `key` reaches `target`, or has not improved in `patience` of its values.

    With several seeds, their mean decides, and a sweep stops once each of its groups would have. The trainer
    reads each report while it computes the next, so it may run for one more.

    Args:
        min_delta: The least change that counts as an improvement.
    """

    def __init__(
        self,
        key: str,
        *,
        target: float | None = None,
        patience: int | None = None,
        mode: Literal["max", "min"] = "max",
        min_delta: float = 0.0,
    ) -> None:
        if target is None and patience is None:
            raise InputError("EarlyStoppingCallback needs a `target`, a `patience`, or both.")
        self._watcher, self._target, self._min_delta = KeyWatcher(key, mode), target, min_delta
        self._patience = None if patience is None else checked_count("patience", patience)
        self._groups: dict[str, _Progress] = {}

    def on_report(self, record: Record, reporter: Host) -> None:
        if record.group:  # one that has no value yet must be waited for
            self._groups.setdefault(record.group, _Progress())
        if not (scores := self._watcher.scores(record)):
            return
        for group, score in scores.items():
            self._judge(self._groups.setdefault(group, _Progress()), score)
        if all(progress.reason for progress in self._groups.values()):
            reasons = (
                progress.reason + f" for {group}" * bool(group) for group, progress in self._groups.items()
            )
            reporter.stop(", and ".join(reasons))

    def on_start(self, reporter: Host) -> None:
        for progress in self._groups.values():
            progress.reason = ""

    def _judge(self, progress: "_Progress", score: float) -> None:
        key, sign = self._watcher.key, self._watcher.sign
        progress.since_best += 1
        if progress.best is None or score > progress.best + self._min_delta:
            progress.best, progress.since_best = score, 0
        if self._target is not None and score >= sign * self._target:
            progress.reason = f"{key} reached {sign * score:.6g}"
        elif self._patience is not None and progress.since_best >= self._patience:
            progress.reason = f"{key} did not improve in {self._patience} reports"

    def on_end(self, reporter: Host) -> None:
        self._watcher.warn_if_never_seen(type(self).__name__)

    def state_dict(self) -> dict[str, Any]:
        groups = {
            name: {"best": one.best, "since_best": one.since_best} for name, one in self._groups.items()
        }
        return {"groups": groups} if any(groups) else groups.get("", {"best": None, "since_best": 0})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        groups = state.get("groups") or ({} if state["best"] is None else {"": state})
        self._groups = {name: _Progress(**saved) for name, saved in groups.items()}


@dataclass
class _Progress:
    best: float | None = None
    since_best: int = 0
    reason: str = ""
