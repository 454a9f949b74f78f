"""Define the rows of a profile, choose among them, and read stored ones."""

import re
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rollscope.core.errors import InputError
from rollscope.datasets.profile.verdicts import Verdict
from rollscope.datasets.read.files import StrPath
from rollscope.datasets.read.rows import BadLines, Json, Row, key_paths, read_rows

FORMAT = 1
"""Fields may be added to the stored format. This rises only if one changes its meaning."""

_Rate = Annotated[float, Field(ge=0, le=1)]
_AT_K = re.compile(r"(pass@|pass\^|maj@)(\d{1,9})", re.ASCII)
_COMPONENTS, _ADDED = "avg_components", "profile_added"


class TaskFilter(BaseModel):
    """Keeps the tasks with one of the verdicts in `only`, and a pass rate within the band."""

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
    """Holds one task's row of a profile. `fields` are the task's own; docs/formats.md defines the others."""

    model_config = ConfigDict(frozen=True)

    fields: Row = Field(default_factory=dict, repr=False)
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
        added, figures = _added(row), {name: dict[str, Json]() for name in (*BY_K.values(), _COMPONENTS)}
        for name, value in row.items():
            if value is None:  # Parquet has a null where a row lacks a column
                continue
            if (match := _AT_K.fullmatch(name)) and (_is_reserved(name) or name in added):
                figures[BY_K[match[1]]][match[2]] = value
            elif name == _COMPONENTS and name in added and isinstance(value, dict):
                figures[name] = {part: mean for part, mean in value.items() if mean is not None}
        profile = {name: row[name] for name in _STORED if name in row}
        return cls.model_validate(profile | figures | {"fields": without_profile(row)})


BY_K = {"pass@": "pass_at_k", "pass^": "pass_all_k", "maj@": "maj_at_k"}
_STORED = tuple(
    name for name in TaskProfile.model_fields if name not in ("fields", _COMPONENTS, *BY_K.values())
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


def read_profile(path: StrPath, bad_lines: BadLines | None = None) -> Iterator[TaskProfile]:
    """Yield the rows that `rollscope profile --output` stored, in this or any earlier release.

    Bad lines are skipped and added to `bad_lines`. Without it, the first one raises `InputError`.
    """
    bad_lines, found = bad_lines or BadLines(strict=True), False
    for number, row in read_rows(path, bad_lines):
        if not found and not is_profile_row(row):
            raise InputError(
                f"{path} is not a profile, as it lacks avg_reward or total_samples. "
                f"Make one with `rollscope profile --output`.\nKeys found: {key_paths(row)}"
            )
        found = True
        if str(version := row.get("profile_format") or FORMAT) not in (f"{FORMAT}", f"{FORMAT}.0"):
            raise InputError(f"{path}:{number}: profile format {version!r} needs a newer rollscope.")
        try:
            yield TaskProfile.from_row(row)
        except ValidationError as error:
            problem = error.errors()[0]
            bad_lines.add(str(path), number, f"{problem['loc'][0]}: {problem['msg']}")
    if not found:
        raise InputError(f"No profile rows in {path}. {bad_lines.describe()}".strip())
