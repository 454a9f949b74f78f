"""Take over SIGINT and SIGTERM, so that a run stops in good order."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn, Self

_GRACE_SECONDS = 10


def _announce(number: signal.Signals) -> None:
    logging.getLogger("rollscope").warning(
        "%s: stopping cleanly. Send it again to stop at once.", number.name
    )


def exit_for(number: signal.Signals) -> NoReturn:
    """Raise `KeyboardInterrupt` for SIGINT, and `SystemExit` for any other signal."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class Interrupts:
    """Notes SIGINT and SIGTERM while it is entered. After the first, they act as they did before.

    Args:
        *more: Other signals to treat alike.
        hold_all: Note the later signals too, for work that nothing may cut short.
        takes: Says, of a signal and its present handler, whether to take it over.
        on_first: Is called with the first signal, once the earlier handlers are back.

    Attributes:
        received: The signals that were noted, in order.
    """

    def __init__(
        self,
        *more: signal.Signals,
        hold_all: bool = False,
        takes: Callable[[signal.Signals, object], bool] = lambda number, handler: True,
        on_first: Callable[[signal.Signals], object] = _announce,
    ) -> None:
        self.received: list[signal.Signals] = []
        self._numbers, self._holds_all = (signal.SIGINT, signal.SIGTERM, *more), hold_all
        self._takes, self._on_first = takes, on_first
        self._received_at = 0.0
        self._before: dict[signal.Signals, Callable[[int, FrameType | None], object] | int] = {}

    def __enter__(self) -> Self:
        for number in self._numbers if _in_main_thread() else ():
            if self._takes(number, handler := signal.getsignal(number)):
                self._before[number] = handler or signal.SIG_DFL
                signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Put the earlier handlers back, except where the program has since set one of its own."""
        for number, handler in self._before.items() if _in_main_thread() else ():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        self.received.append(signal.Signals(number))
        self._received_at = time.monotonic()
        if not self._holds_all:
            self.release()
            self._on_first(self.received[0])

    @property
    def overdue(self) -> bool:
        """Tell whether waiting any longer for a good moment risks a SIGKILL."""
        return bool(self.received) and time.monotonic() - self._received_at > _GRACE_SECONDS


def exit_on_sigterm() -> Interrupts:
    """Turn SIGTERM into `SystemExit`, so that `with` blocks close, unless the program handles it itself."""
    return Interrupts(takes=lambda *now: now == (signal.SIGTERM, signal.SIG_DFL), on_first=exit_for)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Keep the first SIGINT or SIGTERM from its Python handler, which may raise, until the block ends."""
    interrupts = Interrupts(takes=lambda _, handler: callable(handler), on_first=lambda _: None)
    try:
        interrupts.__enter__()  # inside the `try`, since the second signal can raise once the first is taken
        yield
    finally:
        interrupts.release()
        for number in interrupts.received:
            signal.raise_signal(number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
