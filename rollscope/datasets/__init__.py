"""Reading rollout files, reward profiles and aggregate metrics. Nothing here imports JAX."""

from rollscope.datasets.aggregate import aggregate_metrics
from rollscope.datasets.live.loop import LiveProfile
from rollscope.datasets.profile.compare import compare_profiles, read_profile
from rollscope.datasets.profile.rewards import RewardProfile, profile_rewards
from rollscope.datasets.profile.schema import ProfileConfig, TaskFilter, TaskProfile
from rollscope.datasets.profile.tracking import log_profile
from rollscope.datasets.read.rows import BadLines

__all__ = [
    "BadLines",
    "LiveProfile",
    "ProfileConfig",
    "RewardProfile",
    "TaskFilter",
    "TaskProfile",
    "aggregate_metrics",
    "compare_profiles",
    "log_profile",
    "profile_rewards",
    "read_profile",
]
