"""Find the rollouts whose conversation has some text. Each request takes a search a little further."""

import re
import threading
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress

import msgspec
import numpy as np

from rollscope.datasets.formats.batch import Indices
from rollscope.datasets.formats.conversation import Entry
from rollscope.datasets.formats.reader import decoder_of
from rollscope.datasets.read.rows import object_in
from rollscope.viewer.index import Index

SECONDS_PER_REQUEST = 0.6

_BLOCK_BYTES = 2**20
_LOWER_CASE = 0x20  # the bit that tells an ASCII letter's cases apart
_NEVER_ESCAPED = re.compile(r"[\w.-]+(\s+[\w.-]+)*", re.ASCII)
# White space in folded JSON, where a backslash has become `|`, and a raw tab or return a sign from ) to -.
_SPACE = rb"(?:[ )-\-\x80-\xff]|\|+[nrtf]|\|+u[0-9a-f]{4})+"
_OFFERS = ("tools", "responses_create_params.tools", "response.tools")
_decode_offers = decoder_of(dict.fromkeys(_OFFERS, msgspec.Raw))


def pattern_of(text: str) -> re.Pattern[str]:
    """Match the text in either case, with any white space between its words. Space at an end ends a word."""
    words = r"\s+".join(map(re.escape, text.split()))
    before = r"(?<!\w)" if re.match(r"\s+\w", text, re.ASCII) else ""
    after = r"(?!\w)" if re.search(r"\w\s+$", text, re.ASCII) else ""
    return re.compile(before + (words or r"\s+") + after, re.IGNORECASE)


def texts_of(entry: Entry) -> Iterator[str]:
    """Yield what is searched: what is shown, apart from the role, and then what it was made from."""
    if entry.kind == "call":
        yield entry.name
    yield from (value for kind, value in (*entry.parts, *(entry.output or ())) if kind != "image")
    yield from entry.written


class Search:
    """Sifts bytes first, since parsing a row costs thirty times as much."""

    def __init__(self, index: Index, text: str) -> None:
        self._covered = 0
        self._index, self._pattern, self._clue = index, pattern_of(text), _clue(text)
        self._found = array("q")
        self._rows_per_block = 16
        self._lock = threading.Lock()

    def advance(self, rollouts: int) -> tuple[int, Indices]:
        """Search on for a moment among the first `rollouts`. Return how many are covered, and the matches."""
        deadline = time.monotonic() + SECONDS_PER_REQUEST
        with self._lock:
            while self._covered < rollouts and time.monotonic() < deadline:
                numbers = range(self._covered, min(self._covered + self._rows_per_block, rollouts))
                lines = self._index.rows.lines(numbers)
                self._found.extend(list(compress(numbers, map(self._matches, numbers, lines))))
                self._covered = numbers.stop
                self._rows_per_block = min(len(lines) * _BLOCK_BYTES // (1 + sum(map(len, lines))) + 1, 1000)
            return self._covered, np.array(self._found, np.intp)

    def _matches(self, rollout: int, line: bytes) -> bool:
        if not (hits := self._hits(line)):
            return False
        # Every row has the tools on offer, so hits in those make none worth parsing.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            row = _decode_offers(line)
            offers = (row, object_in(row, "responses_create_params"), object_in(row, "response"))
            hits -= sum(self._hits(offer["tools"]) for offer in offers if "tools" in offer)
        entries = self._index.conversation(rollout, line).entries if hits > 0 else []
        return any(self._pattern.search(text) for entry in entries for text in texts_of(entry))

    def _hits(self, text: bytes | msgspec.Raw) -> int:
        return len(self._clue.findall(_folded(text)))


def _clue(text: str) -> re.Pattern[bytes]:
    """Make a pattern that every matching line has once it is folded, however its JSON escapes the text."""
    plain = max((run[0] for run in _NEVER_ESCAPED.finditer(text)), key=len, default="")
    letter = max("".join(text.split()), default=" ")
    if len(plain) >= 3 or letter.isascii():
        return re.compile(_SPACE.join(re.escape(_folded(word.encode())) for word in plain.split()) or b"{")
    cases = {letter, letter.lower()[0], letter.upper()[0]}
    escapes = {f"u{case.encode('utf-16-be', 'replace')[-2:].hex()}" for case in cases}
    return re.compile(
        b"|".join(re.escape(_folded(form.encode(errors="replace"))) for form in cases | escapes)
    )


def _folded(data: bytes | msgspec.Raw) -> bytes:
    """Fold case several times as fast as `lower`. That some signs merge too only lets more lines through."""
    return (np.frombuffer(data, np.uint8) | _LOWER_CASE).tobytes()
