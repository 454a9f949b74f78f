"""The settings of a reward profile, and its rows as they are stored."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from rollscope.datasets.rows import Json, Row
from rollscope.datasets.verdicts import MIN_ROLLOUTS, Verdict

FORMAT = 1
"""Fields may be added to the stored format. This rises only if one changes its meaning."""

_Path = Annotated[str, Field(min_length=1)]
_Rate = Annotated[float, Field(ge=0, le=1)]
_PASS_K = re.compile(r"pass([@^])(\d{1,9})", re.ASCII)


class ProfileConfig(BaseModel):
    """How to read and judge rollouts.

    Attributes:
        pass_threshold: A reward of at least this passes. Without it, 1 is assumed for verdicts and
            pass@k when every reward is 0 or 1, or when `k` is given.
        k: The k of pass@k and pass^k; 1 by default.
        task_key: The dotted path of the field that names a rollout's task.
        reward_key: The dotted path of the reward.
        by: The dotted path, in rollouts or tasks, of the column to break the summary down by.
        min_rollouts: A task with fewer scored rollouts is `too_few`.
        strict: Fail at the first bad line instead of skipping it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    pass_threshold: float | None = None
    k: tuple[PositiveInt, ...] = ()
    task_key: _Path | None = None
    reward_key: _Path | None = None
    by: _Path | None = None
    min_rollouts: PositiveInt = MIN_ROLLOUTS
    strict: bool = False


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
    """One task's row of a profile. `fields` are the task's own; docs/datasets.md defines the others."""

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

    def to_row(self) -> Row:
        """The stored form: the task's own fields, then the profile's."""
        profile = {name: getattr(self, name) for name in _STORED if name in self.model_fields_set}
        profile |= {f"pass@{k}": chance for k, chance in self.pass_at_k.items()}
        profile |= {f"pass^{k}": chance for k, chance in self.pass_all_k.items()}
        row = {name: value for name, value in self.fields.items() if not _is_reserved(name)}
        if shadowed := {name: value for name, value in self.fields.items() if _is_reserved(name)}:
            profile["profile_shadowed"] = shadowed
        return row | profile | {"profile_format": FORMAT}

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Read the stored form. A field that a later release added stays among `fields`."""
        chances: dict[str, dict[str, Json]] = {"@": {}, "^": {}}
        for name, value in row.items():
            if match := _PASS_K.fullmatch(name):
                chances[match[1]][match[2]] = value
        profile = {name: row[name] for name in _STORED if name in row}
        return cls.model_validate(
            profile | {"fields": without_profile(row), "pass_at_k": chances["@"], "pass_all_k": chances["^"]}
        )


_STORED = tuple(
    name for name in TaskProfile.model_fields if name not in ("fields", "pass_at_k", "pass_all_k")
)
_RESERVED = frozenset((*_STORED, "profile_shadowed", "profile_format"))


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or bool(_PASS_K.fullmatch(name))


def is_profile_row(row: Row) -> bool:
    return "avg_reward" in row and "total_samples" in row


def without_profile(row: Row) -> Row:
    """The task as it was before it was profiled."""
    if not is_profile_row(row):
        return row
    shadowed = row.get("profile_shadowed")
    own = {name: value for name, value in row.items() if not _is_reserved(name)}
    return own | (shadowed if isinstance(shadowed, dict) else {})
