"""Pick the few fields of a profile out of the rollouts of any producer, and apply the user's options."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b
from math import fsum, nan
from typing import Any, NamedTuple

import msgspec
from google_crc32c import value as checksum
from msgspec import UNSET

from rollscope.datasets.formats import chat, nemo_gym, trl, verifiers, verl
from rollscope.datasets.formats.batch import (
    MOST_ATTEMPTS,
    UNNUMBERED,
    Batch,
    Context,
    Extra,
    Sample,
    evaluation_step,
)
from rollscope.datasets.formats.fields import Fields, Reading, Response
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.formats.values import (
    PROMPT,
    SPARE_IDS,
    as_answer,
    as_count,
    as_id,
    as_label,
    as_reward,
)
from rollscope.datasets.read.lines import Chunk, RowError
from rollscope.datasets.read.rows import (
    MAX_CONTAINERS,
    Row,
    count_containers,
    dig,
    parse_json,
    parse_row,
    strip_line,
)
from rollscope.datasets.read.store import full_row

POOLED = "none"
"""As the step's key, it says that rows have no training step."""

_MESSAGE_ID = re.compile(rb'"\w*id": ?"[^"]*"')  # a server gives every answer new ones
_MOST_CONTAINERS = 4 * MAX_CONTAINERS  # more, as few are parsed, and log-probabilities take many
_NO_EXTRA = Extra()
_decode = msgspec.json.Decoder(Fields).decode


class Keys(NamedTuple):
    """Dotted paths that replace the fields known by default, and what else to pick out."""

    task: str | None = None
    reward: str | None = None
    group: str | None = None
    step: str | None = None
    answer: str | None = None
    weights: dict[str, float] | None = None
    with_answers: bool = False
    with_checksums: bool = False
    with_completions: bool = False


class RolloutReader:
    """Turns lines into batches."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._prompt_ids: dict[bytes, str | None] = {}
        self._contexts: dict[object, Context] = {}
        paths = [path for path in keys if isinstance(path, str)]
        self._roots = sorted({root for path in paths for root in (path, path.partition(".")[0])})
        names = {f"field_{number}": root for number, root in enumerate(self._roots)}
        chosen = msgspec.defstruct("Chosen", [(name, Any, None) for name in names], rename=names)
        self._decode_chosen = msgspec.json.Decoder(chosen).decode

    def read(self, chunks: Iterable[Chunk], *, by_offset: bool) -> Batch:
        keys, bad, last_line = self._keys, list[tuple[int, str]](), 0
        columns: list[list[object]] = [[] for _ in Sample._fields]
        may_be_ordinary, self._contexts = not (self._roots or keys.weights or keys.with_completions), {}
        for numbers, offsets, lines in chunks:
            places, last_line = offsets if by_offset else lines, numbers[-1]
            checks = list(map(line_checksum, lines)) if keys.with_checksums else [0] * len(lines)
            if may_be_ordinary and (ordinary := nemo_gym.read_ordinary(lines, keys.with_answers)):
                picked: Iterable[Sequence[object]] = (*ordinary[:-1], checks, numbers, ordinary[-1], places)
            else:
                rows = zip(lines, checks, numbers, places, strict=True)
                picked = zip(*(sample for row in rows for sample in self._samples(*row, bad)), strict=True)
            for column, values in zip(columns, picked, strict=False):
                column += values
        batch = Batch.of(columns)
        batch.bad, batch.last_line = bad, last_line
        return batch

    def _samples(
        self, line: bytes | RowError, check: int, number: int, place: object, bad: list[tuple[int, str]]
    ) -> list[tuple[object, ...]]:
        """List the fields of a `Sample` for each rollout on the line, or add the line to `bad`."""
        if isinstance(line, bytes):
            with suppress(msgspec.DecodeError, RowError, UnicodeDecodeError, RecursionError):
                return self._pick(line, check, number, place)
        try:
            row = parse_row(line)
            return [] if row is None else self._pick(_standard_json(row), check, number, place)
        except (RowError, msgspec.DecodeError) as error:
            bad.append((number, str(error)))
            return []

    def _pick(self, line: bytes, check: int, number: int, place: object) -> list[tuple[object, ...]]:
        if len(line) > _MOST_CONTAINERS:
            count_containers(line, _MOST_CONTAINERS)
        row, chosen, samples = (
            _decode(line),
            self._chosen(line) if self._roots else {},
            list[tuple[object, ...]](),
        )
        for reading in _readings(row, line):
            attempt, own_id = self._attempt(reading), self._name_task(reading, row, chosen)
            context, reward = self._context(reading, chosen), self._reward(reading, chosen)
            figures = reward, reading.input_tokens, reading.output_tokens, reading.cut_off
            asked = 0 if reading.field == PROMPT else checksum(reading.prompt)
            extra = self._extra(reading, row, chosen, own_id)
            samples.append((context, reading.task, *figures, attempt, asked, check, number, extra, place))
        return samples

    def _chosen(self, line: bytes) -> Row:
        """Parse the top-level fields that the user's paths lead into."""
        values = msgspec.structs.astuple(self._decode_chosen(line))
        return {name: value for name, value in zip(self._roots, values, strict=True) if value is not None}

    def _attempt(self, reading: Reading) -> int:
        """Return the rollout's index, and note in its source what the index counts within."""
        attempt = None if reading.task is None else as_id(reading.attempt, "the rollout index")
        if self._keys.task:  # several indexes may be one task now
            reading.source = None if attempt is None else f"{reading.source}/{reading.task}"
        if self._keys.step and (attempt is not None or reading.draw or reading.columns):
            reading.source = f"{reading.source}/{reading.step}"  # pooled steps still each count from 0
        return attempt if type(attempt) is int and 0 <= attempt < MOST_ATTEMPTS else UNNUMBERED

    def _name_task(self, reading: Reading, row: Fields, chosen: Row) -> tuple[str, int | str] | None:
        """Name a task that has no index. Return any id that may prove a better name than its prompt."""
        if key := self._keys.task:
            reading.field, reading.task = key, as_id(dig(chosen, key), key)
        if key or reading.task is not None:
            reading.truth, reading.draw, reading.turns = None, None, ()
            return None
        names, own_id = SPARE_IDS if reading.draw or not reading.prompt else (*SPARE_IDS, "uid"), None
        for name in reversed(names):
            if (given := getattr(row, name)) is not None and (value := as_id(given, name)) is not None:
                own_id = name, value
        if task := reading.prompt and self._prompt_id(reading.prompt):
            reading.field, reading.task = PROMPT, task
            return own_id
        reading.field, reading.task = own_id or ("", None)
        return None

    def _context(self, reading: Reading, chosen: Row) -> Context:
        keys, step, group = self._keys, reading.step, reading.agent
        if keys.step:
            step = None if keys.step == POOLED else dig(chosen, keys.step)
        if keys.group:
            group = None if (label := dig(chosen, keys.group)) is None else as_label(label)
        if type(step) is not int:
            step = None if isinstance(step, list | dict) else as_id(step, "step")
        step = evaluation_step(step) if reading.is_evaluation else step
        context = Context(
            reading.field,
            step,
            group,
            reading.source,
            reading.env,
            reading.truth,
            reading.draw,
            reading.remarks,
        )
        return self._contexts.setdefault(context, context)  # one copy, also when pickled

    def _reward(self, reading: Reading, chosen: Row) -> float:
        keys, parts = self._keys, reading.components or {}
        if reading.failure:
            return nan
        if keys.weights:
            weighted = [weight * parts[name] for name, weight in keys.weights.items() if name in parts]
            reading.is_sum = sum(map(bool, keys.weights.values())) > 1
            return fsum(weighted) if weighted else nan
        if keys.reward:
            reading.is_sum = False
        return as_reward(dig(chosen, keys.reward) if keys.reward else reading.reward)

    def _extra(
        self, reading: Reading, row: Fields, chosen: Row, own_id: tuple[str, int | str] | None
    ) -> Extra | None:
        keys = self._keys
        answer = dig(chosen, keys.answer) if keys.answer else reading.answer
        for scores in filter(None, (reading.components, reading.columns)) if chosen else ():
            for name in scores.keys() & chosen.keys() - {keys.reward}:
                del scores[name]  # the user says that it is an id, a step or the like
        extra = Extra(
            reading.components or None,
            as_answer(answer) if keys.with_answers and answer is not UNSET else None,
            reading.is_sum,
            None,
            nan if row.advantage is None else as_count(row.advantage),
            reading.piece,
            reading.trace,
            own_id,
            reading.turns,
            reading.columns,
            _completion(row) if keys.with_completions else None,
        )
        return None if extra == _NO_EXTRA else extra

    def _prompt_id(self, text: bytes) -> str | None:
        # Hashing the text as it stands is far cheaper than parsing it, and a prompt comes many times.
        digest = blake2b(text, digest_size=16).digest()
        if digest not in self._prompt_ids:
            self._prompt_ids[digest] = prompt_id(parse_json(text))
        return self._prompt_ids[digest]


