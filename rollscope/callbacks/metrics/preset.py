"""The preset that turns a `Level` into callbacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

from rollscope.callbacks.episodes.live import Episodes
from rollscope.callbacks.episodes.tasks import Tasks
from rollscope.callbacks.health.callback import Health
from rollscope.callbacks.health.summary import HealthSummary
from rollscope.callbacks.metrics import actor, critic, layers, losses, rollouts, weights
from rollscope.callbacks.metrics.dimensions import DimensionTable
from rollscope.callbacks.metrics.notice import how_to_give, notice_of
from rollscope.callbacks.metrics.throughput import Throughput
from rollscope.callbacks.part import Part
from rollscope.core.callback import Callback, Interval, Preset, Signals
from rollscope.core.errors import InputError, checked_count, warn_user
from rollscope.core.levels import BASIC, Level, asked_by_name
from rollscope.diagnosis.algorithms import could_give
from rollscope.diagnosis.config import HealthConfig
from rollscope.reducers.episodes import Reduction
from rollscope.reducers.percentiles import checked_percentiles


class MetricsCallback(Preset):
    """The built-in metrics. A flag that is off adds no operation to the compiled program.

    Under `ALL` (also with a few flags taken out) and `BASIC`, what the loop cannot give is named in one
    notice. A flag that is asked for by name and can give nothing is an error.

    Args:
        level: A `Level`, or text such as `"losses,weights"`.
        percentiles: From 0 to 100, for every array.
        histograms: Whether every array also gives a histogram.
        report_every: Updates for each report, or `"auto"` for as many as keep reports to about 1% of the
            run's time and under wandb's advised rate. Arrays that are only shown then come from the
            reported update.
        include: Glob patterns. Only keys that match one are logged.
        exclude: Glob patterns of keys that are not logged.
        layer_filter: Glob patterns of the paths that `LAYERS` covers.
        episode_metrics: By name or glob pattern of an env metric, how an episode reduces it: `sum`, `mean`
            (the default), `max`, `min`, `last` (the default for `is_success`), or None to leave it out.
        episode_window: A report with fewer new episodes than this is topped up with the latest earlier ones.
        policies: Each agent's policy, for returns by policy.
        num_tasks: Task ids run from 0 to below this, where the rollout has `task_id`.
        pass_threshold: The return from which an episode passes its task.
        health: Thresholds and the action for `HEALTH`.
    """

    def __init__(
        self,
        level: Level | str = BASIC,
        *,
        percentiles: Iterable[float] = (),
        histograms: bool = False,
        report_every: Interval = 1,
        include: Iterable[str] = ("*",),
        exclude: Iterable[str] = (),
        layer_filter: Iterable[str] = ("*",),
        episode_metrics: Mapping[str, Reduction | None] | None = None,
        episode_window: int = 0,
        policies: Mapping[str, str] | None = None,
        num_tasks: int = 256,
        pass_threshold: float | None = None,
        health: HealthConfig | None = None,
    ) -> None:
        if not isinstance(level, Level | str):
            raise InputError(f"`level` must be a Level or text such as 'losses,weights', not {level!r}.")
        self.level = Level(level)
        self.percentiles, self.histograms = checked_percentiles(percentiles), histograms
        if isinstance(report_every, str) and report_every != "auto":
            raise InputError(f'`report_every` must be a whole number or "auto", not {report_every!r}.')
        self.report_every = "auto" if report_every == "auto" else checked_count("report_every", report_every)
        self.episode_window = checked_count("episode_window", episode_window, least=0)
        included, excluded, covers = _matcher(include), _matcher(exclude), _matcher(layer_filter)
        self._keeps = cache(lambda key: included(key) and not excluded(key))
        self.episode_metrics, self.policies = episode_metrics, policies
        tasks = Tasks(checked_count("num_tasks", num_tasks), pass_threshold)
        field = rollouts.RolloutField
        every_flag: dict[Level, list[Part]] = {
            Level.LOSSES: [losses.Losses(), losses.MinibatchMetrics(), losses.LearningRate()],
            Level.ACTOR_EXTRA: [
                field("log_prob", "loglikelihood"),
                actor.PolicyShift(),
                actor.ClippingFraction(),
                actor.Entropy(),
            ],
            Level.CRITIC_EXTRA: [
                field("value", "losses/predicted_value"),
                field("advantage", "losses/advantages"),
                critic.ExplainedVariance(),
                critic.CriticR2(),
            ],
            Level.ROLLOUT_STATS: [
                field("reward", "rollout_batch/reward"),
                field("action", "rollout_batch/action"),
                DimensionTable("action"),
                rollouts.EndRates(),
            ],
            Level.ROLLOUT_OBS: [field("obs", "rollout_batch/obs"), DimensionTable("obs")],
            Level.ENV_METRICS: [field("env_metrics", "env")],
            Level.NETWORK_METRICS: [field("net_metrics", "net")],
            Level.GRAD_NORM: [weights.GradNorm()],
            Level.WEIGHTS: [weights.Weights()],
            Level.LAYERS: [layers.LayerNorms(covers), layers.IdleUnits(covers), layers.EffectiveRank(covers)],
            Level.EPISODES: [Episodes(episode_metrics or {}, policies or {}, self.episode_window, tasks)],
            Level.HEALTH: [Health(health or HealthConfig()), HealthSummary()],
            Level.THROUGHPUT: [Throughput()],
        }
        self._by_flag = {flag: parts for flag, parts in every_flag.items() if flag in self.level}
        self.parts = chosen = [part for parts in self._by_flag.values() for part in parts]
        for part in chosen:
            part.percentiles, part.histograms, part.keeps = self.percentiles, histograms, self._keeps
            part.latest_only = report_every == "auto" and part.is_only_shown

    def keeps(self, key: str) -> bool:
        return self._keeps(key)

    def select(self, signals: Signals) -> Sequence[Callback]:
        chosen, missing = [], {}
        for flag, parts in self._by_flag.items():
            able = [part for part in parts if all(map(signals.has, part.needs))]
            lacking = [path for part in parts for path in part.expects if not signals.has(path)]
            if not able and asked_by_name(self.level, flag):
                names = ", ".join(dict.fromkeys(map(how_to_give, lacking)))
                raise InputError(f"Level.{flag.name} needs {names}, which the loop does not give.")
            missing[flag] = [path for path in lacking if could_give(path, signals.has)]
            chosen += able
        if any(missing.values()):
            warn_user(notice_of(missing))
        return chosen


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    globs = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    return lambda name: any(name == glob or fnmatchcase(name, glob) for glob in globs)
