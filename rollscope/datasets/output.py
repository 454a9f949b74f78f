"""Write results so that a failure loses nothing."""

import gzip
import json
import os
from collections.abc import Iterable
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.core.errors import InputError
from rollscope.datasets.rows import Row
from rollscope.datasets.sources import STDIN, StrPath


def check_output(output: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse to write over an input, by whatever name or link, or over a folder."""
    target = Path(output)
    if os.fspath(output) == STDIN:
        raise InputError("An output needs a file name, not '-'.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give a file name, such as {target / 'profile.jsonl'}.")
    if not target.exists():
        return
    if not target.is_file():
        raise InputError(f"{target} is not a regular file.")
    for source in inputs:
        try:
            same = os.path.samestat(target.stat(), os.fstat(0) if source == STDIN else Path(source).stat())
        except OSError:
            continue  # reading will say what is wrong with it
        if same:
            raise InputError(f"{target} is an input, and is never written over. Choose another name.")


def write_lines(output: StrPath, lines: Iterable[bytes]) -> int:
    """Write all the lines or none, gzipped if the name ends in `.gz`, and return how many there were."""
    target = Path(output).resolve()
    count = 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as draft,
            gzip.open(draft, "xb", 6) if target.suffix == ".gz" else draft.open("xb") as file,
        ):
            for line in lines:
                file.write(line + b"\n")
                count += 1
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None
    return count


def encode_row(row: Row) -> bytes:
    # Half an emoji has no UTF-8 form, and `backslashreplace` gives exactly its JSON escape.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace")
