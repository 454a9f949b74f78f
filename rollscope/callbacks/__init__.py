"""Callbacks for `Trainer.add_callback` and `Monitor`."""

from rollscope.callbacks.checkpoint import CheckpointCallback
from rollscope.callbacks.dataset_profile import DatasetProfileCallback
from rollscope.callbacks.early_stopping import EarlyStoppingCallback
from rollscope.callbacks.evaluation import EvalCallback
from rollscope.callbacks.health.config import AlarmError, HealthConfig
from rollscope.callbacks.metrics import MetricsCallback
from rollscope.callbacks.video import VideoCallback

__all__ = [
    "AlarmError",
    "CheckpointCallback",
    "DatasetProfileCallback",
    "EarlyStoppingCallback",
    "EvalCallback",
    "HealthConfig",
    "MetricsCallback",
    "VideoCallback",
]
