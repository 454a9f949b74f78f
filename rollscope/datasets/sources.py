"""Turn a file, however it was saved, into numbered lines of UTF-8 JSON."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rollscope.core.errors import InputError
from rollscope.datasets import parquet

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE_BYTES = 32 * 2**20
STDIN = "-"

StrPath = str | os.PathLike[str]
Progress = Callable[[int], object]
"""Called with the number of bytes read since its last call."""


class RowError(ValueError):
    """A line cannot be used; the message says why."""


Line = tuple[int, int, bytes | RowError]
"""The line's number, its byte offset (meaningful in a plain file), and its text or the reason it has none."""

TOO_LONG = f"longer than the limit of {MAX_LINE_BYTES // 2**20} MiB"

_BUFFER_BYTES = 2**18  # stays in the processor's cache between reading and parsing
_ENDINGS = (".jsonl", ".jsonl.gz", ".parquet")
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    parquet.MAGIC: "piped or gzipped Parquet",
    b"ARROW1": "Arrow",
    b"PK\x03\x04": "zip or Excel",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
    b"version https://git-lfs": "Git LFS pointer",
}
_ARRAY_OR_INDENTED = re.compile(r'[\s\ufeff]*(\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n]\s*")')
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    """One path or many as a list of files, refusing one that would be counted twice."""
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names = [name for path in given for name in files_among([path]) or [path]]
    if not names:
        raise InputError("Give at least one file to read.")
    seen = set()
    for name in names:
        if (real := os.path.realpath(name)) in seen:
            raise InputError(f"{display_name(name)} is given twice, so its rows would count twice.")
        seen.add(real)
    return names


def display_name(path: str) -> str:
    return "standard input" if path == STDIN else path


def total_bytes(paths: Iterable[str]) -> int | None:
    """The size of the files together, or None when one of them is a pipe."""
    sizes = [Path(path).stat().st_size if _is_regular(path) else None for path in paths]
    return None if None in sizes else sum(filter(None, sizes))


def is_plain(path: str) -> bool:
    """Whether this is UTF-8 JSONL on disk, which can be split into spans and read again by offset."""
    if not _is_regular(path):
        return False
    with _open(path) as file:
        head = file.read(_BUFFER_BYTES)
    return not head.startswith((_GZIP, *_OTHER_FORMATS)) and _is_utf8_lines(head)


def is_parquet(path: str) -> bool:
    if not _is_regular(path):
        return False
    with _open(path) as file:
        return file.read(len(parquet.MAGIC)) == parquet.MAGIC


def files_among(paths: Iterable[str]) -> list[str]:
    """The paths, with each folder replaced by its rollout files, `2.jsonl` before `10.jsonl`."""
    files = []
    for path in paths:
        if Path(path).is_dir():
            names = [str(file) for ending in _ENDINGS for file in Path(path).glob(f"[!.]*{ending}")]
            files += sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        else:
            files.append(path)
    return files


def lines_in_span(path: str, start: int, end: int) -> Iterator[Line]:
    """The lines of a plain file that begin in `[start, end)`, numbered from 1."""
    return _split_lines(_open(path), start, end)


def lines_in(path: str, progress: Progress | None = None) -> Iterator[Line]:
    """Every line of a file, object of a JSON array or row of a Parquet file, as UTF-8."""
    number = 0
    if is_parquet(path):
        size = Path(path).stat().st_size
        for number, (text, share) in enumerate(parquet.rows_as_json(path), start=1):
            if progress:
                progress(round(number * share * size) - round((number - 1) * share * size))
            yield number, 0, text if len(text) <= MAX_LINE_BYTES else RowError(TOO_LONG)
        return
    with _open(path) as file:
        try:
            for line in _decode(file, display_name(path), progress):
                number = line[0]
                yield line
        except EOFError:
            yield number + 1, 0, RowError("the gzip stream ends early: the file is cut off")
        except (OSError, zlib.error) as error:
            raise InputError(f"Cannot read {display_name(path)} past line {number}: {error}") from None


def _is_regular(path: str) -> bool:
    return path != STDIN and Path(path).is_file()


