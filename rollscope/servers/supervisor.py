"""Run children, notice when one ends, and stop them all on the way out."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from rollscope.core.host.interrupts import Interrupts
from rollscope.core.masking import Masker
from rollscope.servers.processes import POLL_SECONDS, Child, stop_sessions
from rollscope.servers.terminal import progress_bar, say


class ChildError(Exception):
    """A child ended or never became ready. The message has the end of its log."""


class Signalled(BaseException):
    """We were asked to stop."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class Supervisor:
    """Signals only set a flag, which `wait` reads, so that none can cut a start or a clean-up short."""

    def __init__(
        self, logs: Path, masker: Masker, grace: float, on_start: Callable[[Child], None] = lambda _: None
    ) -> None:
        self._logs, self._masker, self._grace, self._on_start = logs, masker, grace, on_start
        self._children: list[Child] = []
        self._jobs: set[Child] = set()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._interrupts = Interrupts(*([] if under_nohup else [signal.SIGHUP]), hold_all=True)
        self._signals = self._interrupts.received

    def __enter__(self) -> Self:
        self._interrupts.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_all()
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
        """Start a child.

        A job is expected to end with code 0, and any other has crashed if it ends at all.
        """
        try:
            child = Child(name, command, folder, variables, self._logs / f"{name}.log", self._masker)
        except OSError as error:
            raise ChildError(f"{name} could not start: {error}") from error
        self._children.append(child)
        if is_job:
            self._jobs.add(child)
        self._on_start(child)
        return child

    def stop_all(self) -> None:
        self.stop(self._children.copy())

    def stop(self, children: Sequence[Child]) -> None:
        """Stop all children. A second Ctrl-C skips the grace periods."""
        stop_sessions(
            {child.pid for child in children}, self._grace, lambda: self._signals.count(signal.SIGINT) > 1
        )
        for child in children:
            child.exit_code()
            child.flush_log()
            self._children.remove(child)

    def wait(self, is_done: Callable[[], bool], waiting_for: str | None = None) -> None:
        """Watch the children and our signals until `is_done`."""
        while True:
            self._check()
            if is_done():
                return
            if waiting_for:
                say(f"Waiting for {waiting_for}")
                waiting_for = None
            time.sleep(POLL_SECONDS)

    def wait_for_each(
        self,
        children: Sequence[Child],
        is_ready: Callable[[Child], bool],
        verb: str,
        deadline: float | None = None,
    ) -> None:
        """Wait with progress. `is_ready` may block: it runs in threads, so a crash is still seen at once."""
        if not children:
            return
        pool = ThreadPoolExecutor(len(children))
        probes = {child: pool.submit(is_ready, child) for child in children}

        def all_ready() -> bool:
            for child in [child for child, probe in probes.items() if probe.done()]:
                if not probes.pop(child).result():
                    probes[child] = pool.submit(is_ready, child)
            if not probes:
                return True
            if deadline is not None and time.monotonic() > deadline:
                late = (
                    f"{child.name} did not answer before the --timeout. {child.end_of_log()}"
                    for child in probes
                )
                raise ChildError("\n".join(late))
            show(len(children) - len(probes), f"{verb} {', '.join(child.name for child in probes)}")
            return False

        try:
            with progress_bar(len(children), verb) as show:
                self.wait(all_ready)
        finally:
            pool.shutdown(wait=False)
        self.stop([child for child in children if child in self._jobs])

    def _check(self) -> None:
        if self._signals:
            raise Signalled(self._signals[0])
        for child in self._children:
            code = child.exit_code()
            if code is not None and (code != 0 or child not in self._jobs):
                cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
                raise ChildError(f"{child.name} exited with code {code}{cause}. {child.end_of_log()}")
