"""PPO's settings. This module does not import JAX, so `--help` is quick."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

Schedule = Literal["constant", "linear", "cosine"]
Share = Annotated[float, Field(ge=0, le=1)]


class PPOConfig(BaseModel):
    """Settings of the built-in trainer. Schedules other than `constant` fall to zero at `total_steps`."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    total_steps: PositiveInt = 300_000
    """Env steps for each seed, rounded up to whole updates."""
    num_envs: PositiveInt = 64
    """Envs that step side by side."""
    rollout_length: PositiveInt = 32
    """Steps in each env for one update."""
    num_epochs: PositiveInt = 4
    """Passes over each rollout."""
    num_minibatches: PositiveInt = 4
    """Gradient steps in each pass."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The first run's random seed."""
    seeds: PositiveInt = 1
    """Runs that train side by side under vmap, with the seeds seed, seed + 1 and so on."""

    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)
    """Layers of the default actor, and of its separate critic."""
    conv_channels: tuple[PositiveInt, ...] = ()
    """Convolutions for image observations, such as (16, 32), before the hidden layers."""
    activation: Literal["tanh", "relu", "swish", "elu"] = "tanh"
    """Of the default network."""
    recurrent: Literal["gru", "lstm"] | None = None
    """A memory cell after the default network's hidden layers."""

    learning_rate: float = Field(1e-3, ge=0)
    """Adam's first step size."""
    learning_rate_schedule: Schedule = "linear"
    """How the learning rate falls."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """The global norm to which gradients are clipped."""
    gamma: Share = 0.99
    """The discount."""
    gae_lambda: Share = 0.95
    """Trades the advantages' bias (at 0) against their variance (at 1)."""
    clip_range: float = Field(0.2, gt=0)
    """How far the probability ratio may move from 1."""
    clip_range_schedule: Schedule = "constant"
    """How the clip range falls."""
    entropy_weight: float = Field(0.003, ge=0)
    """The bonus for exploring."""
    entropy_weight_schedule: Schedule = "constant"
    """How the bonus falls."""
    critic_weight: float = Field(1.0, ge=0)
    """The weight of the critic's loss."""
    normalize_obs: bool = True
    """Standardise floating observations by their running mean and deviation."""
    normalize_rewards: bool = True
    """Learn from rewards divided by the running deviation of the discounted return. Logged ones stay raw."""
    normalize_advantages: bool = True
    """Standardise advantages in each minibatch."""

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.steps_per_update % self.num_minibatches:
            raise ValueError(
                f"num_minibatches ({self.num_minibatches}) must divide num_envs × rollout_length "
                f"({self.num_envs} × {self.rollout_length} = {self.steps_per_update})"
            )
        return self

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def num_updates(self) -> int:
        return -(-self.total_steps // self.steps_per_update)
