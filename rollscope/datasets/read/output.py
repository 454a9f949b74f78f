"""Write results so that a failure loses nothing."""

import gzip
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.core.errors import InputError, require
from rollscope.datasets.read.files import STDIN, StrPath
from rollscope.datasets.read.parquet import has_parquet_name, write_rows
from rollscope.datasets.read.rows import Row, parse_row


def check_output(output: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse to write over an input, by whatever name or link, or over a folder."""
    target = Path(output)
    if os.fspath(output) == STDIN:
        raise InputError("An output needs a file name, not '-'.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give a file name, such as {target / 'profile.jsonl'}.")
    if target.suffix.lower() in (".csv", ".tsv", ".xlsx", ".arrow"):
        raise InputError(f"Cannot write {target}: rollscope writes .jsonl, .jsonl.gz and .parquet.")
    if has_parquet_name(target):
        require("pyarrow", extra="parquet")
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


@contextmanager
def drafting(output: StrPath) -> Iterator[Path]:
    """Give the path of a draft, which becomes `output` only if the block ends well."""
    target = Path(output).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None


def write_lines(output: StrPath, lines: Iterable[bytes]) -> int:
    """Write all the lines or none, as Parquet or gzip if the name says so, and return how many there were."""
    name, count = os.fspath(output), 0
    with drafting(output) as draft:
        if has_parquet_name(name):
            return write_rows((parse_row(line) or {} for line in lines), draft, name)
        with gzip.open(draft, "xb", 6) if name.endswith(".gz") else draft.open("xb") as file:
            for line in lines:
                file.write(line + b"\n")
                count += 1
    return count


def encode_row(row: Row) -> bytes:
    # Half an emoji has no UTF-8 form, and `backslashreplace` gives exactly its JSON escape.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace")
