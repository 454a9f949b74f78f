"""Turn a file, however it was saved, into numbered lines of UTF-8 JSON."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import IO

from rollscope.core.errors import InputError
from rollscope.datasets.read import parquet
from rollscope.datasets.read.files import STDIN, display_name, is_regular

MAX_LINE_BYTES = 32 * 2**20
TOO_LONG = f"longer than the limit of {MAX_LINE_BYTES // 2**20} MiB"

Progress = Callable[[int], object]
"""Called with the number of bytes read since its last call."""


class RowError(ValueError):
    """A line cannot be used; the message says why."""


Place = int | bytes
"""Where to find a line again: its offset in a plain file, or else the line itself."""

Line = tuple[int, Place, bytes]
"""A line's number, place and text. One that is too long is cut short, just past the limit."""

_BUFFER_BYTES = 2**18  # stays in the processor's cache between reading and parsing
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


def is_plain(path: str) -> bool:
    """Say whether this is UTF-8 JSONL on disk, which can be split into spans and read again by offset."""
    head = _head(path)
    ends_lines_with_cr = b"\r" in head[:-1] and b"\n" not in head
    is_binary = head.startswith((_GZIP, *_OTHER_FORMATS))
    return is_regular(path) and _layout(head) == ("utf-8", False) and not (is_binary or ends_lines_with_cr)


def is_parquet(path: str) -> bool:
    return _head(path).startswith(parquet.MAGIC)


def lines_in_span(path: str, start: int = 0, end: int = sys.maxsize) -> Iterator[tuple[int, int, bytes]]:
    """Yield the lines of a plain file that begin in `[start, end)`, numbered from 1."""
    with _open(path) as file:
        if offset := start:  # a line that began earlier belongs to the span before
            file.seek(offset - 1)
            offset += len(file.readline(end - offset + 1)) - 1
        for number in count(1):
            if offset >= end or not (line := file.readline(MAX_LINE_BYTES + 1)):
                return
            yield number, offset, line
            offset += len(line)
            while len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
                offset += len(line := file.readline(MAX_LINE_BYTES + 1))


def lines_in(path: str, progress: Progress | None = None) -> Iterator[Line]:
    """Yield every line of a file, object of a JSON array or row of a Parquet file, as UTF-8."""
    plain, done = is_plain(path), 0
    for number, position, line in lines_in_span(path) if plain else _converted(path):
        if progress and position > done:
            progress(position - done)
            done = position
        yield number, position if plain else line, line
    if progress and is_regular(path):
        progress(Path(path).stat().st_size - done)


def _converted(path: str) -> Iterator[tuple[int, int, bytes]]:
    """Yield the lines of a file that is not plain, with the bytes read so far in place of an offset."""
    if is_parquet(path):
        yield from parquet.lines_in(path)
        return
    name, on_disk, number, piped = display_name(path), is_regular(path), 0, 0
    with _open(path) as file:
        try:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
            for number, text in _texts(stream, name):
                line = text.encode(errors="surrogateescape")
                piped += len(line)
                yield number, file.tell() if on_disk else piped, line
        except EOFError:
            yield number + 1, 0, b"{"  # stands for the lost row, which then counts as cut off
        except (OSError, zlib.error) as error:
            raise InputError(f"Cannot read {name} past line {number}: {error}") from None


def _texts(stream: io.BufferedReader | gzip.GzipFile, name: str) -> Iterator[tuple[int, str]]:
    head = stream.peek(_BUFFER_BYTES)
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{name} is a {kind} file. rollscope reads JSONL, and Parquet on disk.")
    encoding, spans_lines = _layout(head)
    # Undecodable bytes are passed on, so that they spoil one row and not the file.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape" if encoding == "utf-8" else "replace")
    return _objects(text, name) if spans_lines else _text_lines(text)


def _layout(head: bytes) -> tuple[str, bool]:
    """Return the file's encoding, and whether its objects span lines."""
    is_hole = head.startswith(b"\0\0\0\0")  # left by a crash, and no wide encoding
    encoding = "utf-8" if is_hole else json.detect_encoding(head).removesuffix("-sig")
    return encoding, bool(_ARRAY_OR_INDENTED.match(head.decode(encoding, "replace")))


def _text_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    for number in count(1):
        if not (line := text.readline(MAX_LINE_BYTES + 1)):
            return
        yield number, line
        while line and not line.endswith("\n"):  # the rest of a line that is too long
            line = text.readline(_BUFFER_BYTES)


def _objects(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Yield the objects of an array, or indented objects one after another, each as one line."""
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
                raise EOFError from None
            return
        yield number, buffer[start:at].replace("\n", " ")
        number += buffer.count("\n", start, at)


def _head(path: str) -> bytes:
    """Read the start of a file on disk. A pipe gives nothing, as it can be read only once."""
    if not is_regular(path):
        return b""
    with _open(path) as file:
        return file.peek()


def _open(path: str) -> io.BufferedReader:
    if path == STDIN:
        return io.BufferedReader(sys.stdin.buffer, _BUFFER_BYTES)  # type: ignore[arg-type,type-var]
    try:
        return Path(path).open("rb", buffering=_BUFFER_BYTES)  # type: ignore[return-value]
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a JSONL or Parquet file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
