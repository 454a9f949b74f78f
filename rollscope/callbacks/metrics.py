"""The preset that turns a `Level` into callbacks."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

from rollscope.callbacks import actor, critic, layers, losses, rollouts, weights
from rollscope.callbacks.episodes import Episodes
from rollscope.callbacks.health import thresholds
from rollscope.callbacks.health.config import HealthConfig
from rollscope.callbacks.health.nonfinite import NonFinite
from rollscope.callbacks.tasks import Tasks
from rollscope.callbacks.throughput import Throughput
from rollscope.core.callback import Callback, Preset, Signals
from rollscope.core.errors import InputError, checked_count
from rollscope.core.levels import BASIC, Level, asked_by_name
from rollscope.reducers.episodes import Reduction
from rollscope.reducers.percentiles import checked_percentiles

_CHECKS = (
    NonFinite,
    thresholds.FirstRatioError,
    thresholds.KlSpike,
    thresholds.EntropyCollapse,
    thresholds.CriticExplainsNothing,
    thresholds.ExplodingGradients,
    thresholds.VanishingGradients,
    thresholds.DormantUnits,
)
_HOW_TO_GIVE = {"gradients": "minibatch.grads (or optimizer)"}


class MetricsCallback(Preset):
    """The built-in metrics. A flag that is off adds no operation to the compiled program.

    Under `ALL` (also with a few flags taken out) and `BASIC`, what the loop cannot give is named in one
    notice. A flag that is asked for by name and can give nothing is an error.

    Args:
        level: A `Level`, or text such as `"losses,weights"`.
        percentiles: From 0 to 100, for every array.
        histograms: Whether every array also gives a histogram.
        report_every: Updates for each report. Statistics cover all of them.
        include: Glob patterns. Only keys that match one are logged.
        exclude: Glob patterns of keys that are not logged.
        layer_filter: Glob patterns of the paths that `LAYERS` covers.
        episode_metrics: By name or glob pattern of an env metric, how an episode reduces it: `sum`, `mean`
            (the default), `max`, `min`, `last`, or None to leave it out.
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
        report_every: int = 1,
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
        self.report_every = checked_count("report_every", report_every)
        self.episode_window = checked_count("episode_window", episode_window, least=0)
        included, excluded, wanted = _matcher(include), _matcher(exclude), _matcher(layer_filter)
        self._keeps = cache(lambda key: included(key) and not excluded(key))
        self.episode_metrics, self.policies = episode_metrics, policies
        health = health or HealthConfig()
        field = rollouts.RolloutField
        every_flag: dict[Level, list[Callback]] = {
            Level.LOSSES: [losses.Losses(), losses.LearningRate()],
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
                rollouts.EndRates(),
            ],
            Level.ROLLOUT_OBS: [rollouts.Observations()],
            Level.ENV_METRICS: [field("env_metrics", "env")],
            Level.NETWORK_METRICS: [field("net_metrics", "net")],
            Level.GRAD_NORM: [weights.GradNorm()],
            Level.WEIGHTS: [weights.Weights()],
            Level.LAYERS: [layers.LayerNorms(wanted), layers.LayerActivity(wanted)],
            Level.EPISODES: [
                Episodes(episode_metrics, policies, self.episode_window),
                Tasks(checked_count("num_tasks", num_tasks), pass_threshold),
            ],
            Level.HEALTH: [check(health) for check in _CHECKS if check.alarm not in health.ignore],
            Level.THROUGHPUT: [Throughput(self.keeps)],
        }
        self._by_flag = {flag: parts for flag, parts in every_flag.items() if flag in self.level and parts}
        self.parts = [part for parts in self._by_flag.values() for part in parts]
        for part in self.parts:
            part.percentiles, part.histograms = self.percentiles, histograms

    def keeps(self, key: str) -> bool:
        return self._keeps(key)

    def select(self, signals: Signals) -> Sequence[Callback]:
        chosen, notes = [], []
        for flag, parts in self._by_flag.items():
            able = [part for part in parts if all(map(signals.has, part.needs))]
            needs = (path for part in parts if not isinstance(part, Tasks) for path in part.needs)
            missing = ", ".join(dict.fromkeys(_HOW_TO_GIVE.get(p, p) for p in needs if not signals.has(p)))
            if not able and asked_by_name(self.level, flag):
                raise InputError(f"Level.{flag.name} needs {missing}, which the loop does not give.")
            if missing:
                notes.append(f"{'part of ' * bool(able)}{flag.name} ({missing})")
            chosen += able
        if notes:
            warnings.warn(f"Not logged, for want of signals: {'; '.join(notes)}.", stacklevel=1)
        return chosen


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    globs = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    return lambda name: any(name == glob or fnmatchcase(name, glob) for glob in globs)
