"""Replace a file in one step, so that a reader finds the old one or the new one, even after a crash."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk, where the system allows it."""
    with suppress(OSError):  # Windows and some network file systems do not
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path, *, is_only_writer: bool = False) -> Iterator[Path]:
    """Yield the path of a draft to write, which takes the place of `path` unless the block raises.

    The draft is synced to the disk and gets the old file's permissions. A link is written through.

    Args:
        is_only_writer: The caller holds a lock. The draft then has a fixed name, so that the drafts of
            killed processes do not pile up.
    """
    target = path.resolve()
    tag = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8] if is_only_writer else secrets.token_hex(4)
    # The name is cut short because file systems limit its length.
    draft = target.with_name(f".{target.name[:100]}.{tag}.tmp")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
        sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)
