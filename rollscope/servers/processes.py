"""Find and stop processes by their session, which holds everything that a child has started."""

import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Self

import psutil
from pydantic import BaseModel
from setproctitle import setproctitle

from rollscope.core.masking import Masker

POLL_SECONDS = 0.05


class ProcessId(BaseModel):
    """A pid with its start time, since a stale pid alone may by now be a stranger's."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        # Linux counts from boot, and its boot time moves whenever the clock is set.
        origin = psutil.boot_time() if psutil.LINUX else 0
        return cls(pid=pid, started=psutil.Process(pid).create_time() - origin)

    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return abs(self.of(self.pid).started - self.started) < 0.1 and _is_alive(psutil.Process(self.pid))
        return False


def mask_own_arguments(masker: Masker) -> None:
    """Take secrets that were typed on the command line out of what `ps` shows for this process."""
    masked = [masker.text(argument) for argument in sys.orig_argv]
    if masked != sys.orig_argv:
        setproctitle(" ".join(masked))


def stop_sessions(leaders: Collection[int], grace: float, hurry: Callable[[], bool] = lambda: False) -> None:
    """Send SIGINT, then SIGTERM, then SIGKILL, `grace` seconds apart, until the sessions are empty."""
    members = _members(leaders)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        is_last = stop == signal.SIGKILL
        deadline = time.monotonic() + (5 if is_last else grace)
        _send(stop, members)
        while members and time.monotonic() < deadline and (is_last or not hurry()):
            time.sleep(POLL_SECONDS)
            members = _members(leaders, members)
            if is_last:  # a process may have forked just before it was killed
                _send(stop, members)


def sessions_with(variable: str, value: str, leaders: Collection[int]) -> set[int]:
    """Keep the sessions in which some process was started with this environment variable."""
    sessions = set()
    for process in _members(leaders):
        with suppress(OSError, psutil.Error):
            if process.environ().get(variable) == value:
                sessions.add(os.getsid(process.pid))
    return sessions & set(leaders)


def _members(leaders: Collection[int], known: Collection[psutil.Process] = ()) -> set[psutil.Process]:
    """List a session's processes, whatever their group. Ray moves its workers into groups of their own."""
    members = set(known)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) in leaders:
                members.add(process := psutil.Process(pid))
                if pid in leaders:
                    members.update(process.children(recursive=True))
    return set(filter(_is_alive, members))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(stop: signal.Signals, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(stop)
