"""Pick the few fields of a profile out of the rollouts of any producer.

This is the hot loop. A typed decoder steps over the transcript without building it, and each field's
usual type is tested first.
"""

import json
import re
from collections.abc import Iterable
from hashlib import blake2b
from math import fsum, nan
from typing import Any, NamedTuple

import msgspec
from google_crc32c import value as checksum
from msgspec import UNSET, Raw, Struct

from rollscope.datasets.batch import UNMARKED, UNNUMBERED, Batch, Context, Extra, Sample, TaskId
from rollscope.datasets.prompts import conversation_start, prompt_id
from rollscope.datasets.rows import Json, Row, dig, parse_row, strip_line
from rollscope.datasets.sources import Line, RowError
from rollscope.datasets.traces import is_episode, outcomes_of, task_of
from rollscope.datasets.values import (
    EXAMPLE_ID,
    NG_INDEX,
    OLD_INDEX,
    PROMPT,
    SPARE_IDS,
    as_answer,
    as_count,
    as_cut_off,
    as_id,
    as_label,
    as_reward,
    is_set,
    numbers_in,
)

POOLED = "none"
"""As the step's key, it says that rows have no training step."""

_MOST_TOKENS = 2**29
_MOST_ATTEMPTS = 2**32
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


class Keys(NamedTuple):
    """Dotted paths that replace the fields known by default, and what else to pick out."""

    task: str | None = None
    reward: str | None = None
    group: str | None = None
    step: str | None = None
    answer: str | None = None
    with_answers: bool = False
    with_checksums: bool = False


