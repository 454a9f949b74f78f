"""Tells a loop that is not PPO from one that has left PPO's signals out."""

from collections.abc import Callable

_OF_PPO = (
    *("rollout.log_prob", "rollout.value", "rollout.value_target", "rollout.advantage"),
    *("minibatch.log_ratio", "minibatch.clip_range", "minibatch.advantage"),
)
_OF_AN_ACTOR_CRITIC = (*_OF_PPO, "minibatch.entropy", "minibatch.value", "minibatch.value_target")
_SHOWN_BY_ANY_LEARNER = ("rollout.action", "minibatch.metrics")

TELLING_PATHS = (*_OF_PPO, *_SHOWN_BY_ANY_LEARNER)


def could_give(path: str, has: Callable[[str], bool]) -> bool:
    """Say whether a loop can be asked for a signal. One that shows it is not PPO is not asked for PPO's."""
    is_other = any(map(has, _SHOWN_BY_ANY_LEARNER)) and not any(map(has, _OF_PPO))
    return not (is_other and path in _OF_AN_ACTOR_CRITIC)