def _open(path: str) -> AbstractContextManager[Any]:
    if path == STDIN:
        return nullcontext(sys.stdin.buffer)
    try:
        return Path(path).open("rb", buffering=_BUFFER_BYTES)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a JSONL or Parquet file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _decode(file: io.BufferedIOBase, name: str, progress: Progress | None) -> Iterator[Line]:
    source = _Lookahead(file, progress)
    if source.head.startswith(_GZIP):
        source = _Lookahead(gzip.GzipFile(fileobj=source))
    for magic, kind in _OTHER_FORMATS.items():
        if source.head.startswith(magic):
            raise InputError(f"{name} is a {kind} file. rollscope reads JSONL, and Parquet on disk.")
    stream = io.BufferedReader(source, _BUFFER_BYTES)
    if _is_utf8_lines(source.head):
        return _split_lines(nullcontext(stream), 0, sys.maxsize)
    encoding = _encoding(source.head)
    # Undecodable bytes are passed on, so that they spoil one row and not the file.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape" if encoding == "utf-8" else "replace")
    return _split_objects(text, name) if _spans_lines(source.head) else _split_text(text)


class _Lookahead(io.RawIOBase):
    """A stream whose first bytes can be looked at before they are read, even from a pipe."""

    def __init__(self, stream: io.BufferedIOBase, progress: Progress | None = None) -> None:
        self._stream, self._progress = stream, progress
        self.head = b""
        try:
            while len(self.head) < _BUFFER_BYTES and (more := stream.read1(_BUFFER_BYTES)):
                self.head += more
        except EOFError:
            pass  # a cut-off gzip raises again, once the lines before the cut are read
        self._unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._unread.readinto(buffer) or self._stream.readinto1(buffer)
        if self._progress:
            self._progress(count)
        return count


def _encoding(head: bytes) -> str:
    if head.startswith(b"\0\0\0\0"):  # a hole left by a crash, not a wide encoding
        return "utf-8"
    return json.detect_encoding(head).removesuffix("-sig")


def _spans_lines(head: bytes) -> bool:
    return bool(_ARRAY_OR_INDENTED.match(head.decode(_encoding(head), "replace")))


def _is_utf8_lines(head: bytes) -> bool:
    ends_lines_with_cr = b"\r" in head[:-1] and b"\n" not in head
    return _encoding(head) == "utf-8" and not ends_lines_with_cr and not _spans_lines(head)


def _split_lines(opened: AbstractContextManager[IO[bytes]], offset: int, end: int) -> Iterator[Line]:
    with opened as stream:
        if offset:  # a line that began earlier belongs to the span before
            stream.seek(offset - 1)
            offset += len(stream.readline(end - offset + 1)) - 1
        number, readline, limit = 0, stream.readline, MAX_LINE_BYTES + 1
        while offset < end and (line := readline(limit)):
            number += 1
            size = len(line)
            if size < limit:
                yield number, offset, line
            else:
                while line and not line.endswith(b"\n"):
                    line = readline(_BUFFER_BYTES)
                    size += len(line)
                yield number, offset, RowError(TOO_LONG)
            offset += size


def _split_text(text: IO[str]) -> Iterator[Line]:
    number = 0
    while line := text.readline(MAX_LINE_BYTES + 1):
        number += 1
        if len(line) <= MAX_LINE_BYTES:
            yield number, 0, line.encode(errors="surrogateescape")
        else:
            while line and not line.endswith("\n"):
                line = text.readline(_BUFFER_BYTES)
            yield number, 0, RowError(TOO_LONG)


def _split_objects(text: IO[str], name: str) -> Iterator[Line]:
    """The objects of an array, or indented objects one after another, each made into one line."""
    decoder, buffer, at, number = json.JSONDecoder(strict=False), "", 0, 1
    while True:
        start = _BETWEEN_OBJECTS.match(buffer, at).end()  # type: ignore[union-attr]
        number += buffer.count("\n", at, start)
        try:
            _, at = decoder.raw_decode(buffer, start)
        except RecursionError:
            raise InputError(f"{name}:{number}: nested too deeply to read on.") from None
        except json.JSONDecodeError as error:
            # Without one object a line there is no safe place to pick up again after an error.
            if error.pos < len(buffer) - len("-Infinity") and not error.msg.startswith("Unterminated"):
                number += buffer.count("\n", start, error.pos)
                raise InputError(f"{name}:{number}: not valid JSON ({error.msg}).") from None
            buffer, at = buffer[start:], 0
            if len(buffer) > MAX_LINE_BYTES:
                raise InputError(f"{name}:{number}: an object is {TOO_LONG}.") from None
            if more := text.read(max(_BUFFER_BYTES, len(buffer))):
                buffer += more
                continue
            if buffer:
                yield number, 0, RowError("the file ends in the middle of a row: it is cut off")
            return
        yield number, 0, buffer[start:at].replace("\n", " ").encode(errors="surrogateescape")
        number += buffer.count("\n", start, at)
