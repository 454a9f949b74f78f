"""Tell how a run ended, from the exception that ended it."""

import signal
import sys

from rollscope.core.logger import Ending

_BY_SIGNAL = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class ExceptionWatch:
    """Sees the exception that ends a run, whether a `with`, a `finally` or an exit hook closes it."""

    def __init__(self) -> None:
        self._earlier = _exceptions()  # a run may be the retry of one that failed

    def ending(self) -> Ending:
        error = next((each for each in _exceptions() if each and each not in self._earlier), None)
        match error:
            case None | SystemExit(code=0 | None):
                return "finished"
            case KeyboardInterrupt():
                return "interrupted"
            case SystemExit(code=code) if code in _BY_SIGNAL:
                return "interrupted"
        return "failed"


def _exceptions() -> tuple[BaseException | None, ...]:
    """Give the exception under way, and the one that ended the program. At a prompt, none ends it."""
    return sys.exception(), None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
