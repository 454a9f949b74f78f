"""Reading rollout files, reward profiles and aggregate metrics. Nothing here imports JAX."""

from rollscope.datasets.aggregate import aggregate_metrics
from rollscope.datasets.report import TaskSummary, report_tasks
from rollscope.datasets.rows import BadLines, read_rows

__all__ = ["BadLines", "TaskSummary", "aggregate_metrics", "read_rows", "report_tasks"]
