"""Run children with their logs, notice when one ends, and stop them all on the way out."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import BinaryIO, Self

from rollscope.core.host.interrupts import Interrupts
from rollscope.core.masking import Masker
from rollscope.servers.processes import POLL_SECONDS, stop_sessions
from rollscope.servers.terminal import progress_bar

_TAIL_LINES, _MOST_PROBES = 20, 100


class ChildError(Exception):
    """A child ended or never became ready. The message has the end of its log."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Signalled(BaseException):
    """We were asked to stop."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class Child:
    """A process whose output goes to a log, masked. Unless it `is_job`, it has crashed if it ends at all."""

    def __init__(
        self, name: str, process: subprocess.Popen[str], log: BinaryIO, masker: Masker, *, is_job: bool
    ) -> None:
        self.name, self.process, self._log, self.is_job = name, process, log, is_job
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._copier = threading.Thread(target=self._copy_output, args=[masker], daemon=True)
        self._copier.start()

    def has_succeeded(self) -> bool:
        return self.is_job and self.process.poll() == 0

    def end_of_log(self) -> str:
        """Wait for the last output and return it. The wait is brief, as a grandchild may hold the pipe."""
        self._copier.join(timeout=0.3)
        lines = "".join(f"\n  {line.rstrip()[:500]}" for line in self._tail.copy())
        return f"End of {self._log.name}:{lines}" if lines else f"Its log, {self._log.name}, has nothing new."

    def _copy_output(self, masker: Masker) -> None:
        assert self.process.stdout is not None
        with self._log as log, self.process.stdout as output:
            for line in map(masker.text, output):
                self._tail.append(line)
                with suppress(OSError):  # on a full disk keep reading, or the server would block
                    log.write(line.encode())


class Supervisor:
    """While it is entered, only `wait` acts on signals, so that none can cut a start or a clean-up short.

    Attributes:
        on_start: Is told the pid of each new child.
    """

    def __init__(self, logs: Path, masker: Masker, grace: float) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._interrupts = Interrupts(*([] if under_nohup else [signal.SIGHUP]), hold_all=True)
        self._logs, self._masker, self._grace = logs, masker, grace
        self._children: list[Child] = []
        self._probes = ThreadPoolExecutor(_MOST_PROBES)
        self.on_start: Callable[[int], None] = lambda pid: None

    def __enter__(self) -> Self:
        self._signals = self._interrupts.__enter__().received
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._probes.shutdown(wait=False)
        self._interrupts.__exit__()

    def start(
        self,
        name: str,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        *,
        is_job: bool = False,
    ) -> Child:
        """Start a child in a session of its own, which can be stopped whole and does not get our Ctrl-C."""
        try:
            log = (self._logs / f"{name}.log").open("ab", buffering=0)
            process = subprocess.Popen(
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
        except OSError as error:
            raise ChildError(f"{name} could not start: {error}") from error
        self._children.append(child := Child(name, process, log, self._masker, is_job=is_job))
        self.on_start(process.pid)
        return child

    def stop(self, children: Collection[Child] | None = None) -> None:
        """Stop these children, or all. A second Ctrl-C skips the grace periods."""
        children = list(self._children if children is None else children)
        leaders = {child.process.pid for child in children}
        stop_sessions(leaders, self._grace, hurry=lambda: self._signals.count(signal.SIGINT) > 1)
        for child in children:
            child.process.poll()  # this reaps it
            child.end_of_log()
            self._children.remove(child)

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Watch the children and our signals until `is_done`."""
        while True:
            time.sleep(POLL_SECONDS)
            if self._signals:
                raise Signalled(self._signals[0])
            for child in self._children:
                if (code := child.process.poll()) is not None and not child.has_succeeded():
                    cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
                    raise ChildError(
                        f"{child.name} exited with code {code}{cause}. {child.end_of_log()}", code
                    )
            if is_done():
                return

    def wait_for_each(
        self,
        verb: str,
        children: Collection[Child],
        is_ready: Callable[[Child], bool] = Child.has_succeeded,
        deadline: float = inf,
    ) -> None:
        """Wait with progress. `is_ready` may block: it runs in threads, so a crash is still seen at once."""
        if not (waiting := list(children)):
            return
        with progress_bar(len(children), verb) as show:
            while waiting:
                show(len(children) - len(waiting), f"{verb} {', '.join(child.name for child in waiting)}")
                probes = {child: self._probes.submit(is_ready, child) for child in waiting}
                self.wait(lambda: all(probe.done() for probe in probes.values()))  # noqa: B023
                waiting = [child for child, probe in probes.items() if not probe.result()]
                if waiting and time.monotonic() > deadline:
                    fault = "ran past" if waiting[0].is_job else "did not answer before"
                    late = (f"{child.name} {fault} the --timeout. {child.end_of_log()}" for child in waiting)
                    raise ChildError("\n".join(late))
        self.stop([child for child in children if child.is_job])
