"""Pick the few fields of a profile out of the rows of any producer, and apply the user's options."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import fsum, inf, nan
from types import ModuleType
from typing import NamedTuple, TypedDict

import msgspec
from google_crc32c import value as checksum
from msgspec import Raw

from rollscope.datasets.config import POOLED, ProfileConfig
from rollscope.datasets.formats import chat, nemo_gym, trl, verifiers, verl
from rollscope.datasets.formats.batch import UNNUMBERED, Batch, Packed, Rollout, evaluation_step, unpacked
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.formats.values import (
    PROMPT,
    SPARE_IDS,
    as_answer,
    as_id,
    as_label,
    as_reward,
    as_step,
    columns_named,
)
from rollscope.datasets.read.lines import MAX_LINE_BYTES, Line, RowError
from rollscope.datasets.read.rows import (
    MAX_CONTAINERS,
    Row,
    count_containers,
    dig,
    object_in,
    parse_json,
    parse_row,
    strip_line,
)
from rollscope.datasets.read.store import full_row

FORMATS = (chat, verl, verifiers, nemo_gym, trl)
"""The module of each producer.

Its `FIELDS` and `RAW_FIELDS` are the dotted paths that it reads, and the decoder steps over all others. A
path that any module lists as raw stays unparsed JSON for all, which suits long texts. Its `read` gets every
row that has one of them, since a row may mix the fields of several producers. Where these disagree, the
later one here wins.
"""

_FIELDS = {path: object for module in FORMATS for path in ("reward", "step", *module.FIELDS)}
_FIELDS |= {path: Raw for module in FORMATS for path in ("response.output", *module.RAW_FIELDS)}
_MESSAGE_ID = re.compile(rb'"\w*id": ?"[^"]*"')  # a server gives every answer new ones
_MOST_CONTAINERS = 4 * MAX_CONTAINERS  # more, as few are parsed, and log-probabilities take many
_NOT_STRICT_JSON = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_LINES_BETWEEN_TRIES = 64


def decoder_of(fields: Mapping[str, type]) -> Callable[[bytes], Row]:
    """Make a decoder of only these dotted paths, all ASCII, which steps over the rest of a row."""
    return msgspec.json.Decoder(_row_type(fields)).decode


def _row_type(fields: Mapping[str, type]) -> type:
    kinds: dict[str, object] = {}
    for path, kind in fields.items():
        head = path.partition(".")[0]
        inner = {p.removeprefix(f"{head}."): k for p, k in fields.items() if p.startswith(f"{head}.")}
        # A field that is usually an object may be anything else in someone's own format.
        kinds[head] = _row_type(inner) | list[Raw] | str | float | bool | None if inner else kind
    return TypedDict("Row", kinds, total=False)  # type: ignore[operator]


_decode = decoder_of(_FIELDS | dict.fromkeys(SPARE_IDS, object))
_read_quickly = nemo_gym.quick_reader({path.partition(".")[0] for path in _FIELDS})


class Reading(NamedTuple):
    """Holds what some lines had. The rollouts in `unsettled` get their meaning from the rows around them."""

    batch: Batch
    unsettled: list[Rollout]
    bad_lines: list[tuple[int, str]]
    last_line: int


class RolloutReader:
    """Turns lines into rollouts.

    Args:
        with_checksums: Whether to take each line's checksum.
        with_completions: Whether to take the checksum and size of what the model wrote.
        with_lines: Whether each rollout carries its line, and so outlives its file.
    """

    def __init__(
        self,
        config: ProfileConfig,
        *,
        with_checksums: bool = False,
        with_completions: bool = False,
        with_lines: bool = False,
    ) -> None:
        self.config, self.with_lines = config, with_lines
        self._with_checksums, self._with_completions = with_checksums, with_completions
        paths = config.task_key, config.reward_key, config.by, config.step_key, config.answer_key
        # The top-level fields that the user's paths lead into. A key may itself have dots.
        self._roots = {root for path in filter(None, paths) for root in (path, path.partition(".")[0])}
        self._has_votes = max(config.k, default=1) > 1
        self._prompt_ids: dict[int, str | None] = {}

    def read(self, lines: Iterable[Line]) -> Reading:
        found, bad_lines, number = list[Rollout | Packed](), [], 0
        next_try = inf if self._roots or self.config.reward_weights or self._with_completions else 0
        for number, place, line in lines:
            place = line if self.with_lines else place
            check = line_checksum(line) if self._with_checksums else 0
            if number >= next_try and len(line) < _MOST_CONTAINERS:
                try:
                    found.append(_read_quickly(line, number, place, check, self._has_votes))
                    continue
                except _NOT_STRICT_JSON:  # after two in a row, this is probably another format
                    next_try = number + (_LINES_BETWEEN_TRIES if number == next_try else 1)
            try:
                for rollout in self._read_line(line):
                    rollout.line, rollout.place, rollout.line_checksum = number, place, check
                    found.append(rollout)
            except (RowError, msgspec.DecodeError) as error:
                bad_lines.append((number, str(error)))
        rollouts = [rollout for rollout in found if type(rollout) is Rollout]
        if any(r.piece or r.own_id or r.turns or r.scores is not None for r in rollouts):
            # The others wait too, since the order says which of two duplicates counts.
            rollouts = [unpacked(row) if isinstance(row, tuple) else row for row in found]
            return Reading(Batch.of([]), rollouts, bad_lines, number)
        return Reading(Batch.of(found), [], bad_lines, number)

    def _read_line(self, line: bytes) -> list[Rollout]:
        """Read any row. One that the strict decoder refuses is mended, or else explained."""
        try:
            if len(line) <= MAX_LINE_BYTES:
                return self._read_strictly(line)
        except (RowError, *_NOT_STRICT_JSON):
            pass
        return [] if (row := parse_row(line)) is None else self._read_strictly(_standard_json(row))

    def _read_strictly(self, line: bytes) -> list[Rollout]:
        if len(line) > _MOST_CONTAINERS:
            count_containers(line, _MOST_CONTAINERS)
        row = _decode(line)
        for rollout in (rollouts := _rollouts_in(row, line)):
            if self._roots:
                self._apply_paths(rollout, columns_named(line, self._roots))
            if rollout.task is None and not self.config.task_key:
                self._name_task(rollout, row)
            else:
                rollout.truth, rollout.draw, rollout.turns = None, None, ()
            if rollout.is_evaluation:
                rollout.step = evaluation_step(rollout.step)
            if rollout.field != PROMPT:
                rollout.prompt_checksum = checksum(rollout.prompt)
            if self._with_completions and (text := _completion(row)):
                rollout.completion_checksum, rollout.completion_bytes = checksum(text), len(text)
            if not rollout.failure:
                self._set_reward(rollout)
            has_vote = self._has_votes and rollout.answer is not None
            rollout.answer = as_answer(rollout.answer) if has_vote else None
            rollout.prompt, rollout.stated_reward = b"", None  # they may be large
        return rollouts

    def _apply_paths(self, rollout: Rollout, chosen: Row) -> None:
        """Replace what the formats found by the fields that the user has named."""
        config, is_numbered = self.config, rollout.attempt != UNNUMBERED
        if key := config.task_key:  # several indexes may be one task now, each with attempts from 0
            rollout.source = f"{rollout.source}/{rollout.task}" if is_numbered else None
            rollout.field, rollout.task = key, as_id(dig(chosen, key), key)
        if key := config.step_key:
            if is_numbered or rollout.draw or rollout.scores:  # pooled steps still each count from 0
                rollout.source = f"{rollout.source}/{rollout.step}"
            rollout.step = None if key == POOLED else as_step(dig(chosen, key))
        if key := config.by:
            rollout.group = None if (label := dig(chosen, key)) is None else as_label(label)
        if key := config.reward_key:
            rollout.stated_reward, rollout.is_sum = dig(chosen, key), False
        if key := config.answer_key:
            rollout.answer = "" if (answer := dig(chosen, key)) is None else answer
        for scores in filter(None, (rollout.components, rollout.scores)):
            for name in scores.keys() & chosen.keys() - {config.reward_key}:
                del scores[name]  # the user says that it is an id, a step or the like

    def _name_task(self, rollout: Rollout, row: Row) -> None:
        """Name a task that has no index by its prompt, and note any id that may prove a better name."""
        own_id = None
        for name in SPARE_IDS if rollout.draw or not rollout.prompt else (*SPARE_IDS, "uid"):
            if name in row and (value := as_id(row[name], name)) is not None:
                own_id = name, value
                break
        # Hashing the text as it stands is far cheaper than parsing it, and a prompt comes many times.
        if (digest := hash(rollout.prompt)) not in self._prompt_ids:
            self._prompt_ids[digest] = prompt_id(parse_json(rollout.prompt or b"null"))
        if task := self._prompt_ids[digest]:
            rollout.field, rollout.task, rollout.own_id = PROMPT, task, own_id
        elif own_id:
            rollout.field, rollout.task = own_id

    def _set_reward(self, rollout: Rollout) -> None:
        if weights := self.config.reward_weights:
            scores = rollout.components or {}
            weighted = [weight * scores[name] for name, weight in weights.items() if name in scores]
            rollout.reward = fsum(weighted) if weighted else nan
            rollout.is_sum = sum(map(bool, weights.values())) > 1
        else:
            rollout.reward = as_reward(rollout.stated_reward)


def line_checksum(line: bytes) -> int:
    """Combine a line's length and its CRC, which together tell apart the rows of even a large file."""
    line = strip_line(line)
    return len(line) << 32 | checksum(line)


