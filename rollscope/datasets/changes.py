"""Tell a file that has grown from one that was written anew."""

from hashlib import blake2b
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rollscope.core.errors import InputError

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class FileChangedError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has changed since it was read. It must be read again.")


class Stamp(NamedTuple):
    """A file as it was. `digest` covers all of a small one, and evenly spread pieces of a large one."""

    size: int
    modified: int
    digest: bytes

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, _digest(path, status.st_size))

    def change(self, path: Path) -> Literal["none", "grown", "rewritten"]:
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) == (self.size, self.modified):
            return "none"
        return (
            "grown" if status.st_size > self.size and _digest(path, self.size) == self.digest else "rewritten"
        )


def _digest(path: Path, size: int) -> bytes:
    digest, length = blake2b(digest_size=16), min(size, _SAMPLE_BYTES)
    with path.open("rb", buffering=0) as file:
        for start in sorted({(size - length) * n // _SAMPLES for n in range(_SAMPLES + 1)}):
            file.seek(start)
            digest.update(file.read(length))
    return digest.digest()
