"""The fields that a profile decodes from a row, and what the producers' modules make of them."""

from math import nan
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from rollscope.datasets.formats.batch import TaskId
from rollscope.datasets.formats.values import NG_INDEX, OLD_INDEX
from rollscope.datasets.read.rows import Json

# The decoder checks each field against its type and knows no recursive alias, so any JSON is `Any` here.
# A field that is usually an object may be anything else in someone's own format.
_Other = list[Raw] | str | float | bool | None


class Usage(Struct, gc=False):
    input_tokens: Any = None
    output_tokens: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None


class Response(Struct, gc=False):
    usage: Usage | _Other = None
    incomplete_details: Any = UNSET
    status: Raw = Raw()
    output: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None


class Request(Struct, gc=False):
    input: Raw = Raw()


class Agent(Struct, gc=False):
    name: Any = None


class Instance(Struct, gc=False):
    mask_sample: Any = None


class Info(Struct, gc=False):
    env_id: Any = None


class Fields(Struct, gc=False):
    """The known fields of a row. The decoder steps over the others, and leaves `Raw` ones unparsed."""

    # NeMo Gym
    responses_create_params: Request | _Other = None
    response: Response | _Other | UnsetType = UNSET
    agent_ref: Agent | _Other = None
    index: Any = msgspec.field(default=None, name=NG_INDEX)
    attempt: Any = msgspec.field(default=None, name="_ng_rollout_index")
    old_index: Any = msgspec.field(default=None, name=OLD_INDEX)
    old_attempt: Any = msgspec.field(default=None, name="_rollout_index")
    failure_class: Any = msgspec.field(default=None, name="_ng_failure_class")
    no_persist: Any = msgspec.field(default=None, name="_ng_no_persist")
    mask_sample: Any = None
    instance_config: Instance | _Other = None
    reward_components: Any = None
    extracted_answer: Any = UNSET
    # verifiers and TRL
    example_id: Any = None
    prompt: Raw = Raw()
    completion: Raw = Raw()
    error: Any = None
    is_truncated: Any = None
    token_usage: Usage | _Other = None
    metrics: Raw = Raw()
    task: Raw = Raw()
    info: Info | _Other = None
    traces: Raw = Raw()
    advantage: Any = None
    # verl
    input: Raw = Raw()
    output: Raw = Raw()
    gts: Raw = Raw()
    score: Any = None
    pred: Any = UNSET
    data_source: Any = None
    # Chat completions
    messages: Raw = Raw()
    request: Raw = Raw()
    choices: Raw = Raw()
    finish_reason: Any = None
    usage: Usage | _Other = None
    # Anyone
    reward: Any = UNSET
    step: Any = None
    uid: Any = None
    task_idx: Any = None
    task_id: Any = None
    problem_id: Any = None


class Reading(Struct, gc=False):
    """One rollout as its producer means it, before the user's options apply.

    Attributes:
        failure: Why the reward means nothing, if that is so.
        prompt: The prompt's JSON, or nothing.
        field: The field that has the task's index, if any has.
        source: Whoever numbered the rollout.

    `Context` and `Extra` describe the others.
    """

    reward: Json | UnsetType
    step: Json
    failure: str | None = None
    prompt: bytes = b""
    field: str = ""
    task: TaskId | None = None
    attempt: Json = None
    source: str | None = None
    agent: str | None = None
    env: str | None = None
    truth: TaskId | None = None
    draw: str | None = None
    is_evaluation: bool = False
    remarks: tuple[str, ...] = ()
    input_tokens: float = nan
    output_tokens: float = nan
    cut_off: float = nan
    components: dict[str, float] | None = None
    is_sum: bool = False
    columns: dict[str, float] | None = None
    answer: Json | UnsetType = UNSET
    piece: tuple[str, int] | None = None
    turns: tuple[int, ...] = ()
    trace: int = 0
