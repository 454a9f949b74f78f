"""What a launcher leaves on disk, so that `status`, `down` and `collect` can find its servers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.loggers.files import Claim
from rollscope.servers.processes import is_alive, sessions_with, stop_sessions

CONFIG_VARIABLE = "ROLLSCOPE_CONFIG"
_RECORD = "launch.json"


class ProcessId(BaseModel):
    """A pid with its start time, since a stale pid alone may by now be a stranger's."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Self:
        # Linux counts from boot, and its boot time moves whenever the clock is set.
        return cls(
            pid=pid, started=psutil.Process(pid).create_time() - (psutil.boot_time() if psutil.LINUX else 0)
        )

    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return abs(self.of(self.pid).started - self.started) < 0.1 and is_alive(psutil.Process(self.pid))
        return False


class Instance(BaseModel):
    name: str
    type: str
    url: str
    pid: int

    def cells(self) -> tuple[object, ...]:
        return self.name, self.type, self.url, self.pid


class Launch(BaseModel):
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
        try:
            return cls.model_validate_json((state_dir / _RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError) as error:
            raise InputError(f"{state_dir / _RECORD} is unreadable; delete it if no servers run") from error

    def write(self, state_dir: Path) -> None:
        with replacing(state_dir / _RECORD, is_only_writer=True) as draft:
            draft.write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def summary(self) -> str:
        return f"Head server: {self.head_url}" + (f"\nRay: {self.ray_address}" if self.ray_address else "")

    def clean_up(self, state_dir: Path) -> None:
        """Remove all but the logs. Children still run here only if their launcher was killed outright."""
        # A child may have ended and left processes behind. Only their environment shows that they are ours.
        left = sessions_with(
            CONFIG_VARIABLE, str(self.private_config), {child.pid for child in self.children}
        )
        stop_sessions(left | {child.pid for child in self.children if child.is_running()}, self.grace)
        self.private_config.unlink(missing_ok=True)
        (state_dir / _RECORD).unlink(missing_ok=True)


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


def try_lock(path: Path, stack: ExitStack) -> bool:
    """Keep other rollscope processes away from `path` until `stack` closes."""
    try:
        stack.callback(Claim(path).release)
    except InputError:
        return False
    return True


@contextmanager
def claim(state_dir: Path) -> Iterator[None]:
    """Become the folder's only launcher, and clear up after one that was killed."""
    with ExitStack() as stack:
        if not try_lock(state_dir, stack):
            raise InputError(
                f"servers are already up in {state_dir}; run `servers down`, or use another --state-dir"
            )
        if abandoned := Launch.read(state_dir):
            abandoned.clean_up(state_dir)
        yield
