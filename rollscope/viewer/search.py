"""Find the rollouts whose conversation has some text. Each request takes a search a little further."""

import re
import threading
import time
from array import array
from collections.abc import Iterator

import msgspec
import numpy as np

from rollscope.datasets.formats.conversation import Entry
from rollscope.datasets.profile.tally import Indices
from rollscope.viewer.index import Index

SECONDS_PER_REQUEST = 0.6

_BLOCK_BYTES = 2**20
_LOWER_CASE = 0x20  # the bit that tells an ASCII letter's cases apart
_NEVER_ESCAPED = re.compile(r"[\w.-]+( [\w.-]+)*", re.ASCII)


class _Offer(msgspec.Struct, frozen=True):
    tools: msgspec.Raw = msgspec.Raw()


class _Offers(_Offer, frozen=True):
    responses_create_params: _Offer = _Offer()
    response: _Offer = _Offer()


_decode_offers = msgspec.json.Decoder(_Offers).decode


def pattern_of(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text), re.IGNORECASE)


def texts_of(entry: Entry) -> Iterator[str]:
    """What is searched: not the role, which every rollout has."""
    if entry.kind == "call":
        yield entry.name
    yield from (value for kind, value in (*entry.parts, *(entry.output or ())) if kind != "image")


class Search:
    """Bytes are sifted first, since parsing a row costs thirty times as much.

    Attributes:
        covered: How many rollouts have been searched.
    """

    def __init__(self, index: Index, text: str) -> None:
        self.covered = 0
        self._index, self._pattern, self._clues = index, pattern_of(text), _clues(text)
        self._found = array("q")
        self._rows_per_block = 16
        self._lock = threading.Lock()

    def advance(self, rollouts: int) -> Indices:
        """Search on for a moment among the first `rollouts`, and return all that match so far."""
        deadline = time.monotonic() + SECONDS_PER_REQUEST
        with self._lock:
            while self.covered < rollouts and time.monotonic() < deadline:
                numbers, size = range(self.covered, min(self.covered + self._rows_per_block, rollouts)), 1
                found: list[int] = []
                for block, starts in self._index.rows.blocks(numbers):
                    size += len(block)
                    found += self._matches(block, starts)
                self._found.extend(found)
                self.covered = numbers.stop
                self._rows_per_block = min(max(len(numbers) * _BLOCK_BYTES // size, 1), 1000)
            return np.array(self._found, np.intp)

    def _matches(self, block: bytes, starts: dict[int, int]) -> Iterator[int]:
        folded = _folded(block)
        if not any(clue in folded for clue in self._clues):
            return
        for rollout, start in starts.items():
            end = block.find(b"\n", start) + 1 or len(block)
            hits = sum(folded.count(clue, start, end) for clue in self._clues)
            if hits and hits > self._hits_in_tools(block[start:end]):
                entries = self._index.conversation(rollout, block[start:end]).entries
                if any(self._pattern.search(text) for entry in entries for text in texts_of(entry)):
                    yield rollout

    def _hits_in_tools(self, line: bytes) -> int:
        """Every row offers every tool, so a tool's name alone does not make a row worth parsing."""
        try:
            row = _decode_offers(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return 0
        offers = [_folded(bytes(part.tools)) for part in (row, row.responses_create_params, row.response)]
        return sum(offer.count(clue) for offer in offers for clue in self._clues)


def _clues(text: str) -> set[bytes]:
    """A line that matches has one of these, however its JSON escapes the text."""
    plain = max((run[0] for run in _NEVER_ESCAPED.finditer(text)), key=len, default="")
    letter = max(text)
    if len(plain) >= 3 or letter.isascii():
        return {_folded(plain.encode())}
    cases = {letter, letter.lower()[0], letter.upper()[0]}
    escapes = {f"u{case.encode('utf-16-be', 'replace')[-2:].hex()}" for case in cases}
    return {_folded(form.encode(errors="replace")) for form in cases | escapes}


def _folded(data: bytes) -> bytes:
    """Several times as quick as `lower`. That it also merges some signs only lets more lines through."""
    return (np.frombuffer(data, np.uint8) | _LOWER_CASE).tobytes()
