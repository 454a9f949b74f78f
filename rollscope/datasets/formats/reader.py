"""Pick the few fields of a profile out of the rollouts of any producer.

This is the hot loop, so each field's usual type is tested first.
"""

import json
import re
from collections.abc import Iterable
from hashlib import blake2b
from math import fsum, nan
from typing import Any, NamedTuple

import msgspec
from google_crc32c import value as checksum
from msgspec import UNSET, Raw

from rollscope.datasets.formats.batch import UNNUMBERED, Batch, Context, Extra, Sample, TaskId
from rollscope.datasets.formats.fields import (
    MOST_ATTEMPTS,
    Response,
    Rollout,
    Usage,
    UsualRollout,
    agent_of,
    chat_start,
    choices_of,
    cut_off_of,
    failure_in,
    hit_the_limit,
    index_of,
    prompt_fields,
    prompt_text,
    truth_of,
)
from rollscope.datasets.formats.prompts import prompt_id
from rollscope.datasets.formats.values import (
    EXAMPLE_ID,
    NG_INDEX,
    OLD_INDEX,
    PROMPT,
    SPARE_IDS,
    as_answer,
    as_count,
    as_id,
    as_label,
    as_reward,
    numbers_in,
)
from rollscope.datasets.formats.verifiers import doubt_about, failure_of, is_episode, outcomes_of, task_of
from rollscope.datasets.read.lines import Line, RowError
from rollscope.datasets.read.rows import Json, Row, dig, parse_row, strip_line
from rollscope.datasets.read.store import full_row

POOLED = "none"
"""As the step's key, it says that rows have no training step."""

_VERL_UID = re.compile(r"(?P<rollout>(?P<draw>.+)_\d+)_(?P<part>\d{1,9})", re.ASCII)
_NOT_COMPONENTS = frozenset(
    {"step", "reward", "score", "advantage", "gts", "pred", "uid", "request_id", "is_truncated"}
    | {NG_INDEX, OLD_INDEX, EXAMPLE_ID, *SPARE_IDS}
)
_SUMMED = (
    "no total reward, as TRL logs none: it is taken to be {}. "
    "If a column is weighted, or is no reward, name the reward with --reward-key."
)
_LATER_QUESTIONS = (
    "user messages after the first answer: grouped by what comes before it. "
    "If that is a worked example, name the question with --task-key, such as messages.-2."
)
_SEVERAL_CHOICES = (
    "several choices for one reward: output tokens and cut-offs are left out, as `usage` covers all choices. "
    "Write a row for each choice."
)


class Keys(NamedTuple):
    """Dotted paths that replace the fields known by default, and what else to pick out."""

    task: str | None = None
    reward: str | None = None
    group: str | None = None
    step: str | None = None
    answer: str | None = None
    with_answers: bool = False
    with_checksums: bool = False


