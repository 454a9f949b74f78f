"""Mark stretches of a conversation: the matches of a search, or what differs from another rollout."""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, zip_longest

from markupsafe import Markup

from rollscope.datasets.formats.conversation import Entry
from rollscope.datasets.formats.payloads import Part
from rollscope.datasets.formats.prompts import shared_length

Span = tuple[int, int]

_WORD = re.compile(r"\w+\s*|\W\s*")
_MOST_WORDS_ALIGNED = 1500  # aligning takes time by the square
_LEAST_LIKENESS = 0.4


def marked(text: str, spans: Iterable[Span]) -> Markup:
    """Escape the text, and put the spans in `<mark>`."""
    pieces, at = [], 0
    for start, end in spans:
        if end > start:
            pieces += [text[at:start], Markup("<mark>%s</mark>") % text[start:end]]
            at = end
    return Markup().join([*pieces, text[at:]])


def with_matches(entries: list[Entry], pattern: re.Pattern[str] | None) -> list[Entry]:
    if pattern is None:
        return entries

    def mark(parts: list[Part]) -> list[Part]:
        return [
            part if part.kind == "image" else Part(part.kind, matches(part.value, pattern)) for part in parts
        ]

    return [
        replace(
            entry,
            name=matches(entry.name, pattern) if entry.kind == "call" else entry.name,
            parts=mark(entry.parts),
            output=entry.output and mark(entry.output),
        )
        for entry in entries
    ]


def matches(text: str, pattern: re.Pattern[str]) -> Markup:
    return marked(text, (match.span() for match in pattern.finditer(text)))


def side_by_side(left: list[Entry], right: list[Entry]) -> list[tuple[Entry | None, Entry | None]]:
    """Pair entries by their kind and name, and mark what differs."""
    kinds = [[(entry.kind, entry.name) for entry in entries] for entries in (left, right)]
    matcher = SequenceMatcher(None, kinds[0], kinds[1], autojunk=False)
    pairs: list[tuple[Entry | None, Entry | None]] = []
    for tag, left_from, left_to, right_from, right_to in matcher.get_opcodes():
        for one, other in zip_longest(left[left_from:left_to], right[right_from:right_to]):
            pairs.append(
                (_against(one, other), _against(other, one)) if tag == "equal" else (_all(one), _all(other))
            )
    return pairs


def _all(entry: Entry | None) -> Entry | None:
    if entry is None:
        return None
    name = marked(entry.name, [(0, len(entry.name))]) if entry.kind == "call" else entry.name
    return replace(_against(entry, Entry(entry.kind, "", [])), name=name)


def _against(entry: Entry, other: Entry) -> Entry:
    def mark(parts: list[Part], others: list[Part]) -> list[Part]:
        texts = [part.value for part in others] + [""] * len(parts)
        return [
            part
            if part.kind == "image"
            else Part(part.kind, marked(part.value, _differences(part.value, text)))
            for part, text in zip(parts, texts, strict=False)
        ]

    output = entry.output and mark(entry.output, other.output or [])
    return replace(entry, parts=mark(entry.parts, other.parts), output=output)


def _differences(text: str, other: str) -> list[Span]:
    """Find the words that the other text lacks, or all from where they part if little is in common."""
    words, others = _WORD.findall(text), _WORD.findall(other)
    edges = list(accumulate(map(len, words), initial=0))
    first = shared_length(words, others)
    tail = shared_length(words[first:][::-1], others[first:][::-1])
    words, others = words[first : len(words) - tail], others[first : len(others) - tail]
    if max(len(words), len(others)) <= _MOST_WORDS_ALIGNED:
        matcher = SequenceMatcher(None, words, others)
        if matcher.ratio() >= _LEAST_LIKENESS:
            changes = (change for change in matcher.get_opcodes() if change[0] != "equal")
            return [(edges[first + start], edges[first + end]) for _, start, end, _, _ in changes]
    return [(edges[first], edges[first + len(words)])]
