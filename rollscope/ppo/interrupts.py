"""SIGINT and SIGTERM as a request to stop at the next good moment."""

import logging
import signal
import threading
import time
from typing import Any, Self

_GRACE_SECONDS = 10


class Interrupts:
    """While it is entered, the first signal is only noted. A second one acts as it would have before."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._received_at = 0.0
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _note(self, number: int, frame: object) -> None:
        self.received, self._received_at = signal.Signals(number), time.monotonic()
        self.__exit__()
        logging.getLogger("rollscope").warning(
            "%s: stopping cleanly. Send it again to stop at once.", self.received.name
        )

    @property
    def overdue(self) -> bool:
        """Whether waiting any longer for a report's last update risks a SIGKILL."""
        return self.received is not None and time.monotonic() - self._received_at > _GRACE_SECONDS

    def exit_if_received(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received)
