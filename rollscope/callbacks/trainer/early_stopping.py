"""Stop a run on the value of any key."""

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
        # Values that were logged once for all runs are a group apart, by their `num_runs`.
        self._unscored: dict[tuple[str, int], dict[int, float]] = {}
        self.seen_keys: set[str] = set()

    def scores(self, record: Record) -> dict[str, float]:
        """Return new scores by group, after a report's last record. A score waits for all of its seeds."""
        by_seed = self._unscored.setdefault((record.group, record.num_runs), {})
        by_seed[record.run] = record.scalars.get(self.key, by_seed.get(record.run, math.nan))
        if self.key not in self.seen_keys:
            self.seen_keys.update(record.scalars)
        if record.run < record.num_runs - 1:
            return {}
        # A callback may log a note between two seeds' records, which does not end their report.
        whole = {group: own for group, own in self._unscored.items() if group[1] == record.num_runs}
        means = {group: sum(own.values()) / len(own) for group, own in whole.items()}
        ready = {group: mean for group, mean in means.items() if math.isfinite(mean)}
        self._unscored = {group: own for group, own in self._unscored.items() if group not in ready}
        return {name: self.sign * mean for (name, _), mean in ready.items()}


@dataclass
class _Progress:
    best: float | None = None
    since_best: int = 0
    reason: str = ""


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
            reasons = (each.reason + f" for {name}" * bool(name) for name, each in self._groups.items())
            reporter.stop(", and ".join(reasons))

    def on_start(self, reporter: Host) -> None:
        for progress in self._groups.values():
            progress.reason = ""

    def _judge(self, progress: _Progress, score: float) -> None:
        key, sign = self._watcher.key, self._watcher.sign
        progress.since_best += 1
        if progress.best is None or score > progress.best + self._min_delta:
            progress.best, progress.since_best = score, 0
        if self._target is not None and score >= sign * self._target:
            progress.reason = f"{key} reached {sign * score:.6g}"
        elif self._patience is not None and progress.since_best >= self._patience:
            progress.reason = f"{key} did not improve in {self._patience} reports"

    def on_end(self, reporter: Host) -> None:
        key, seen = self._watcher.key, self._watcher.seen_keys
        if seen and key not in seen:
            near = ", ".join(difflib.get_close_matches(key, seen, cutoff=0.4)) or "none"
            logging.getLogger("rollscope").warning(
                "EarlyStoppingCallback waited for %r, which was never logged. The nearest keys: %s.",
                key,
                near,
            )

    def state_dict(self) -> dict[str, Any]:
        groups = self._groups.items()
        return {"groups": {name: {"best": each.best, "since_best": each.since_best} for name, each in groups}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Earlier releases stored a lone group's state by itself.
        groups = state.get("groups", {} if state.get("best") is None else {"": state})
        self._groups = {name: _Progress(**saved) for name, saved in groups.items()}
