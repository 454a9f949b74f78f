"""The built-in metrics: a file for each flag, and the preset that chooses among them."""

from rollscope.callbacks.metrics.preset import MetricsCallback

__all__ = ["MetricsCallback"]