class RolloutReader:
    """Turns lines into batches."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._decode = msgspec.json.Decoder(Rollout).decode
        self._decode_usual = msgspec.json.Decoder(UsualRollout).decode
        self._decode_columns = msgspec.json.Decoder(dict[str, Raw]).decode
        self._prompt_ids: dict[bytes, str | None] = {}
        self._contexts: dict[object, Context] = {}
        self._has_columns = True
        paths = [path for path in keys if isinstance(path, str)]
        roots = sorted({root for path in paths for root in (path, path.partition(".")[0])})
        names = {f"field_{number}": root for number, root in enumerate(roots)}
        self._chosen_names = roots
        chosen = msgspec.defstruct("Chosen", [(name, Any, None) for name in names], rename=names)
        self._decode_chosen = msgspec.json.Decoder(chosen).decode if names else None

    def read(self, lines: Iterable[Line], *, by_offset: bool) -> Batch:
        cells: list[object] = []
        bad, number, with_checksums = [], 0, self._keys.with_checksums
        pick = self._pick if self._decode_chosen else self._pick_usual
        self._contexts, self._has_columns = {}, True
        line: Any
        for number, offset, line in lines:
            place = offset if by_offset else line
            check = checksum(strip_line(line)) if with_checksums and type(line) is bytes else 0
            try:
                try:
                    cells += pick(line, check, number, place)
                except msgspec.ValidationError:
                    pick = self._pick  # where one row is unusual, most are
                    cells += pick(line, check, number, place)
            except (msgspec.DecodeError, RowError, UnicodeDecodeError, RecursionError, TypeError):
                try:
                    if (row := parse_row(line)) is not None:
                        cells += self._pick(_standard_json(row), check, number, place)
                except (RowError, msgspec.DecodeError) as error:
                    bad.append((number, str(error)))
        batch = Batch.of(cells)
        batch.bad, batch.last_line = bad, number
        return batch

    def _pick_usual(self, line: bytes, check: int, number: int, place: int | bytes) -> Iterable[object]:
        """What `_pick` gives, sooner."""
        row: Any = self._decode_usual(line)
        request, response, agent = row.responses_create_params, row.response, row.agent_ref.name
        read = written = cut_off = nan
        if response:
            details, usage = response.incomplete_details, response.usage
            cut_off = 0.0 if details is None else hit_the_limit(details)
            if usage:
                read, written = usage.input_tokens, usage.output_tokens
        return (
            self._contexts.get(agent) or self._shared(agent, Context(NG_INDEX, None, agent, agent)),
            row.index,
            nan if row.mask_sample else row.reward,
            read,
            written,
            cut_off,
            row.attempt,
            checksum(request.input) if request else 0,
            check,
            number,
            None if row.extracted_answer is UNSET else self._extra(row.extracted_answer, {}),
            place,
        )

    def _pick(self, line: bytes, check: int, number: int, place: int | bytes) -> Iterable[object]:
        """The fields of a `Sample`, or of several."""
        row, chosen = self._decode(line), self._chosen(line)
        if row.traces and row.reward is UNSET and is_episode(episode := msgspec.json.decode(line)):
            return self._traces(episode, chosen, check, number, place)
        # Elsewhere, `score`, `gts` and `uid` belong to the environment and may mean anything.
        is_verl = not row.response and row.responses_create_params is None and len(row.input) > 0
        reward, components, remark = self._reward(row, line, chosen, is_verl)
        field, task, source, attempt, doubt = self._identity(row, chosen)
        truth = draw = piece = None
        if is_verl:
            if uid := row.uid is not None and _VERL_UID.fullmatch(str(row.uid)):
                piece = f"{as_id(row.step, 'step')}/{uid['rollout']}", int(uid["part"])
            if field == PROMPT and not self._keys.task:
                truth, draw = truth_of(bytes(row.gts)), uid["draw"] if uid else None
        if self._keys.step and (draw or attempt != UNNUMBERED):
            source = f"{source}/{row.step}"  # numbering starts anew at each step, also when they are pooled
        usage = (row.response.usage if type(row.response) is Response else row.token_usage) or row.usage
        read = written = nan
        if type(usage) is Usage:
            read = as_count(usage.input_tokens, usage.prompt_tokens)
            written = as_count(usage.output_tokens, usage.completion_tokens)
        choices = choices_of(row)
        if len(choices) > 1:
            written, cut_off, left_out = nan, nan, _SEVERAL_CHOICES
        else:
            cut_off, left_out = cut_off_of(row, choices), None
        remarks = left_out, remark, doubt
        context = self._context(chosen, field, row.step, agent_of(row), remarks, source, truth, draw)
        asked = 0 if field == PROMPT else checksum(prompt_text(row))
        answer = row.pred if row.extracted_answer is UNSET else row.extracted_answer
        extra = self._extra(answer, chosen, components, piece)
        return context, task, reward, read, written, cut_off, attempt, asked, check, number, extra, place

    def _reward(
        self, row: Rollout, line: bytes, chosen: Row, is_verl: bool
    ) -> tuple[float, dict[str, float] | None, str | None]:
        """The reward, its components, and what was assumed."""
        reward, key, remark = row.reward, self._keys.reward, None
        components = numbers_in(row.reward_components) if row.reward_components else None
        if is_verl:
            reward = row.score if reward is UNSET else reward
            if row.gts and self._has_columns:  # every row of verl's file has the same columns
                components = self._columns(line) or components
        elif row.advantage and row.completion:
            components = self._columns(line) or components
            if reward is UNSET and components and not key:
                reward, remark = fsum(components.values()), _SUMMED.format(" + ".join(components))
        elif row.metrics and row.completion:
            components = numbers_in(msgspec.json.decode(row.metrics)) or components
        if key or type(reward) is not float:
            reward = as_reward(dig(chosen, key) if key else reward)
        if (row.mask_sample or row.failure_class or row.no_persist or row.error) and failure_in(row):
            reward = nan
        return reward, components, remark

    def _identity(self, row: Rollout, chosen: Row) -> tuple[str, TaskId | None, str | None, int, str | None]:
        """The field that names the task, its id, who numbered the rollout, its number, and any doubt."""
        key, source, doubt = self._keys.task, agent_of(row), None
        attempt = row.old_attempt if row.attempt is None else row.attempt
        field, task = ("", None) if key and attempt is None else index_of(row)
        attempt = None if task is None else as_id(attempt, "the rollout index")
        if key:
            source = None if attempt is None else f"{source}/{task}"  # several indexes may be one task now
            field, task = key, as_id(dig(chosen, key), key)
        elif task is None:
            field, task, doubt = self._task_without_index(row)
        if not (type(attempt) is int and 0 <= attempt < MOST_ATTEMPTS):
            attempt = UNNUMBERED
        return field, task, source, attempt, doubt

    def _traces(self, episode: Row, chosen: Row, check: int, number: int, place: int | bytes) -> list[object]:
        keys, cells = self._keys, list[object]()
        field, task, prompt = task_of(episode)
        if keys.task:
            field, task = keys.task, as_id(dig(chosen, keys.task), keys.task)
        asked = checksum(prompt.encode()) if prompt and field != PROMPT else 0
        step, env = dig(episode, "run.work.step"), as_label(dig(episode, "env.id"))
        outcomes = list(outcomes_of(episode))
        remarks = (doubt_about(episode, outcomes),)
        for outcome in outcomes:
            reward = outcome.reward
            if keys.reward and not outcome.failed:
                reward = as_reward(dig(chosen, keys.reward))
            context = self._context(chosen, field, step, outcome.agent, remarks, env, None, None)
            extra = self._extra(UNSET, chosen, outcome.components, trace=outcome.trace)
            figures = reward, outcome.input_tokens, outcome.output_tokens, outcome.cut_off
            cells += Sample(context, task, *figures, UNNUMBERED, asked, check, number, extra, place)
        return cells

    def _chosen(self, line: bytes) -> Row:
        if self._decode_chosen is None:
            return {}
        found = zip(self._chosen_names, msgspec.structs.astuple(self._decode_chosen(line)), strict=True)
        return {name: value for name, value in found if value is not None}

    def _context(
        self,
        chosen: Row,
        field: str,
        step: Json,
        group: str | None,
        remarks: Iterable[str | None],
        *rest: object,
    ) -> Context:
        """The context of these fields, but with the step and the group that the user chose, if any."""
        keys = self._keys
        if keys.step:
            step = None if keys.step == POOLED else dig(chosen, keys.step)
        if keys.group:
            group = None if (label := dig(chosen, keys.group)) is None else as_label(label)
        if type(step) is not int:
            step = None if isinstance(step, list | dict) else as_id(step, "step")
        parts = field, step, group, *rest, tuple(filter(None, remarks))
        return self._contexts.get(parts) or self._shared(parts, Context._make(parts))

    def _shared(self, key: object, context: Context) -> Context:
        self._contexts[key] = context  # one copy, also when pickled
        return context

    def _extra(
        self,
        answer: Any,
        chosen: Row,
        components: dict[str, float] | None = None,
        piece: tuple[str, int] | None = None,
        trace: int = 0,
    ) -> Extra | None:
        if self._keys.answer:
            answer = dig(chosen, self._keys.answer)
        vote = as_answer(answer) if self._keys.with_answers and answer is not UNSET else None
        return (
            Extra(components, vote, piece, trace)
            if components or piece or trace or vote is not None
            else None
        )

    def _columns(self, line: bytes) -> dict[str, float]:
        """The top-level numbers of a row, which is where verl and TRL put the parts of a reward."""
        columns = self._decode_columns(line)
        names = [name for name in columns if name not in _NOT_COMPONENTS and name not in self._chosen_names]
        names += [name for name in columns if name == self._keys.reward and name not in _NOT_COMPONENTS]
        self._has_columns = bool({*names} - {"input", "output"})
        return numbers_in(
            {name: msgspec.json.decode(columns[name]) for name in names if len(columns[name]) < 40}
        )

    def _task_without_index(self, row: Rollout) -> tuple[str, TaskId | None, str | None]:
        """The field that names the task, its id, and any doubt about it."""
        for text in prompt_fields(row):
            if text and (task := self._prompt_id(text)):
                return PROMPT, task, None
        for name in SPARE_IDS:
            if (spare := as_id(getattr(row, name), name)) is not None:
                return name, spare, None
        start, asks_again = chat_start(row)
        return PROMPT if start else "", prompt_id(start), _LATER_QUESTIONS if asks_again else None

    def _prompt_id(self, text: Raw) -> str | None:
        # Hashing the text as it stands is far cheaper than parsing it, and a prompt comes many times.
        digest = blake2b(text, digest_size=16).digest()
        if digest not in self._prompt_ids:
            self._prompt_ids[digest] = prompt_id(dig(parse_row(b'{"prompt":%b}' % text), "prompt"))
        return self._prompt_ids[digest]


def why_unscored(line: bytes, keys: Keys, trace: int = 0) -> str:
    """The reason, for a line whose reward is known not to count."""
    row = full_row(line)
    if is_episode(row):
        return as_label(failure_of(row, trace) or "scoring did not run")
    fields = msgspec.json.decode(_standard_json(row), type=Rollout)
    if failure := failure_in(fields):
        return failure
    name = keys.reward or ("score" if "score" in row and "input" in row and "reward" not in row else "reward")
    value = dig(row, name)
    return f"the row has no {name}" if value is None else f"{name} is {json.dumps(value)[:60]}"


def _standard_json(row: Row) -> bytes:
    """The row as the strict decoder takes it: NaN becomes null, and half an emoji a question mark."""
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace")))
