"""Find the files to read, and tell a file that has grown from one that was written anew."""

import os
import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rollscope.core.errors import InputError

STDIN = "-"

StrPath = str | os.PathLike[str]
Change = Literal["none", "grown", "rewritten", "gone"]

_ENDINGS = (".jsonl", ".jsonl.gz", ".parquet")
# NeMo Gym writes its plan and its own profile beside the rollouts.
_NOT_ROLLOUTS = ("_materialized_inputs.jsonl", "_reward_profiling.jsonl")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


class FileChangedError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has changed since it was read. It must be read again.")


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    """List the files that these paths stand for. Refuse one that is missing or would be counted twice."""
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    given = [path for path in given if not path.endswith(_NOT_ROLLOUTS)] or given  # as from `*.jsonl`
    names = [name for path in given for name in files_among([path]) or [path]]
    if not names:
        raise InputError("Give at least one file to read.")
    seen = set()
    for name in names:
        try:
            if name != STDIN:
                Path(name).stat()
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        if (real := os.path.realpath(name)) in seen:
            raise InputError(f"{display_name(name)} is given twice, so its rows would count twice.")
        seen.add(real)
    return names


def files_among(paths: Iterable[str]) -> list[str]:
    """Replace each folder by its rollout files, with `2.jsonl` before `10.jsonl`."""
    return [name for path in paths for name in sorted(files_in(path), key=natural_order)]


def files_in(path: str) -> list[str]:
    """List a folder's rollout files in any order. A file stands for itself."""
    if not Path(path).is_dir():
        return [path]
    try:
        names = os.listdir(path)  # noqa: PTH208 (a Path for each of thousands of files is slow to poll)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    folder = str(Path(path, "_"))[:-1]
    return [
        folder + n for n in names if n.endswith(_ENDINGS) and n[0] != "." and not n.endswith(_NOT_ROLLOUTS)
    ]


def natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def display_name(path: str) -> str:
    return "standard input" if path == STDIN else path


def is_regular(path: str) -> bool:
    return path != STDIN and Path(path).is_file()


def total_bytes(paths: Sequence[str]) -> int | None:
    """Add up the sizes of the files, or return None when one of them is a pipe."""
    return sum(Path(path).stat().st_size for path in paths) if all(map(is_regular, paths)) else None


class Stamp(NamedTuple):
    """Remembers a file as it was. `digest` covers all of a small one, and samples of a large one."""

    size: int
    modified: int
    inode: int
    digest: bytes

    @classmethod
    def of(cls, path: StrPath) -> Self:
        status = Path(path).stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, _digest(Path(path), status.st_size))

    def change(self, path: StrPath) -> Change:
        """Say what has happened to the file since."""
        try:
            status = os.stat(path)  # noqa: PTH116
            if (status.st_size, status.st_mtime_ns) == (self.size, self.modified):
                return "none"
            return "grown" if status.st_size > self.size and self.starts(Path(path)) else "rewritten"
        except FileNotFoundError:
            return "gone"
        except OSError as error:
            raise InputError(f"Cannot read {path} again: {error.strerror}.") from None

    def starts(self, path: Path) -> bool:
        """Say whether that file begins with what this one held."""
        return path.is_file() and _digest(path, self.size) == self.digest


def _digest(path: Path, size: int) -> bytes:
    digest, length = blake2b(digest_size=16), min(size, _SAMPLE_BYTES)
    with path.open("rb", buffering=0) as file:
        for start in sorted({(size - length) * n // _SAMPLES for n in range(_SAMPLES + 1)}):
            file.seek(start)
            digest.update(file.read(length))
    return digest.digest()
