"""Local files that stay readable after a kill or a full disk, and that two runs cannot share."""

import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from rollscope.atomic import sync
from rollscope.core.errors import InputError


def local_path(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute, so that a later change of directory does not move the run."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path, not {path!r}.")
    if re.match(r"[\w+.-]{2,}:/|.*://", os.fspath(path)):  # pathlib leaves a URL one of its two slashes
        raise InputError(f"{path} is not a local path. Use a local or mounted folder.")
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
        f"{path} already holds a run. Choose a new path, or delete the old run. To continue it, give "
        "`resume` to `fit`, `resume_step` to `Reporter`, or --resume to `rollscope train`."
    )


class Claim:
    """Keeps other runs out of a file or folder. The system lets go of it when the process dies.

    The lock is on the path itself, so it leaves no lock file and holds under every name that the path has.
    If another has it, that is an `InputError`, whose message `refusal` may give.
    """

    def __init__(self, path: Path, refusal: str = "") -> None:
        self._held = ExitStack()
        if sys.platform == "win32":  # it cannot open a folder, and its locks would block our own writes
            return
        import filelock  # it is slow to import, and most commands take no lock

        descriptor = os.open(path, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        try:
            is_ours = filelock.lock_descriptor(descriptor, blocking=False)
        except OSError:  # some network file systems have no locks
            return
        if not is_ours:
            self.release()
            usual = f"Another run is writing to {path}. Choose a new path, or end that run."
            raise InputError(refusal or usual)
        # Closing alone would leave the lock with any forked env workers.
        self._held.callback(filelock.unlock_descriptor, descriptor)

    def release(self) -> None:
        with suppress(OSError):
            self._held.close()


class AppendFile:
    """Appends each piece of data whole or not at all, and unbuffered, so a killed process loses nothing."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab+", buffering=0)
        self.size = self._synced_size = self._file.tell()
        self._is_new = not self.size

    def append(self, data: bytes) -> None:
        if not os.fstat(self._file.fileno()).st_nlink and not Path(self._file.name).exists():
            raise OSError(f"{self._file.name} was deleted during the run.")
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

    def ends_in_mid_line(self) -> bool:
        self._file.seek(max(self.size - 1, 0))
        return self._file.read(1) not in (b"", b"\n")

    def sync(self) -> None:
        """Put what was appended on the disk, so that it outlasts a power cut."""
        if self._synced_size == self.size:
            return
        path, self._synced_size = Path(self._file.name), self.size
        sync(path)
        if self._is_new:  # its folder may be new too
            sync(path.parent)
            sync(path.parent.parent)
            self._is_new = False

    def close(self) -> None:
        self.sync()
        self._file.close()
