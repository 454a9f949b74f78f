"""Read and write Parquet through pyarrow, which is imported only for such a file, and has no types."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rollscope.core.errors import InputError, require

MAGIC = b"PAR1"

_BATCH_ROWS = 256
_GROUP_BYTES = 64 * 2**20


def has_parquet_name(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def is_whole(path: str) -> bool:
    """Say whether the file has its footer, which is written last."""
    with Path(path).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - len(MAGIC), 1))
        return file.read() == MAGIC


def lines_in(path: str) -> Iterator[tuple[int, int, bytes]]:
    """Yield each row's number, about how many of the file's bytes lie before it, and its JSON."""
    with _opened(path) as file:
        bytes_a_row = Path(path).stat().st_size // max(file.metadata.num_rows, 1)
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        for at, row in enumerate(row for b in batches for row in b.to_pylist(maps_as_pydicts="lossy")):
            yield at + 1, at * bytes_a_row, json.dumps(row, ensure_ascii=False, default=_as_text).encode()


def binary_columns(path: str) -> list[str]:
    """List the columns of bytes, which a line of JSON describes but does not hold."""
    with _opened(path) as file:
        return [column.name for column in file.schema_arrow if "binary" in str(column.type)]


def copy_rows(source: str, rows: Sequence[int], target: Path) -> None:
    """Write the rows of these numbers, counted from 0, under the source's schema and its metadata."""
    arrow, wanted = require("pyarrow", extra="parquet"), np.sort(np.array(rows, np.int64))
    with _opened(source) as file, _library().ParquetWriter(target, file.schema_arrow) as writer:
        start, size, gathered = 0, 0, []
        for batch in file.iter_batches(_BATCH_ROWS):
            low, high = np.searchsorted(wanted, [start, start + len(batch)])
            gathered.append(batch.take(wanted[low:high] - start))
            start, size = start + len(batch), size + gathered[-1].nbytes
            if size >= _GROUP_BYTES or start == file.metadata.num_rows:
                writer.write_table(arrow.Table.from_batches(gathered))
                size, gathered = 0, []


def write_rows(rows: Iterable[Mapping[str, object]], target: Path, name: str) -> int:
    """Write rows of JSON, with a column for every key that any of them has, and count them."""
    arrow, listed, columns = require("pyarrow", extra="parquet"), list(rows), {}
    for key in dict.fromkeys(key for row in listed for key in row):
        try:
            columns[key] = arrow.array([row.get(key) for row in listed])
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise InputError(
                f"Cannot write {name}: {key!r} fits no Parquet type ({error}). Use .jsonl."
            ) from None
    try:
        _library().write_table(arrow.table(columns), target)
    except arrow.ArrowNotImplementedError as error:
        raise InputError(f"Cannot write {name}: {error} Use .jsonl.") from None
    return len(listed)


def _library() -> ModuleType:
    return require("pyarrow.parquet", extra="parquet")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    arrow = require("pyarrow", extra="parquet")
    try:
        # Given a name, pyarrow would take one such as `s3://...` for a remote address.
        with Path(path).open("rb") as stream, _library().ParquetFile(stream, buffer_size=2**20) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{path} is a Parquet file that cannot be read: {str(error).strip()}") from None


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes, digest {blake2b(value, digest_size=8).hexdigest()}>"
    return str(value)