# The decoder checks each field against its type, so a field that may hold any JSON is `Any`.
class _Usage(Struct, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None


# A field that is usually an object may be anything else in someone's own format.
_Other = list[Raw] | str | float | bool | None


class _Response(Struct, gc=False):
    usage: _Usage | _Other = None
    incomplete_details: Any = UNSET
    status: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None


class _Request(Struct, gc=False):
    input: Raw = Raw()


class _Agent(Struct, gc=False):
    name: Any = None


class _Rollout(Struct, gc=False):
    # NeMo Gym
    responses_create_params: _Request | _Other = None
    response: _Response | _Other | msgspec.UnsetType = UNSET
    agent_ref: _Agent | _Other = None
    reward: Any = UNSET
    index: Any = msgspec.field(default=None, name=NG_INDEX)
    attempt: Any = msgspec.field(default=None, name="_ng_rollout_index")
    old_index: Any = msgspec.field(default=None, name=OLD_INDEX)
    old_attempt: Any = msgspec.field(default=None, name="_rollout_index")
    failure_class: Any = msgspec.field(default=None, name="_ng_failure_class")
    no_persist: Any = msgspec.field(default=None, name="_ng_no_persist")
    mask_sample: Any = None
    reward_components: Any = None
    extracted_answer: Any = UNSET
    # verifiers and TRL
    example_id: Any = None
    prompt: Raw = Raw()
    completion: Raw = Raw()
    error: Any = None
    is_truncated: Any = None
    token_usage: _Usage | _Other = None
    metrics: Raw = Raw()
    traces: Raw = Raw()
    advantage: Raw = Raw()
    # verl
    input: Raw = Raw()
    gts: Raw = Raw()
    score: Any = None
    step: Any = None
    uid: Any = None
    pred: Any = UNSET
    # Chat completions
    messages: Raw = Raw()
    request: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None
    usage: _Usage | _Other = None
    # Anyone
    task_idx: Any = None
    task_id: Any = None
    problem_id: Any = None


class RolloutReader:
    """Turns lines into batches."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._decode = msgspec.json.Decoder(_Rollout).decode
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
        bad, number, pick, with_checksums = [], 0, self._pick, self._keys.with_checksums
        self._contexts, self._has_columns = {}, True
        line: Any
        for number, offset, line in lines:
            place = offset if by_offset else line
            check = checksum(strip_line(line)) if with_checksums and type(line) is bytes else 0
            try:
                try:
                    cells += pick(line, check, number, place)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError):
                    if (row := parse_row(line)) is not None:
                        cells += pick(_standard_json(row), check, number, place)
            except (RowError, msgspec.DecodeError) as error:
                bad.append((number, str(error)))
        batch = Batch.of(cells)
        batch.bad, batch.last_line = bad, number
        return batch

    def _pick(self, line: bytes, check: int, number: int, place: int | bytes) -> Iterable[object]:
        """The fields of a `Sample`, or of several. The usual row of NeMo Gym needs no other call."""
        row = self._decode(line)
        request, response, agent = row.responses_create_params, row.response, row.agent_ref
        if type(response) is _Response:
            usage = response.usage or row.usage
            cut_off = 0.0 if response.incomplete_details is None else _cut_off(row)
        else:
            usage, cut_off = row.token_usage or row.usage, _cut_off(row)
        if type(usage) is _Usage:
            read, written = usage.input_tokens, usage.output_tokens
            if not (type(read) is type(written) is int and 0 <= read | written < _MOST_TOKENS):
                read, written = (
                    as_count(read, usage.prompt_tokens),
                    as_count(written, usage.completion_tokens),
                )
        else:
            read = written = nan
        name = agent.name if type(agent) is _Agent else None
        task, reward, attempt, extra = row.index, row.reward, row.attempt, None
        prompt = request.input if type(request) is _Request else row.prompt or row.input
        if (
            type(task) is int
            and type(reward) is float
            and (attempt is None or (type(attempt) is int and 0 <= attempt < _MOST_ATTEMPTS))
            and (name is None or type(name) is str)
            and row.step is row.reward_components is self._decode_chosen is None
            and not (row.mask_sample or row.failure_class or row.no_persist or row.error or row.input)
        ):
            context = self._contexts.get(name) or self._shared(name, Context(NG_INDEX, None, name, name))
            attempt = UNNUMBERED if attempt is None else attempt
            if self._keys.with_answers and row.extracted_answer is not UNSET:
                extra = Extra(answer=as_answer(row.extracted_answer))
            if request is None:
                prompt = self._prompt_text(row)
        else:
            chosen = self._chosen(line)
            if row.traces and reward is UNSET and is_episode(episode := msgspec.json.decode(line)):
                return self._traces(episode, chosen, check, number, place)
            context, task, reward, attempt, extra = self._pick_slowly(row, line, name, chosen)
            prompt = Raw() if context.field == PROMPT else self._prompt_text(row)
        asked = checksum(bytes(prompt))
        return context, task, reward, read, written, cut_off, attempt, asked, check, number, extra, place

    def _pick_slowly(
        self, row: _Rollout, line: bytes, agent: Json, chosen: Row
    ) -> tuple[Context, TaskId | None, float, int, Extra | None]:
        keys, reward, remark = self._keys, row.reward, None
        components = numbers_in(row.reward_components)
        # Elsewhere, `score`, `gts` and `uid` belong to the environment and may mean anything.
        is_verl = bool(row.input) and row.response in (None, UNSET) and row.responses_create_params is None
        if is_verl:
            reward = row.score if reward is UNSET else reward
            if row.gts and self._has_columns:  # every row of verl's file has the same columns
                components = self._columns(line) or components
        elif row.advantage and row.completion:
            components = self._columns(line)
            if reward is UNSET and components and not keys.reward:
                reward, remark = fsum(components.values()), _SUMMED.format(" + ".join(components))
        elif row.metrics and row.completion:
            components = numbers_in(msgspec.json.decode(row.metrics)) or components
        reward = as_reward(dig(chosen, keys.reward) if keys.reward else reward)
        failed = row.mask_sample, row.failure_class, row.no_persist
        # verifiers writes a reward of 0 beside an error.
        if any(map(is_set, failed)) or (row.error and (row.example_id is not None or row.completion)):
            reward = nan

        source = group = None if agent is None else as_label(agent)
        attempt = as_id(row.old_attempt if row.attempt is None else row.attempt, "the rollout index")
        truth = draw = piece = None
        if keys.task:
            field, task = keys.task, as_id(dig(chosen, keys.task), keys.task)
            index = None if attempt is None else self._index(row)[1]
            source = None if index is None else f"{source}/{index}"  # several indexes may be one task now
        else:
            field, task = self._index(row)
            index = task
            if task is None:
                field, task, doubt = self._task_without_index(row)
                remark = remark or doubt
        if index is None or not (type(attempt) is int and 0 <= attempt < _MOST_ATTEMPTS):
            attempt = UNNUMBERED
        if is_verl:
            if uid := row.uid is not None and _VERL_UID.fullmatch(str(row.uid)):
                piece = f"{as_id(row.step, 'step')}/{uid['rollout']}", int(uid["part"])
            if field == PROMPT and not keys.task:
                truth = as_id(msgspec.json.decode(row.gts), "gts") if row.gts else None
                draw = uid["draw"] if uid else None
        answer = row.pred if row.extracted_answer is UNSET else row.extracted_answer
        context = self._context(Context(field, None, group, source, truth, draw, remark), row.step, chosen)
        extra = Extra(components or None, self._answer(answer, chosen), piece)
        return context, task, reward, attempt, None if extra == Extra() else extra

    def _traces(self, episode: Row, chosen: Row, check: int, number: int, place: int | bytes) -> list[object]:
        keys, cells = self._keys, list[object]()
        field, task, prompt = task_of(episode)
        if keys.task:
            field, task = keys.task, as_id(dig(chosen, keys.task), keys.task)
        asked = checksum(prompt.encode()) if prompt and field != PROMPT else 0
        step, env = dig(episode, "run.work.step"), as_label(dig(episode, "env.id"))
        for outcome in outcomes_of(episode):
            reward = outcome.reward
            if keys.reward and not outcome.failed:
                reward = as_reward(dig(chosen, keys.reward))
            context = self._context(Context(field, None, outcome.agent, env), step, chosen)
            extra = Extra(outcome.components, self._answer(UNSET, chosen), trace=outcome.trace)
            figures = reward, outcome.input_tokens, outcome.output_tokens, outcome.cut_off
            cells += Sample(context, task, *figures, UNNUMBERED, asked, check, number, extra, place)
        return cells

    def _chosen(self, line: bytes) -> Row:
        if self._decode_chosen is None:
            return {}
        found = zip(self._chosen_names, msgspec.structs.astuple(self._decode_chosen(line)), strict=True)
        return {name: value for name, value in found if value is not None}

    def _context(self, context: Context, step: Json, chosen: Row) -> Context:
        """With its step and its group, from the fields that the user chose, if any."""
        keys, (field, _, group, *rest) = self._keys, context
        if keys.step:
            step = None if keys.step == POOLED else dig(chosen, keys.step)
        if keys.group:
            group = None if (label := dig(chosen, keys.group)) is None else as_label(label)
        parts = field, None if isinstance(step, list | dict) else as_id(step, "step"), group, *rest
        return self._contexts.get(parts) or self._shared(parts, Context._make(parts))

    def _shared(self, key: object, context: Context) -> Context:
        self._contexts[key] = context  # one copy, also when pickled
        return context

    def _answer(self, found: Any, chosen: Row) -> TaskId | None:
        if self._keys.answer:
            found = dig(chosen, self._keys.answer)
        return as_answer(found) if self._keys.with_answers and found is not UNSET else None

    def _columns(self, line: bytes) -> dict[str, float]:
        """The top-level numbers of a row, which is where verl and TRL put the parts of a reward."""
        columns = self._decode_columns(line)
        names = [name for name in columns if name not in _NOT_COMPONENTS and name not in self._chosen_names]
        names += [name for name in columns if name == self._keys.reward and name not in _NOT_COMPONENTS]
        self._has_columns = bool({*names} - {"input", "output"})
        return numbers_in(
            {name: msgspec.json.decode(columns[name]) for name in names if len(columns[name]) < 40}
        )

    def _index(self, row: _Rollout) -> tuple[str, TaskId | None]:
        for name, value in (NG_INDEX, row.index), (OLD_INDEX, row.old_index), (EXAMPLE_ID, row.example_id):
            if value is not None and (task := as_id(value, name)) is not None:
                return name, task
        return "", None

    def _task_without_index(self, row: _Rollout) -> tuple[str, TaskId | None, str | None]:
        """The field that names the task, its id, and any doubt about it."""
        for text in _prompt_fields(row):
            if text and (task := self._prompt_id(text)):
                return PROMPT, task, None
        for name in SPARE_IDS:
            if (spare := as_id(getattr(row, name), name)) is not None:
                return name, spare, None
        start, asks_again = _chat(row)
        return PROMPT if start else "", prompt_id(start), _LATER_QUESTIONS if asks_again else None

    def _prompt_text(self, row: _Rollout) -> Raw:
        if text := next((text for text in _prompt_fields(row) if len(text) > len("null")), None):
            return text
        start = _chat(row)[0] if row.messages or row.request else None
        return Raw(msgspec.json.encode(start)) if start else Raw()

    def _prompt_id(self, text: Raw) -> str | None:
        # Hashing the text as it stands is far cheaper than parsing it, and a prompt comes many times.
        digest = blake2b(text, digest_size=16).digest()
        if digest not in self._prompt_ids:
            self._prompt_ids[digest] = prompt_id(dig(parse_row(b'{"prompt":%b}' % text), "prompt"))
        return self._prompt_ids[digest]


def _prompt_fields(row: _Rollout) -> tuple[Raw, ...]:
    request = row.responses_create_params
    return request.input if type(request) is _Request else Raw(), row.prompt, row.input


def _chat(row: _Rollout) -> tuple[Json, bool]:
    fields = {
        name: msgspec.json.decode(raw) for name in ("messages", "request") if (raw := getattr(row, name))
    }
    return conversation_start(fields)


def _cut_off(row: _Rollout) -> float:
    response, choices, reason = row.response, row.choices, row.finish_reason
    if type(response) is _Response:
        if response.incomplete_details is not UNSET:
            return float(dig(response.incomplete_details, "reason") == "max_output_tokens")
        choices, reason = response.choices or choices, response.finish_reason or reason
    if row.is_truncated is not None:
        return float(is_set(row.is_truncated))
    if reason is None and choices:
        reason = dig(msgspec.json.decode(choices), "0.finish_reason")
    if reason is None and row.messages and b'"finish_reason"' in bytes(row.messages):
        reason = dig(msgspec.json.decode(row.messages), "-1.finish_reason")
    if reason is not None or choices:
        return as_cut_off(reason)
    if type(response) is _Response:
        return 0.0 if bytes(response.status) == b'"completed"' else UNMARKED
    return UNMARKED if response is None else nan


def _standard_json(row: Row) -> bytes:
    """The row as the strict decoder takes it: NaN becomes null, and half an emoji a question mark."""
    try:
        return msgspec.json.encode(row)
    except UnicodeEncodeError:
        return msgspec.json.encode(json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace")))
