"""RLlib's episode summary, with its arguments and result keys. None of this imports Ray."""

import logging
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rollscope.core.errors import InputError

if TYPE_CHECKING:
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

_STATISTICS = ("min", "mean", "max")
Key = TypeVar("Key")
Value = TypeVar("Value")


class RolloutMetrics(Protocol):
    """The fields of RLlib's class of this name that a summary needs."""

    episode_length: int
    episode_reward: float
    agent_rewards: Mapping[object, float]
    custom_metrics: Mapping[str, ArrayLike]
    perf_stats: Mapping[str, float]
    hist_data: Mapping[str, Sequence[float]]
    media: Mapping[str, object]
    episode_faulty: bool


def summarize_episodes(
    episodes: Iterable[RolloutMetrics],
    new_episodes: Iterable[RolloutMetrics] | None = None,
    keep_custom_metrics: bool = False,
) -> dict[str, object]:
    """Summarise objects with the fields of RLlib's `RolloutMetrics`. With no episodes, statistics are NaN.

    Args:
        episodes: The smoothing window: the new episodes and any earlier ones.
        new_episodes: Those that ended in this iteration, which are only counted. By default, `episodes`.
        keep_custom_metrics: Give each custom metric's values in place of their mean, minimum and maximum.
    """
    episodes = [_checked(episode) for episode in episodes]
    count = len(episodes if new_episodes is None else list(new_episodes))
    sound = [episode for episode in episodes if not episode.episode_faulty]
    returns = [episode.episode_reward for episode in sound]
    lengths = [episode.episode_length for episode in sound]
    by_policy = _grouped(pair for episode in sound for pair in _policy_returns(episode))
    hist_data = _by_key(episode.hist_data for episode in sound)
    connectors = _by_key(
        pipeline
        for episode in sound
        for pipelines in getattr(episode, "connector_metrics", {}).values()
        for pipeline in pipelines.values()
    )

    summary: dict[str, object] = {}
    for name in _STATISTICS:
        summary[f"episode_reward_{name}"] = summary[f"episode_return_{name}"] = _statistic(name, returns)
        summary[f"policy_reward_{name}"] = _each(name, by_policy)
    return summary | {
        "episode_len_mean": _statistic("mean", lengths),
        "episodes_timesteps_total": sum(lengths),
        "num_episodes": count,
        "episodes_this_iter": count,
        "num_faulty_episodes": len(episodes) - len(sound),
        "custom_metrics": _custom_metrics(sound, keep_custom_metrics),
        "hist_stats": {
            **{key: [value for part in parts for value in part] for key, parts in hist_data.items()},
            "episode_reward": returns,
            "episode_lengths": lengths,
            **{f"policy_{policy}_reward": values for policy, values in by_policy.items()},
        },
        "episode_media": _by_key(episode.media for episode in sound),
        "sampler_perf": _each("mean", _by_key(episode.perf_stats for episode in episodes)),
        "connector_metrics": _each("mean", connectors),
    }


def collect_episodes(
    workers: "EnvRunnerGroup", remote_worker_ids: list[int] | None = None, timeout_seconds: float = 180
) -> list[RolloutMetrics]:
    """Collect the episodes since the last call, from the local worker and those that answer in time.

    Args:
        workers: An `EnvRunnerGroup` of RLlib's old API stack.
        remote_worker_ids: The remote workers to ask. By default, all.
    """
    answers = workers.foreach_env_runner(
        operator.methodcaller("get_metrics"),  # a lambda would need rollscope on every worker
        local_env_runner=True,
        remote_worker_ids=remote_worker_ids,
        timeout_seconds=timeout_seconds,
    )
    if not answers:
        logging.getLogger("rollscope").warning(
            "No worker answered within %s s, so no metrics were collected.", timeout_seconds
        )
    if any(isinstance(answer, Mapping) for answer in answers):
        raise InputError(
            "These env runners are of RLlib's new API stack, which hands over reduced metrics and no "
            "episodes. Use rollscope.integrations.rllib.watch with it."
        )
    return [episode for answer in answers for episode in answer]


def collect_metrics(
    workers: "EnvRunnerGroup",
    remote_worker_ids: list[int] | None = None,
    timeout_seconds: float = 180,
    keep_custom_metrics: bool = False,
) -> dict[str, object]:
    """Summarise the episodes that `collect_episodes` finds."""
    episodes = collect_episodes(workers, remote_worker_ids, timeout_seconds)
    return summarize_episodes(episodes, keep_custom_metrics=keep_custom_metrics)


def get_learner_stats(grad_info: Mapping[str, object]) -> object:
    """Give the `learner_stats` entry of a learner's result, or that of each policy which has one.

    >>> get_learner_stats({"left": {"learner_stats": {"vf_loss": 0.5}}, "batch_count": 2})
    {'left': {'vf_loss': 0.5}}
    """
    if "learner_stats" in grad_info:
        return grad_info["learner_stats"]
    policies = {policy: info for policy, info in grad_info.items() if isinstance(info, Mapping)}
    return {policy: info["learner_stats"] for policy, info in policies.items() if "learner_stats" in info}


def _checked(episode: RolloutMetrics) -> RolloutMetrics:
    if missing := [field for field in RolloutMetrics.__annotations__ if not hasattr(episode, field)]:
        raise InputError(
            f"An episode needs the fields of RLlib's RolloutMetrics, and this {type(episode).__name__} "
            f"lacks {', '.join(missing)}."
        )
    return episode


def _policy_returns(episode: RolloutMetrics) -> Iterable[tuple[str, float]]:
    if list(episode.agent_rewards) == ["default_policy"]:  # a lone agent, whose return is the episode's
        return
    for key, total in episode.agent_rewards.items():
        if not isinstance(key, tuple) or len(key) != 2:
            raise InputError(f"`agent_rewards` must be keyed by (agent id, policy id), not by {key!r}.")
        yield key[1], total


def _custom_metrics(episodes: Sequence[RolloutMetrics], keep: bool) -> dict[str, object]:
    found = _by_key(episode.custom_metrics for episode in episodes)
    found = {key: [value for value in values if not np.isnan(value).any()] for key, values in found.items()}
    if keep:
        return dict(found)
    pooled = {key: np.concatenate([[], *map(np.ravel, values)]) for key, values in found.items()}
    return {f"{key}_{name}": _statistic(name, pooled[key]) for key in pooled for name in _STATISTICS}


def _grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def _by_key(mappings: Iterable[Mapping[Key, Value]]) -> dict[Key, list[Value]]:
    return _grouped(pair for mapping in mappings for pair in mapping.items())


def _statistic(name: str, values: Sequence[float] | np.ndarray) -> float:
    return float(getattr(np, name)(values)) if len(values) else math.nan


def _each(name: str, groups: Mapping[str, list[float]]) -> dict[str, float]:
    return {key: _statistic(name, values) for key, values in groups.items()}
