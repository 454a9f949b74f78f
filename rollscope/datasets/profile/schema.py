"""The settings of a reward profile, and its rows as they are stored."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from rollscope.datasets.profile.verdicts import ASSUMED_THRESHOLD, MIN_ROLLOUTS, Rules, Verdict
from rollscope.datasets.read.rows import Json, Row

FORMAT = 1
"""Fields may be added to the stored format. This rises only if one changes its meaning."""

_Path = Annotated[str, Field(min_length=1)]
_Rate = Annotated[float, Field(ge=0, le=1)]
_AT_K = re.compile(r"(pass@|pass\^|maj@)(\d{1,9})", re.ASCII)
_COMPONENTS, _ADDED = "avg_components", "profile_added"


class ProfileConfig(BaseModel):
    """How to read and judge rollouts.

    Attributes:
        pass_threshold: A reward of at least this passes. Without it, 1 passes where rewards are pass or fail.
        k: The k of pass@k, pass^k and maj@k; 1 by default.
        task_key: The dotted path of the field that names a rollout's task.
        reward_key: The dotted path of the reward.
        by: The dotted path, in rollouts or tasks, of the column to break the summary down by.
        min_rollouts: A task with fewer scored rollouts is `too_few`.
        strict: Fail at the first bad line instead of skipping it.
        step_key: The dotted path of the training step, if not `step`. "none" pools all steps.
        answer_key: The dotted path of the answer that votes in maj@k, if not `extracted_answer` or `pred`.
        reward_weights: The reward is the sum of these components, each times its weight.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    pass_threshold: float | None = None
    k: tuple[PositiveInt, ...] = ()
    task_key: _Path | None = None
    reward_key: _Path | None = None
    by: _Path | None = None
    min_rollouts: PositiveInt = MIN_ROLLOUTS
    strict: bool = False
    step_key: _Path | None = None
    answer_key: _Path | None = None
    reward_weights: Annotated[dict[str, float], Field(min_length=1)] | None = None

    def rules(self, is_pass_or_fail: bool) -> Rules:
        """Say how to judge rewards, given whether each of them is plainly a pass or a failure."""
        threshold = (
            ASSUMED_THRESHOLD if self.pass_threshold is None and is_pass_or_fail else self.pass_threshold
        )
        return Rules(threshold, sorted(set(self.k or ([] if threshold is None else [1]))), self.min_rollouts)

    @model_validator(mode="after")
    def _has_one_reward(self) -> Self:
        if self.reward_key and self.reward_weights:
            raise ValueError("give the reward's key or its weights, not both")
        return self


class TaskFilter(BaseModel):
    """Which tasks to keep: those with one of the verdicts in `only`, and a pass rate within the band."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    only: tuple[Verdict, ...] = ()
    min_pass_rate: _Rate | None = None
    max_pass_rate: _Rate | None = None

    @property
    def has_band(self) -> bool:
        return self.min_pass_rate is not None or self.max_pass_rate is not None

    @property
    def band(self) -> tuple[float, float]:
        return self.min_pass_rate or 0.0, 1.0 if self.max_pass_rate is None else self.max_pass_rate

    @model_validator(mode="after")
    def _band_is_not_empty(self) -> Self:
        if self.band[0] > self.band[1]:
            raise ValueError("the lowest pass rate is above the highest")
        return self


class TaskProfile(BaseModel):
    """One task's row of a profile. `fields` are the task's own; docs/formats.md defines the others."""

    model_config = ConfigDict(frozen=True)

    fields: dict[str, Any] = Field(default_factory=dict, repr=False)
    profile_task: int | str | None = None
    profile_step: int | str | None = None
    verdict: Verdict | None = None
    avg_reward: float | None
    std_reward: float | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    total_samples: int
    unscored_samples: int | None = None
    pass_rate: float | None = None
    pass_rate_total: int | None = None
    pass_rate_passed: int | None = None
    pass_threshold: float | None = None
    pass_at_k: dict[int, float] = Field(default_factory=dict)
    pass_all_k: dict[int, float] = Field(default_factory=dict)
    avg_input_tokens: float | None = None
    avg_output_tokens: float | None = None
    longest_output_tokens: int | None = None
    cut_off_samples: int | None = None
    cut_off_rate: float | None = None
    maj_at_k: dict[int, float] = Field(default_factory=dict)
    avg_components: dict[str, float] = Field(default_factory=dict)

    def to_row(self) -> Row:
        """Give the stored form: the task's own fields, then the profile's."""
        profile = {name: getattr(self, name) for name in _STORED if name in self.model_fields_set}
        profile |= {f"pass@{k}": chance for k, chance in self.pass_at_k.items()}
        profile |= {f"pass^{k}": chance for k, chance in self.pass_all_k.items()}
        added: Row = {f"maj@{k}": chance for k, chance in self.maj_at_k.items()}
        added |= {_COMPONENTS: self.avg_components} if self.avg_components else {}
        if added:
            profile |= added | {_ADDED: list(added)}
        shadowed = {name: value for name, value in self.fields.items() if _is_reserved(name) or name in added}
        row = {name: value for name, value in self.fields.items() if name not in shadowed}
        if shadowed:
            profile["profile_shadowed"] = shadowed
        return row | profile | {"profile_format": FORMAT}

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Read the stored form. A field that a later release added stays among `fields`."""
        added, figures = _added(row), {name: dict[str, Json]() for name in (*_BY_K.values(), _COMPONENTS)}
        for name, value in row.items():
            if value is None:  # Parquet has a null where a row lacks a column
                continue
            if (match := _AT_K.fullmatch(name)) and (_is_reserved(name) or name in added):
                figures[_BY_K[match[1]]][match[2]] = value
            elif name == _COMPONENTS and name in added and isinstance(value, dict):
                figures[name] = {part: mean for part, mean in value.items() if mean is not None}
        profile = {name: row[name] for name in _STORED if name in row}
        return cls.model_validate(profile | figures | {"fields": without_profile(row)})


_BY_K = {"pass@": "pass_at_k", "pass^": "pass_all_k", "maj@": "maj_at_k"}
_STORED = tuple(
    name for name in TaskProfile.model_fields if name not in ("fields", _COMPONENTS, *_BY_K.values())
)
_RESERVED = frozenset((*_STORED, _ADDED, "profile_shadowed", "profile_format"))


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or (name.startswith("pass") and bool(_AT_K.fullmatch(name)))


def _added(row: Row) -> list[str]:
    """List the fields that are the profile's here, though in an older one they would be the task's own."""
    names = row[_ADDED] if isinstance(row.get(_ADDED), list) else []
    return [name for name in map(str, names) if name == _COMPONENTS or _AT_K.fullmatch(name)]


def is_profile_row(row: Row) -> bool:
    return "avg_reward" in row and "total_samples" in row


def without_profile(row: Row) -> Row:
    """Give the task as it was before it was profiled."""
    if not is_profile_row(row):
        return row
    shadowed, added = row.get("profile_shadowed"), _added(row)
    own = {name: value for name, value in row.items() if not _is_reserved(name) and name not in added}
    return own | (shadowed if isinstance(shadowed, dict) else {})
