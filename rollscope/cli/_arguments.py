"""Argument types that the commands share. They import nothing heavy, so that `--help` stays quick."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter


def _refuse_options(_: object, value: str | tuple[str, ...] | None) -> None:
    """Refuse a mistyped option, which would pass as a file name since `-` is allowed."""
    for name in (value,) if isinstance(value, str) else value or ():
        if name.startswith("-") and name != "-":
            raise ValueError(f"Unknown option {name}.")


FileOrStdin = Parameter(allow_leading_hyphen=True, validator=_refuse_options)
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Repeated = Annotated[tuple[str, ...], Parameter(negative=())]
CommaSeparated = Annotated[list[str] | None, Parameter(negative=())]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Holds the options of every command that reads rollouts.

    Attributes:
        pass_threshold: A rollout's reward of at least this passes. Where every reward is 0 or 1, it is 1.
        task_key: The field that names a rollout's task, as a dotted path such as meta.id.
        reward_key: The field that has a rollout's reward, as a dotted path.
        reward_weights: A rollout's reward is this weighted sum of components, such as accuracy=1,format=0.1.
        step_key: The field that has a rollout's training step, if not `step`. `none` pools all steps.
    """

    pass_threshold: float | None = None
    task_key: str | None = None
    reward_key: str | None = None
    reward_weights: CommaSeparated = None
    step_key: str | None = None
