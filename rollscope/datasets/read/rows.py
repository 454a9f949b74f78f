"""Parse lines into rows, and keep account of the lines that cannot be parsed."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import msgspec

from rollscope.core.errors import InputError
from rollscope.core.wording import counted, printable
from rollscope.datasets.read.files import StrPath, display_name
from rollscope.datasets.read.lines import MAX_LINE_BYTES, TOO_LONG, Progress, RowError, lines_in

MAX_DEPTH = 200
MAX_CONTAINERS = 500_000
"""Once parsed, an empty message takes thirty times its size, so a line of few bytes can fill the memory."""

Json: TypeAlias = bool | int | float | str | list["Json"] | dict[str, "Json"] | None
Row = dict[str, Any]  # `Json` would need a cast at every look-up
ParseFloat = Callable[[str], float] | None

_EXAMPLES_KEPT, _KEYS_LISTED = 20, 40
_PADDING = b" \t\r\n\x0c\x1a\x1e"  # with DOS's end-of-file mark and the record separator of `jq --seq`
_CSV_ROW = re.compile(r'("[^"]*"|[\w.-]*)([,;\t]("[^"]*"|[\w .-]*))+')
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


class BadLine(NamedTuple):
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


@dataclass
class BadLines:
    """Counts skipped lines and remembers the first few. When `strict`, the first one is an error."""

    strict: bool = False
    count: int = 0
    examples: list[BadLine] = field(default_factory=list)

    def add(self, path: str, line: int, reason: str) -> None:
        bad = BadLine(display_name(path), line, printable(reason))
        if self.strict:
            raise InputError(str(bad))
        self.count += 1
        if len(self.examples) < _EXAMPLES_KEPT:
            self.examples.append(bad)

    def describe(self) -> str:
        """Describe the skipped lines, or return nothing when every line was good."""
        if not self.count:
            return ""
        lines = [f"Skipped {counted(self.count, 'bad line')}:", *(f"  {bad}" for bad in self.examples)]
        if self.count > len(self.examples):
            lines.append(f"  and {self.count - len(self.examples):,} more")
        return "\n".join(lines)


def read_rows(
    path: StrPath, bad_lines: BadLines | None = None, *, progress: Progress | None = None
) -> Iterator[tuple[int, Row]]:
    """Stream `(line number, row)` from JSONL, a JSON array or Parquet; `-` is standard input.

    Bad lines are skipped and added to `bad_lines`. Without it, the first one raises `InputError`.
    """
    path, bad_lines = os.fspath(path), bad_lines or BadLines(strict=True)
    for number, _, line in lines_in(path, progress):
        try:
            if (row := parse_row(line)) is not None:
                yield number, row
        except RowError as error:
            bad_lines.add(path, number, str(error))


def strip_line(line: bytes) -> bytes:
    # Joining files with `cat` leaves a byte-order mark on any line.
    return line.removeprefix(codecs.BOM_UTF8).strip(_PADDING)


def parse_row(line: bytes, parse_float: ParseFloat = None) -> Row | None:
    """Return the object on a line, or None for a blank line. Raises `RowError`."""
    if len(line) > MAX_LINE_BYTES:
        raise RowError(TOO_LONG)
    if not (line := strip_line(line).removesuffix(b",")):
        return None
    row = parse_json(line, parse_float)
    if not isinstance(row, dict):
        kind = "an array" if isinstance(row, list) else "a string" if isinstance(row, str) else "a bare value"
        raise RowError(f"expected a JSON object, found {kind}")
    return row


def parse_json(text: bytes, parse_float: ParseFloat = None) -> Json:
    """Parse any JSON that is within the limits. Raises `RowError`."""
    containers = count_containers(text)
    try:
        value = _parse_leniently(text, parse_float) if parse_float else msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        value = _parse_leniently(text)
    level = [value] if containers > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not (level := [child for parent in level for child in _children(parent)]):
            return value
    raise RowError(_TOO_DEEP)


def count_containers(text: bytes, limit: int = MAX_CONTAINERS) -> int:
    """Count objects and arrays, with any brackets inside strings. Raises `RowError` past the limit."""
    if (containers := text.count(b"{") + text.count(b"[")) > limit:
        raise RowError(f"has more than the limit of {limit:,} objects and arrays")
    return containers


def _parse_leniently(line: bytes, parse_float: ParseFloat = None) -> Json:
    """Take what Python writes and strict JSON lacks, such as NaN or half an emoji, and explain the rest."""
    try:
        return json.loads(line.decode(), strict=False, parse_float=parse_float)
    except UnicodeDecodeError as error:
        raise RowError(f"not UTF-8 (byte {line[error.start]:#04x}): save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RowError(_explain(error)) from None
    except RecursionError:
        raise RowError(_TOO_DEEP) from None
    except ValueError:
        raise RowError("a number has too many digits") from None


def _children(value: Json) -> Iterable[Json]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _explain(error: json.JSONDecodeError) -> str:
    text = error.doc
    if "\0" in text:
        return "has NUL bytes: UTF-16 was appended to UTF-8, or the writer crashed"
    if text.startswith("{'"):
        return "a Python dict, not JSON: write rows with json.dumps"
    if len(text) < 2000 and _CSV_ROW.fullmatch(text):
        return "looks like CSV or TSV: rollscope reads JSONL and Parquet, so convert the file"
    if not text.startswith(("{", "[")):
        return f"not a JSON object: starts with {text[:30]!r}"
    if error.msg.startswith("Unterminated") or error.pos == len(text):
        return "the JSON is cut off"
    if error.msg == "Extra data" and text[error.pos :].lstrip(",\ufeff").startswith("{"):
        return f"a second object starts at column {error.colno}: a newline is missing"
    return f"not valid JSON ({error.msg} at column {error.colno}: {text[error.pos : error.pos + 20]!r})"


def dig(value: Json, path: str) -> Json:
    """Return the value at a dotted path such as `info.scores.0`, or None. A key that itself has dots wins."""
    if isinstance(value, dict) and path in value:
        return value[path]
    head, _, rest = path.partition(".")
    if isinstance(value, dict):
        child = value.get(head)
    elif isinstance(value, list) and head.removeprefix("-").isdecimal():
        child = value[int(head)] if -len(value) <= int(head) < len(value) else None
    else:
        return None
    return dig(child, rest) if rest else child


def object_in(row: Row, name: str) -> Row:
    """Give the object in a field, or an empty one if the field holds anything else."""
    return value if isinstance(value := row.get(name), dict) else {}


def key_paths(row: Row) -> str:
    """List a row's keys, and those of its small nested objects, for an error message."""
    small = {key: value for key, value in row.items() if isinstance(value, dict) and len(value) <= 8}
    paths = [*row, *(f"{key}.{child}" for key, value in small.items() for child in value)]
    listed = ", ".join(printable(path[:80]) for path in paths[:_KEYS_LISTED]) or "none"
    return f"{listed}, ..." if len(paths) > _KEYS_LISTED else listed
