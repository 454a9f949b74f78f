"""The part that runs in RLlib's env runners. It stands alone, so that they do not load JAX."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
    from ray.rllib.utils.typing import EpisodeType

EPISODES_KEY = "rollscope_episodes"


def send_episode(
    *,
    episode: "EpisodeType",
    prev_episode_chunks: Sequence["EpisodeType"],
    metrics_logger: "MetricsLogger",
    **_: object,
) -> None:
    """Send the fields of an `Episode` to the driver, unreduced. This is an `on_episode_end` callback."""
    chunks = [*prev_episode_chunks, episode]  # `episode` holds only what came after the last rollout
    returns: defaultdict[str, float] = defaultdict(float)
    policies = {}
    for chunk in chunks:
        for agent, own in getattr(chunk, "agent_episodes", {}).items():
            returns[str(agent)] += float(own.get_return())
            policies[str(agent)] = str(own.module_id)
    fields = {
        "reward": float(sum(chunk.get_return() for chunk in chunks)),
        # A learner in this process adds a step to each earlier chunk, so their lengths will not do.
        "length": int(episode.env_t if hasattr(episode, "agent_episodes") else episode.t),
        "truncated": bool(episode.is_truncated and not episode.is_terminated),
        "returns": dict(returns),
        "policies": policies,
    }
    metrics_logger.log_value(EPISODES_KEY, fields, reduce="item_series")
