"""What `stats` needs of a very long line. Parsed whole, its small values would take 30 times its size."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from rollscope.datasets.rows import Json, Row, parse_row, strip_line
from rollscope.datasets.sources import RowError

LONG_BYTES = 2**20

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:\[\]{}"]+')
_DEPTH_CHANGE = {b"[": 1, b"{": 1, b"]": -1, b"}": -1}
_USER = {"role": "user"}


class LongRequest(NamedTuple):
    """`fields` has a stand-in for each tool and each user message. `dumped` is spaced as by `json.dumps`."""

    fields: Row
    dumped: bytes


class _Item(msgspec.Struct, gc=False):
    role: Any = None


class _Request(msgspec.Struct):
    input: list[_Item | str | None] | str | None = None
    tools: list[Raw] | None = None
    temperature: Any = None


def parse_sparingly(line: bytes | RowError) -> Row | None:
    """As `parse_row`. In a long line, arrays become iterators over their plain values, and objects None."""
    if isinstance(line, RowError) or len(line) < LONG_BYTES:
        return parse_row(line)
    try:
        columns = msgspec.json.decode(strip_line(line), type=dict[str, Raw])
        return {name: _column(name, text) for name, text in columns.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return parse_row(line)  # which takes more, and explains the rest


def _column(name: str, text: Raw) -> object:
    opening = bytes(memoryview(text)[:1])
    if name == "responses_create_params" and opening == b"{":
        request = msgspec.json.decode(text, type=_Request)
        asked: Any = request.input
        if isinstance(asked, list):
            roles = (str(item.role).strip().lower() for item in asked if isinstance(item, _Item))
            asked = [_USER for role in roles if role == "user"]
        fields = {"input": asked, "tools": request.tools, "temperature": request.temperature}
        return LongRequest(fields, msgspec.json.format(memoryview(text), indent=0))
    if name == "response" or opening == b"{":
        return None
    return _plain_values(text) if opening == b"[" else msgspec.json.decode(text)


def _plain_values(array: Raw) -> Iterator[Json]:
    depth = 0
    for match in _TOKEN.finditer(memoryview(array)):
        if change := _DEPTH_CHANGE.get(token := match[0]):
            depth += change
        elif depth == 1:
            try:
                yield msgspec.json.decode(token)
            except (msgspec.DecodeError, UnicodeDecodeError):  # a number out of range, or damaged text
                yield token.decode(errors="replace") if token.startswith(b'"') else None
