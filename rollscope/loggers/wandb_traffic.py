"""Warns once when a run sends more than wandb advises."""

import logging
import time
from collections import Counter, deque

from rollscope.core.host.pace import ADVISED_ROWS, ADVISED_VALUES


class Traffic:
    """The rows of the last minute, for all of a logger's runs."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, str, int]] = deque()
        self._rows: Counter[str] = Counter()
        self._values: Counter[str] = Counter()
        self._has_warned = False

    def add(self, run: str, values: int) -> None:
        if self._has_warned:
            return
        now = time.monotonic()
        while self._recent and self._recent[0][0] < now - 60:
            _, earlier_run, earlier_values = self._recent.popleft()
            self._rows[earlier_run] -= 1
            self._values[earlier_run] -= earlier_values
        self._recent.append((now, run, values))
        self._rows[run] += 1
        self._values[run] += values
        if self._rows[run] > ADVISED_ROWS or self._values[run] > ADVISED_VALUES:
            self._has_warned = True
            logging.getLogger("rollscope").warning(
                f"A wandb run got {self._rows[run]:,} rows with {self._values[run]:,} values in a minute. "
                f"wandb advises under {ADVISED_ROWS:,} and {ADVISED_VALUES:,}, and may throttle it. "
                'Set report_every="auto" or a larger number, or exclude some keys.'
            )