def line_checksum(line: bytes | RowError) -> int:
    """Combine a line's length and its CRC, which together tell apart the rows of even a large file."""
    line = strip_line(line) if isinstance(line, bytes) else b""
    return len(line) << 32 | checksum(line)


def why_unscored(line: bytes, keys: Keys, trace: int = 0) -> str:
    """Give the reason for a line whose reward is known not to count."""
    row = full_row(line)
    line = _standard_json(row)
    reading = next(reading for reading in _readings(_decode(line), line) if reading.trace == trace)
    if reading.failure:
        return reading.failure
    if keys.weights or (reading.columns and not keys.reward):
        return "the row has no weighted component" if keys.weights else "the total reward is not known"
    name = keys.reward or ("score" if "score" in row and "input" in row and "reward" not in row else "reward")
    value = dig(row, name)
    return f"the row has no {name}" if value is None else f"{name} is {json.dumps(value)[:60]}"


def _readings(row: Fields, line: bytes) -> Iterable[Reading]:
    if row.traces and row.reward is UNSET and verifiers.is_episode(episode := msgspec.json.decode(line)):
        return verifiers.read_episode(episode)
    # A row may mix the fields of several producers. Where they disagree, the later one here wins.
    reading = Reading(row.reward, row.step)
    chat.read(row, reading)
    verl.read(row, line, reading)
    verifiers.read(row, reading)
    nemo_gym.read(row, reading)
    trl.read(row, line, reading)
    return (reading,)


def _completion(row: Fields) -> tuple[int, int] | None:
    response = row.response
    text = (response.output or response.choices) if type(response) is Response else None
    if not (text := text or row.completion or row.output or row.choices or row.messages):
        return None
    written = _MESSAGE_ID.sub(b"", bytes(text))
    return checksum(written), len(written)


def _standard_json(row: Row) -> bytes:
    """Write the row as the strict decoder takes it: NaN becomes null, and half an emoji a question mark."""
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace")))
