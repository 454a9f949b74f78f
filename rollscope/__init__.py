"""Jitted RL metrics for wandb and TensorBoard, from any training loop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollscope.callbacks.finished_episodes import Episode, summarize_episodes
    from rollscope.callbacks.metrics import MetricsCallback
    from rollscope.core.activations import capture_activations
    from rollscope.core.callback import Callback
    from rollscope.core.levels import ALL, BASIC, NONE, Level
    from rollscope.core.monitor import Monitor
    from rollscope.core.records import Record
    from rollscope.core.reporter import Reporter
    from rollscope.core.signals import Minibatch, Rollout
    from rollscope.ppo.config import PPOConfig
    from rollscope.ppo.trainer import Trainer
    from rollscope.reducers.describe import describe
    from rollscope.reducers.stats import Stats

# Names load on first use, so that the dataset commands and `--help` never import JAX.
_MODULES = {
    "ALL": "core.levels",
    "BASIC": "core.levels",
    "NONE": "core.levels",
    "Callback": "core.callback",
    "Episode": "callbacks.finished_episodes",
    "Level": "core.levels",
    "MetricsCallback": "callbacks.metrics",
    "Minibatch": "core.signals",
    "Monitor": "core.monitor",
    "PPOConfig": "ppo.config",
    "Record": "core.records",
    "Reporter": "core.reporter",
    "Rollout": "core.signals",
    "Stats": "reducers.stats",
    "Trainer": "ppo.trainer",
    "capture_activations": "core.activations",
    "describe": "reducers.describe",
    "summarize_episodes": "callbacks.finished_episodes",
}

__all__ = [
    "ALL",
    "BASIC",
    "NONE",
    "Callback",
    "Episode",
    "Level",
    "MetricsCallback",
    "Minibatch",
    "Monitor",
    "PPOConfig",
    "Record",
    "Reporter",
    "Rollout",
    "Stats",
    "Trainer",
    "capture_activations",
    "describe",
    "summarize_episodes",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
