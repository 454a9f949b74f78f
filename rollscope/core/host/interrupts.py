"""Take signals as requests to stop at the next good moment."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

_GRACE_SECONDS = 10


class Interrupts:
    """While it is entered, SIGINT and SIGTERM are only noted. After the first, they act as they did before.

    Args:
        *more: Other signals to treat alike.
        hold_all: Note the later signals too, for work that nothing may cut short.

    Attributes:
        received: The signals that were noted, in order.
    """

    def __init__(self, *more: signal.Signals, hold_all: bool = False) -> None:
        self.received: list[signal.Signals] = []
        self._numbers, self._holds_all = (signal.SIGINT, signal.SIGTERM, *more), hold_all
        self._received_at = 0.0
        self._before: dict[signal.Signals, Callable[[int, FrameType | None], object] | int] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                self._before[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _note(self, number: int, frame: object) -> None:
        self.received.append(signal.Signals(number))
        self._received_at = time.monotonic()
        if not self._holds_all:
            self.__exit__()
            logging.getLogger("rollscope").warning(
                "%s: stopping cleanly. Send it again to stop at once.", self.received[0].name
            )

    @property
    def overdue(self) -> bool:
        """Tell whether waiting any longer for a good moment risks a SIGKILL."""
        return bool(self.received) and time.monotonic() - self._received_at > _GRACE_SECONDS

    def exit_if_received(self) -> None:
        """Raise `KeyboardInterrupt` for a noted SIGINT, and `SystemExit` for any other signal."""
        if self.received[:1] == [signal.SIGINT]:
            raise KeyboardInterrupt
        if self.received:
            raise SystemExit(128 + self.received[0])


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Keep the first SIGINT or SIGTERM from its Python handler, which may raise, until the block ends."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: list[int] = []

    def restore() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    try:
        for number in list(handlers):
            if not received:
                signal.signal(number, note)
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
