"""Stops a run on the value of any key."""

import difflib
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

from rollscope.core.callback import Callback
from rollscope.core.errors import InputError, checked_count
from rollscope.core.host.reporter import Reporter
from rollscope.core.records import Record


class KeyWatcher:
    """Follows one key, signed so that higher is better and averaged over seeds."""

    def __init__(self, key: str, mode: str) -> None:
        if mode not in ("max", "min"):
            raise InputError(f"`mode` must be 'max' or 'min', not {mode!r}.")
        self.key, self.sign = key, 1 if mode == "max" else -1
        self._values: list[float] = []
        self._other_keys: set[str] | None = set()

    def score(self, record: Record) -> float | None:
        """The new score, once the last seed's record of a report is in."""
        if math.isfinite(value := record.scalars.get(self.key, math.nan)):
            self._values.append(self.sign * value)
            self._other_keys = None
        elif self._other_keys is not None:
            self._other_keys.update(record.scalars)
        if record.run < record.num_runs - 1 or not self._values:
            return None
        values, self._values = self._values, []
        return sum(values) / len(values)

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

    With several seeds, their mean decides. The trainer reads each report while it computes the next, so it
    may run for one more.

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
        self._best: float | None = None
        self._since_best = 0

    def on_report(self, record: Record, reporter: Reporter) -> None:
        watcher = self._watcher
        if (score := watcher.score(record)) is None:
            return
        self._since_best += 1
        if self._best is None or score > self._best + self._min_delta:
            self._best, self._since_best = score, 0
        if self._target is not None and score >= watcher.sign * self._target:
            reporter.stop(f"{watcher.key} reached {watcher.sign * score:.6g}")
        elif self._patience is not None and self._since_best >= self._patience:
            reporter.stop(f"{watcher.key} did not improve in {self._patience} reports")

    def on_end(self, reporter: Reporter) -> None:
        self._watcher.warn_if_never_seen(type(self).__name__)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "since_best": self._since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._since_best = state["best"], state["since_best"]
