"""Read rollout files, and profile their rewards and their columns. Nothing here imports JAX."""

from rollscope.datasets.aggregate import aggregate_metrics
from rollscope.datasets.config import ProfileConfig
from rollscope.datasets.live.loop import LiveProfile
from rollscope.datasets.profile.compare import compare_profiles
from rollscope.datasets.profile.rewards import RewardProfile, log_profile, profile_rewards
from rollscope.datasets.profile.schema import TaskFilter, TaskProfile, read_profile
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
