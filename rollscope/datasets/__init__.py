"""Reading rollout files, reward profiles and aggregate metrics. Nothing here imports JAX."""

from rollscope.datasets.aggregate import aggregate_metrics
from rollscope.datasets.compare import compare_profiles, read_profile
from rollscope.datasets.live import LiveProfile
from rollscope.datasets.profile import RewardProfile, profile_rewards
from rollscope.datasets.rows import BadLines
from rollscope.datasets.schema import ProfileConfig, TaskFilter, TaskProfile
from rollscope.datasets.tracking import log_profile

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
