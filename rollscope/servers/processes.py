"""One child process with its log, and the stopping of everything that a child has started."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from setproctitle import setproctitle

from rollscope.core.masking import Masker

POLL_SECONDS = 0.05
_TAIL_LINES = 20


def mask_own_arguments(masker: Masker) -> None:
    """Take secrets that were typed on the command line out of what `ps` shows for this process."""
    masked = [masker.text(argument) for argument in sys.orig_argv]
    if masked != sys.orig_argv:
        setproctitle(" ".join(masked))


class Child:
    """Leads a session of its own, so that it can be stopped whole and our terminal's Ctrl-C passes it by."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        log: Path,
        masker: Masker,
    ) -> None:
        self.name, self.log = name, log
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._log_file = log.open("ab", buffering=0)
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        self.pid = self._process.pid
        self._copier = threading.Thread(target=self._copy_output, args=(masker,), daemon=True)
        self._copier.start()

    def exit_code(self) -> int | None:
        """Give the exit code, or None while it runs. Asking reaps it."""
        return self._process.poll()

    def flush_log(self) -> None:
        """Wait for the last output, but briefly: a grandchild may hold the pipe open."""
        self._copier.join(timeout=0.3)

    def end_of_log(self) -> str:
        self.flush_log()
        lines = "".join(f"\n  {line.rstrip()[:500]}" for line in self._tail.copy())
        return f"End of {self.log}:{lines}" if lines else f"Its log, {self.log}, has nothing new."

    def _copy_output(self, masker: Masker) -> None:
        assert self._process.stdout is not None
        with self._log_file as log, self._process.stdout as output:
            for line in map(masker.text, output):
                self._tail.append(line)
                with suppress(OSError):  # on a full disk keep reading, or the server would block
                    log.write(line.encode())


def stop_sessions(leaders: Collection[int], grace: float, hurry: Callable[[], bool] = lambda: False) -> None:
    """Send SIGINT, then SIGTERM, then SIGKILL, `grace` seconds apart, until the sessions are empty."""
    members = _members(leaders, set())
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        last = stop == signal.SIGKILL
        deadline = time.monotonic() + (5 if last else grace)
        _send(stop, members)
        while members and time.monotonic() < deadline and (last or not hurry()):
            time.sleep(POLL_SECONDS)
            members = _members(leaders, members)
            if last:  # a process may have forked just before it was killed
                _send(stop, members)


def sessions_with(variable: str, value: str, leaders: Collection[int]) -> set[int]:
    """Keep the sessions in which some process was started with this environment variable."""
    sessions = set()
    for process in _members(leaders, set()):
        with suppress(OSError, psutil.Error):
            if process.environ().get(variable) == value:
                sessions.add(os.getsid(process.pid))
    return sessions & set(leaders)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _members(leaders: Collection[int], known: set[psutil.Process]) -> set[psutil.Process]:
    """List a session's processes, whatever their group. Ray moves its workers into groups of their own."""
    members = set(known)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) in leaders:
                members.add(process := psutil.Process(pid))
                if pid in leaders:
                    members.update(process.children(recursive=True))
    return set(filter(is_alive, members))


def _send(stop: signal.Signals, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(stop)
