"""Find a task's prompt inside the text that a chat template made of it, as verl and TRL log it."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rollscope.datasets.read.rows import Json, dig

_MEDIA = re.compile(r"<(?:image|video|audio)>")  # a template replaces these with its own tokens
_INNER_WORD = re.compile(r"(?<=\W)\w+(?=\W)")  # the first and the last may be glued to a role's name
# Without these, "What is 1 + 1" would be found in a prompt that asks "What is 1 + 12".
_TURN_OPENS = re.compile(r"(^|[>\]:\n]|user|human|system)[ \t]*$", re.IGNORECASE)
_TURN_CLOSES = re.compile(r"\s*($|<\S|\[\S|##|assistant|model\s*$|\n\w+:)", re.IGNORECASE)
_LONGEST_OPENING = 40


class TemplatedPrompts:
    """Files each task under the rarest word of its prompt, so that a search tries few."""

    def __init__(self, prompts: Iterable[Json]) -> None:
        self._pieces = [list(_pieces(prompt)) for prompt in prompts]
        counts = Counter(word for pieces in self._pieces for word in _words(pieces))
        self._by_word: dict[str, list[int]] = defaultdict(list)
        for task, pieces in enumerate(self._pieces):
            if pieces:
                self._by_word[min(_words(pieces), key=counts.__getitem__, default="")].append(task)

    def tasks_in(self, text: str) -> list[int]:
        """List the tasks that fit best. A worked example may be a task too, so the last one wins."""
        text = _normal(text)
        candidates = (task for word in {"", *_words([text])} for task in self._by_word.get(word, ()))
        fits = {task: fit for task in candidates if (fit := _fit(self._pieces[task], text))}
        best = max(fits.values(), default=None)
        return sorted(task for task, fit in fits.items() if fit == best)


def _fit(pieces: list[str], text: str) -> tuple[int, int] | None:
    """Say where the last piece ends and how much all cover, if they are turns of the text, in order."""
    *earlier, last = pieces
    start = len(text)
    while (start := text.rfind(last, 0, start + len(last) - 1)) >= 0:
        opening = text[max(start - _LONGEST_OPENING, 0) : start]
        if _TURN_CLOSES.match(text, start + len(last)) and _TURN_OPENS.search(opening):
            break
    end = start + len(last)
    for piece in reversed(earlier):
        start = text.rfind(piece, 0, start) if start >= 0 else -1
    return None if start < 0 else (end, sum(map(len, pieces)))


def _pieces(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(None, map(str.strip, _MEDIA.split(_normal(value))))
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif value is not None:
        yield from _pieces(dig(value, "content") or dig(value, "text"))


def _words(pieces: list[str]) -> set[str]:
    return {word for piece in pieces for word in _INNER_WORD.findall(piece)}


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)
