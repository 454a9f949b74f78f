"""Callbacks for `Trainer.add_callback` and `Monitor`."""

from rollscope.callbacks.metrics import MetricsCallback
from rollscope.callbacks.trainer.checkpoint import CheckpointCallback
from rollscope.callbacks.trainer.dataset_profile import DatasetProfileCallback
from rollscope.callbacks.trainer.early_stopping import EarlyStoppingCallback
from rollscope.callbacks.trainer.evaluation import EvalCallback
from rollscope.callbacks.trainer.video import VideoCallback
from rollscope.diagnosis.config import AlarmError, HealthConfig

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
