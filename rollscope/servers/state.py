"""What a launcher leaves on disk, and `servers status` and `servers down`, which act on it from elsewhere."""

import os
import signal
import ssl
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

import httpx
import psutil
from pydantic import BaseModel, Field, ValidationError

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.loggers.files import Claim
from rollscope.servers.processes import POLL_SECONDS, ProcessId, sessions_with, stop_sessions
from rollscope.servers.terminal import print_table, say

CONFIG_VARIABLE = "ROLLSCOPE_CONFIG"
_RECORD = "launch.json"
_NOTHING_UP = "No servers are up in {}. If they were started in another folder, run this there."
# Probes use plain HTTP. Without this empty context, httpx would load every certificate for each.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Instance(BaseModel):
    HEADING: ClassVar = "name", "type", "address", "pid"

    name: str
    type: str
    url: str
    pid: int

    def cells(self) -> tuple[object, ...]:
        return self.name, self.type, self.url, self.pid

    def answers(self) -> bool:
        """Say whether it answers. Any status will do, except the 503 of a server that is still loading."""
        try:
            with httpx.stream("GET", self.url, timeout=2, trust_env=False, verify=_NO_TLS) as response:
                return response.status_code != httpx.codes.SERVICE_UNAVAILABLE
        except httpx.TransportError:
            return False


class Launch(BaseModel):
    """The record of one `servers up`. `private_config` is the file from which its servers read secrets."""

    file: Path = Field(Path(), exclude=True)
    launcher: ProcessId
    private_config: Path
    grace: float
    children: list[ProcessId] = []
    instances: list[Instance] = []
    head_url: str | None = None
    ray_address: str | None = None
    ready: bool = False

    @classmethod
    def read(cls, state_dir: Path) -> Self | None:
        file = state_dir / _RECORD
        try:
            return cls.model_validate_json(file.read_bytes()).model_copy(update={"file": file})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError) as error:
            raise InputError(f"{file} is unreadable; delete it if no servers run") from error

    def save(self, *, ready: bool = False) -> None:
        self.ready = ready
        with replacing(self.file, is_only_writer=True) as draft:
            draft.write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def add_child(self, pid: int) -> None:
        """Record a child, so that `down` finds it even if the launcher is killed outright."""
        with suppress(psutil.NoSuchProcess):
            self.children.append(ProcessId.of(pid))
        self.save()

    def addresses(self) -> str:
        return f"Head server: {self.head_url}" + (f"\nRay: {self.ray_address}" if self.ray_address else "")

    def clean_up(self) -> None:
        """Remove all but the logs. Children still run here only if their launcher was killed outright."""
        # A child may have ended and left processes behind. Only their environment shows that they are ours.
        left = sessions_with(CONFIG_VARIABLE, str(self.private_config), {each.pid for each in self.children})
        stop_sessions(left | {child.pid for child in self.children if child.is_running()}, self.grace)
        self.private_config.unlink(missing_ok=True)
        self.file.unlink(missing_ok=True)


def log_folder(state_dir: Path) -> Path:
    logs = state_dir / "logs"
    try:
        with suppress(FileExistsError):
            state_dir.mkdir(mode=0o700, parents=True)
            (state_dir / ".gitignore").write_text("*\n")
        logs.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep logs in {logs}: {error.strerror}; choose a --state-dir") from error
    return logs


@contextmanager
def new_launch(state_dir: Path, grace: float) -> Iterator[Launch]:
    """Become the folder's only launcher, and keep a record there until the block ends."""
    with _taken_over(state_dir):
        descriptor, config = tempfile.mkstemp(prefix="rollscope-", suffix=".json")  # only we can read it
        os.close(descriptor)
        us = ProcessId.of(os.getpid())
        launch = Launch(file=state_dir / _RECORD, launcher=us, private_config=Path(config), grace=grace)
        try:
            launch.save()
            yield launch
        finally:
            launch.clean_up()


@contextmanager
def _taken_over(state_dir: Path) -> Iterator[None]:
    """Lock the folder, and clear up after a launcher that was killed."""
    refusal = f"servers are already up in {state_dir}; run `servers down`, or use another --state-dir"
    claim = Claim(state_dir, refusal)
    try:
        if abandoned := Launch.read(state_dir):
            abandoned.clean_up()
        yield
    finally:
        claim.release()


def show_status(state_dir: Path, wait: float) -> int:
    """Show each server's status, after waiting for a start. Exit status 0 means that every server answers."""
    deadline, was_running = time.monotonic() + wait, False
    while True:
        launch = Launch.read(state_dir)
        is_running = launch is not None and launch.launcher.is_running()
        has_failed, was_running = was_running and not is_running, is_running
        if (launch and is_running and launch.ready) or has_failed or time.monotonic() >= deadline:
            break
        time.sleep(POLL_SECONDS)
    if launch is None:
        say(_NOTHING_UP.format(state_dir))
        return 1
    with ThreadPoolExecutor() as pool:
        answering = list(pool.map(Instance.answers, launch.instances))
    statuses = zip(launch.instances, answering, strict=True)
    rows = ((*each.cells(), "up" if answers else "not answering") for each, answers in statuses)
    print_table((*Instance.HEADING, "status"), *rows)
    if not is_running:
        say("The launcher was killed. `rollscope servers down` stops what it left behind.")
        return 1
    say(launch.addresses() if launch.ready else "The servers are starting or stopping.")
    return 0 if launch.ready and all(answering) else 1


def shut_down(state_dir: Path) -> None:
    """Stop the launcher, and return only when every server has ended."""
    if not (launch := Launch.read(state_dir)):
        say(_NOTHING_UP.format(state_dir))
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
    with _taken_over(state_dir):
        say("The servers are down.")
