"""Hold the settings of a reward profile."""

from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

ASSUMED_THRESHOLD = 1.0
MIN_ROLLOUTS = 2  # one rollout cannot show whether rewards vary
POOLED = "none"
"""As the step's key, it says that rows have no training step."""

_Path = Annotated[str, Field(min_length=1)]


class Rules(NamedTuple):
    """Says how rewards are judged. `threshold` is the reward that passes, if that is known."""

    threshold: float | None
    ks: list[int]
    min_rollouts: int


class ProfileConfig(BaseModel):
    """Says how to read and judge rollouts.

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
        assumed = ASSUMED_THRESHOLD if is_pass_or_fail else None
        threshold = assumed if self.pass_threshold is None else self.pass_threshold
        return Rules(threshold, sorted(set(self.k or ([] if threshold is None else [1]))), self.min_rollouts)

    @model_validator(mode="after")
    def _has_one_reward(self) -> Self:
        if self.reward_key and self.reward_weights:
            raise ValueError("give the reward's key or its weights, not both")
        return self
