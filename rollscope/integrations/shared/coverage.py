"""Which flags each library's loop can give. docs/integrations.md has the same as a table."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollscope.core.errors import InputError, warn_user
from rollscope.core.levels import NONE, Level, asked_by_name


@dataclass(frozen=True)
class Coverage:
    """A flag that is in neither `parts` nor `lacks` is given whole.

    Attributes:
        parts: What there is of a flag that is given in part.
        lacks: The flags of which nothing can be given.
    """

    loop: str
    parts: Mapping[Level, str]
    lacks: Level = NONE

    def announce(self, level: Level) -> None:
        """Say what will be missing. As in `MetricsCallback`, lacking a flag that was named is an error."""
        lacking = self.lacks & level
        if named := [str(flag.name) for flag in lacking if asked_by_name(level, flag)]:
            raise InputError(f"{self.loop} cannot give {', '.join(named)}. Take that out of the level.")
        notes = [f"cannot give {', '.join(str(flag.name) for flag in lacking)}"] if lacking else []
        if parts := [f"{flag.name} ({self.parts[flag]})" for flag in level if flag in self.parts]:
            notes.append(f"gives only part of {', '.join(parts)}")
        if notes:
            warn_user(f"{self.loop} {', and '.join(notes)}.")


NNX_PPO = Coverage(
    "nnx-ppo",
    {
        Level.ACTOR_EXTRA: "log-likelihood and clipping fraction",
        Level.CRITIC_EXTRA: "predicted value and R²",
        Level.LAYERS: "weight norms",
        Level.HEALTH: "non-finite rewards and weights, and constant rewards",
    },
)
BRAX = Coverage(
    "brax",
    {
        Level.LOSSES: "means, at each evaluation",
        Level.ACTOR_EXTRA: "entropy",
        Level.LAYERS: "weight norms",
        Level.HEALTH: "non-finite rollouts and weights, and faults of the env",
    },
    Level.CRITIC_EXTRA | Level.NETWORK_METRICS | Level.GRAD_NORM,
)
SB3_ON_POLICY = Coverage(
    "Stable-Baselines3",
    {
        Level.LOSSES: "means",
        Level.ACTOR_EXTRA: "no first ratio error",
        Level.CRITIC_EXTRA: "no R²",
        Level.HEALTH: "all but the ratio, the minibatches and the losses",
    },
    Level.NETWORK_METRICS,
)
SBX_ON_POLICY = Coverage(
    "SBX",
    {
        Level.LOSSES: "the last minibatch",
        Level.ACTOR_EXTRA: "no first ratio error",
        Level.CRITIC_EXTRA: "no R²",
        Level.LAYERS: "weight norms",
        Level.HEALTH: "non-finite values, the env, sampling, advantages and the critic",
    },
    Level.NETWORK_METRICS | Level.GRAD_NORM,
)
OFF_POLICY = Coverage(
    "An off-policy algorithm",
    {
        Level.LOSSES: "the last update",
        Level.LAYERS: "weight norms",
        Level.HEALTH: "non-finite rollouts and weights, and faults of the env",
    },
    Level.ACTOR_EXTRA | Level.CRITIC_EXTRA | Level.NETWORK_METRICS | Level.GRAD_NORM,
)
RSL_RL = Coverage(
    "RSL-RL", {Level.LOSSES: "means", Level.HEALTH: "all but the losses"}, Level.NETWORK_METRICS
)
RLLIB = Coverage(
    "RLlib",
    {
        Level.LOSSES: "the last minibatch",
        Level.ACTOR_EXTRA: "entropy",
        Level.ENV_METRICS: "the env runners' results",
        Level.LAYERS: "weight norms",
        Level.HEALTH: "non-finite weights",
    },
    Level.CRITIC_EXTRA | Level.ROLLOUT_STATS | Level.ROLLOUT_OBS | Level.NETWORK_METRICS | Level.GRAD_NORM,
)
