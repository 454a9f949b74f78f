from .algorithm import watch
from .summary import collect_episodes, collect_metrics, get_learner_stats, summarize_episodes

__all__ = ["collect_episodes", "collect_metrics", "get_learner_stats", "summarize_episodes", "watch"]
