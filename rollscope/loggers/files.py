"""Local files that stay readable after a kill or a full disk, and that two runs cannot share."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rollscope.core.errors import InputError


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path made absolute, so that a later change of directory does not move the run."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path to log to, not {path!r}.")
    if "://" in os.fspath(path):
        raise InputError(f"{path} is not a local path. Log to a local or mounted folder.")
    return Path(path).expanduser().absolute()


def make_writable(folder: Path) -> None:
    """Make the folder, and check that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "It is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to the folder {folder}: {reason}. Choose another folder.") from None


def already_holds_a_run(path: Path) -> InputError:
    return InputError(
        f"{path} already holds a run. Choose a new path, delete the old run, or continue it (--resume)."
    )


class Claim:
    """Keeps other runs out of a file or folder. The system lets go of it when the process dies."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = None
        if sys.platform == "win32":
            return
        import fcntl

        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise InputError(
                f"Another run is writing to {path}. Choose a new path, or end that run."
            ) from None
        except OSError:
            pass  # some network file systems have no locks

    def release(self) -> None:
        if self._descriptor is not None and sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # closing alone leaves the lock with any forked env workers
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None


class AppendFile:
    """Takes each piece whole or not at all. It has no buffer, so a killed process loses nothing."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self.size = self._file.tell()

    def append(self, data: bytes) -> None:
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            with suppress(OSError):  # half a piece would make all later ones unreadable
                self._file.truncate(self.size)
            error.filename = str(self._file.name)
            raise
        self.size += written

    def close(self) -> None:
        self._file.close()