def why_unscored(line: bytes, config: ProfileConfig, trace: int = 0) -> str:
    """Give the reason for a line whose reward is known not to count."""
    row = full_row(line)
    line = _standard_json(row)
    rollout = next(rollout for rollout in _rollouts_in(_decode(line), line) if rollout.trace == trace)
    if rollout.failure:
        return rollout.failure
    if config.reward_weights:
        return "the row has no weighted component"
    if rollout.scores and not config.reward_key:
        return "the total reward is not known"
    is_verl = "score" in row and "input" in row and "reward" not in row
    name = config.reward_key or ("score" if is_verl else "reward")
    if (value := dig(row, name)) is None:  # a format may keep its reward elsewhere
        return f"the row has no {name} that is a finite number"
    return f"{name} is {json.dumps(value)[:60]}"


def _rollouts_in(row: Row, line: bytes) -> list[Rollout]:
    if "traces" in row and "reward" not in row and verifiers.is_episode(episode := msgspec.json.decode(line)):
        return list(verifiers.read_episode(episode))
    rollout = Rollout(stated_reward=row.get("reward"), step=as_step(row.get("step")))
    for module in _formats_with(*row):
        module.read(row, line, rollout)
    return [rollout]


@lru_cache
def _formats_with(*names: str) -> list[ModuleType]:
    return [m for m in FORMATS if any(path.partition(".")[0] in names for path in m.FIELDS + m.RAW_FIELDS)]


def _completion(row: Row) -> bytes:
    """Give the JSON of what the model wrote."""
    response = object_in(row, "response")
    texts = [response.get("output"), response.get("choices")]
    texts += [row.get(name) for name in ("completion", "output", "choices", "messages")]
    return _MESSAGE_ID.sub(b"", bytes(next(filter(None, texts), b"")))


def _standard_json(row: Row) -> bytes:
    """Write the row as the strict decoder takes it: NaN becomes null, and half an emoji a question mark."""
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace")))
