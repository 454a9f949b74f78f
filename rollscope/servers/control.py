"""`servers status` and `servers down`: act on a launcher from another terminal."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rollscope.servers.network import answers
from rollscope.servers.processes import POLL_SECONDS
from rollscope.servers.state import Launch, claim
from rollscope.servers.terminal import print_table, say


def show_status(state_dir: Path, wait: float) -> int:
    """Show each server's status. Exit status 0 means that every server answers."""
    launch = _await_ready(state_dir, wait)
    if launch is None:
        say(_nothing_up(state_dir))
        return 1
    with ThreadPoolExecutor() as pool:
        answering = list(pool.map(answers, [instance.url for instance in launch.instances]))
    rows = [
        (*instance.cells(), "up" if answered else "not answering")
        for instance, answered in zip(launch.instances, answering, strict=True)
    ]
    print_table(("name", "type", "address", "pid", "status"), rows)
    if not launch.launcher.is_running():
        say("The launcher was killed. `rollscope servers down` stops what it left behind.")
        return 1
    say(launch.summary() if launch.ready else "The servers are starting or stopping.")
    return 0 if launch.ready and all(answering) else 1


def shut_down(state_dir: Path) -> None:
    """Return only when every server has ended."""
    launch = Launch.read(state_dir)
    if launch is None:
        say(_nothing_up(state_dir))
        return
    # Two grace periods for the servers and two for Ray. A launcher that needs more is stuck.
    for stop, patience in ((signal.SIGTERM, 4 * launch.grace + 15), (signal.SIGKILL, 5)):
        deadline = time.monotonic() + patience
        if launch.launcher.is_running():
            with suppress(ProcessLookupError):
                os.kill(launch.launcher.pid, stop)
                os.kill(launch.launcher.pid, signal.SIGCONT)  # it may be suspended by Ctrl-Z
        while launch.launcher.is_running() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    with claim(state_dir):
        say("The servers are down.")


def _await_ready(state_dir: Path, seconds: float) -> Launch | None:
    deadline = time.monotonic() + seconds
    was_starting = False
    while True:
        launch = Launch.read(state_dir)
        running = launch is not None and launch.launcher.is_running()
        failed = was_starting and not running
        if (launch and running and launch.ready) or failed or time.monotonic() >= deadline:
            return launch
        was_starting = running
        time.sleep(POLL_SECONDS)


def _nothing_up(state_dir: Path) -> str:
    return f"No servers are up in {state_dir}. If they were started in another folder, run this there."
