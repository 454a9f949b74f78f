"""Mark stretches of a conversation: the matches of a search, or what differs from another rollout."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate, zip_longest

from markupsafe import Markup

from rollscope.datasets.formats.conversation import Entry
from rollscope.datasets.formats.payloads import Part
from rollscope.datasets.formats.prompts import shared_length

_WORD = re.compile(r"\w+\s*|\W\s*")
_MOST_WORDS_ALIGNED = 1500  # aligning takes time by the square
_LEAST_LIKENESS = 0.4
_NOTHING = Entry("unknown", "", [])


def marked(text: str, spans: Iterable[tuple[int, int]]) -> Markup:
    """Escape the text, and put the spans in `<mark>`."""
    pieces, at = [], 0
    for start, end in spans:
        if end > start:
            pieces += [text[at:start], Markup("<mark>%s</mark>") % text[start:end]]
            at = end
    return Markup().join([*pieces, text[at:]])


def matches(text: str, pattern: re.Pattern[str]) -> Markup:
    return marked(text, (match.span() for match in pattern.finditer(text)))


def with_matches(entry: Entry, pattern: re.Pattern[str]) -> Entry:
    return _with_marks(entry, _NOTHING, lambda text, _: matches(text, pattern))


def side_by_side(left: list[Entry], right: list[Entry]) -> Iterator[tuple[Entry | None, Entry | None]]:
    """Pair entries by their kind and name, and mark what differs."""
    kinds = [[(entry.kind, entry.name) for entry in entries] for entries in (left, right)]
    matcher = SequenceMatcher(None, kinds[0], kinds[1], autojunk=False)
    for tag, left_from, left_to, right_from, right_to in matcher.get_opcodes():
        for one, other in zip_longest(left[left_from:left_to], right[right_from:right_to]):
            yield (
                one and _with_marks(one, other if tag == "equal" else _NOTHING, _with_differences),
                other and _with_marks(other, one if tag == "equal" else _NOTHING, _with_differences),
            )


def _with_marks(entry: Entry, other: Entry, mark: Callable[[str, str], Markup]) -> Entry:
    """Mark each text of an entry, given the text in its place in the other entry."""

    def parts(own: list[Part], others: list[Part]) -> list[Part]:
        pairs = zip(own, [part.value for part in others] + [""] * len(own), strict=False)
        return [p if p.kind == "image" else Part(p.kind, mark(p.value, text)) for p, text in pairs]

    name = mark(entry.name, other.name) if entry.kind == "call" else entry.name
    output = entry.output and parts(entry.output, other.output or [])
    return replace(entry, name=name, parts=parts(entry.parts, other.parts), output=output)


def _with_differences(text: str, other: str) -> Markup:
    """Mark the words that the other text lacks, or all from where they part if little is in common."""
    words, others = _WORD.findall(text), _WORD.findall(other)
    edges = list(accumulate(map(len, words), initial=0))
    first = shared_length(words, others)
    tail = shared_length(words[first:][::-1], others[first:][::-1])
    words, others = words[first : len(words) - tail], others[first : len(others) - tail]
    if max(len(words), len(others)) <= _MOST_WORDS_ALIGNED:
        matcher = SequenceMatcher(None, words, others)
        if matcher.ratio() >= _LEAST_LIKENESS:
            changes = ((start, end) for tag, start, end, _, _ in matcher.get_opcodes() if tag != "equal")
            return marked(text, [(edges[first + start], edges[first + end]) for start, end in changes])
    return marked(text, [(edges[first], edges[first + len(words)])])
