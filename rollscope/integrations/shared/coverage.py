"""Which flags each library's loop can give. The table in docs/integrations.md says which part of each."""

from typing import NamedTuple

from rollscope.core.errors import InputError, warn_user
from rollscope.core.levels import Level, asked_by_name


class Coverage(NamedTuple):
    """The flags that a library gives only in part, and those that it lacks. It gives the others whole."""

    library: str
    partly: Level
    lacks: Level

    def announce(self, level: Level) -> None:
        """Say what will be missing. As in `MetricsCallback`, lacking a flag that was named is an error."""
        if named := [str(flag.name) for flag in self.lacks & level if asked_by_name(level, flag)]:
            raise InputError(f"{self.library} cannot give {', '.join(named)}. Take that out of the level.")
        notes = [
            f"{words} {', '.join(str(flag.name) for flag in flags & level)}"
            for words, flags in (("cannot give", self.lacks), ("gives only part of", self.partly))
            if flags & level
        ]
        if notes:
            warn_user(f"{self.library} {', and '.join(notes)}. See the table in docs/integrations.md.")


_WITHOUT_GRADIENTS = Level.LAYERS | Level.HEALTH
_OF_THE_NETWORK = Level.NETWORK_METRICS | Level.GRAD_NORM

SB3 = Coverage("Stable-Baselines3", Level.NONE, Level.NETWORK_METRICS)
RSL_RL = Coverage("RSL-RL", Level.NONE, Level.NETWORK_METRICS)
NNX_PPO = Coverage("nnx-ppo", Level.ACTOR_EXTRA | _WITHOUT_GRADIENTS, Level.NONE)
BRAX = Coverage(
    "brax", Level("losses,actor_extra") | _WITHOUT_GRADIENTS, Level.CRITIC_EXTRA | _OF_THE_NETWORK
)
SBX = Coverage("SBX", Level("losses,actor_extra,critic_extra") | _WITHOUT_GRADIENTS, _OF_THE_NETWORK)
OFF_POLICY = Coverage(
    "An off-policy algorithm",
    Level.LOSSES | _WITHOUT_GRADIENTS,
    Level("actor_extra,critic_extra") | _OF_THE_NETWORK,
)
RLLIB = Coverage(
    "RLlib",
    Level("losses,actor_extra,env_metrics") | _WITHOUT_GRADIENTS,
    Level("critic_extra,rollout_stats,rollout_obs") | _OF_THE_NETWORK,
)
