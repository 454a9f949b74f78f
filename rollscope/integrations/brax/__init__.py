"""brax: `watch` for its `ppo.train`, which MuJoCo Playground trains with too."""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import cast

import jax

from rollscope.core.callback import Callback, Host
from rollscope.core.errors import InputError, require
from rollscope.core.host.pace import warn_of_fixed_interval
from rollscope.core.levels import BASIC, Level
from rollscope.core.logger import Logger
from rollscope.core.records import Record
from rollscope.core.settings import env_settings
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.brax.env import READS_ROLLOUTS, Schedule, generate_unroll, with_observed_env
from rollscope.integrations.shared.calls import (
    Arguments,
    Result,
    StopTraining,
    Variables,
    check_parameters,
    resolved,
    wrapped,
)
from rollscope.integrations.shared.coverage import BRAX
from rollscope.integrations.shared.relay import READS_PARAMS, Metrics, Relay
from rollscope.reducers.tree import Tree

__all__ = ["watch"]

_NO_SETTINGS = ("environment", "progress_fn", "policy_params_fn", "save_checkpoint_path")
_KEYS = {
    "training/policy_loss": "losses/actor/mean",
    "training/v_loss": "losses/critic/mean",
    "training/entropy_loss": "losses/regularization/mean",
    "training/learning_rate": "learning_rate",
    "eval/episode_reward": "eval/episode/return/mean",
    "eval/episode_reward_std": "eval/episode/return/std",
    "eval/avg_episode_length": "eval/episode/length/mean",
    "eval/std_episode_length": "eval/episode/length/std",
    "eval/sps": "throughput/eval_sps",
}


def watch(
    train: Callable[Arguments, Result], loggers: Iterable[Logger], metrics: Metrics = BASIC
) -> Callable[Arguments, Result]:
    """Wrap `ppo.train` so that it also logs: `watch(ppo.train, loggers, ALL)(env, num_timesteps=...)`.

    Episodes and rollouts are reduced inside brax's compiled loop and stream out after each update. Losses
    and weights come at each of the `num_evals`. Your own `progress_fn` and other hooks are still called.

    Args:
        metrics: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
    """
    wrap_for_training = require("brax.envs.wrappers.training", extra="brax").wrap
    acting = require("brax.training.acting", extra="brax")
    check_parameters(train, ("environment", "policy_params_fn", "num_minibatches"), "brax's ppo.train")
    relay = Relay(loggers, metrics, BRAX)

    @functools.wraps(train)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        function, given = resolved(train, args, kwargs)
        schedule = Schedule.of(given, relay.metrics.report_every)
        if relay.metrics.report_every == "auto" and relay.wants(READS_ROLLOUTS):
            warn_of_fixed_interval(schedule.report_every)
        hooks = _Hooks(relay, given)
        running = relay.running(
            _settings_of(given),
            total_steps=schedule.total_steps,
            callbacks=[hooks],
            axis_name=schedule.axis_name,
        )
        with running, wrapped(acting, generate_unroll=generate_unroll), closing(hooks):
            changed: dict[str, object] = {
                "progress_fn": hooks.on_progress,
                "policy_params_fn": hooks.on_params,
            }
            if relay.wants(READS_ROLLOUTS):
                changed |= with_observed_env(given, wrap_for_training, relay, schedule)
            try:
                return function(**given | changed)
            except StopTraining:
                return cast(Result, hooks.result)
            except AttributeError as error:
                if "device_put_replicated" not in str(error):
                    raise
                raise InputError(
                    f'This brax cannot train on jax {jax.__version__}. Run pip install "jax<0.10".'
                ) from error

    return watched


def _settings_of(given: Variables) -> dict[str, object]:
    """Return the arguments that shape the run, with the envs by their settings."""
    settings = {key: value for key, value in given.items() if key not in _NO_SETTINGS and value is not None}
    if "restore_params" in settings:
        settings["restore_params"] = True
    if "eval_env" in settings:
        settings["eval_env"] = env_settings(settings["eval_env"])
    return settings | env_settings(given["environment"])


class _Hooks(Callback):
    """After each stretch of training, brax calls `on_params`, evaluates, and calls `on_progress`."""

    def __init__(self, relay: Relay, given: Variables) -> None:
        self._relay, self._given = relay, given
        self._evaluating = ExitStack()
        self._weights: dict[str, Tree] | None = None
        self._step, self._evaluated = 0, False
        self.result: tuple[Tree, ...] = ()

    def close(self) -> None:
        self._evaluating.close()
        if self._weights is not None:  # `on_progress` is never called with `num_evals=0`
            self._update({})

    def on_params(self, step: int, make_policy: object, params: tuple[Tree, ...]) -> None:
        self.result = (make_policy, params)
        if step:
            self._evaluating.enter_context(self._relay.reporter.paused())
            actor, critic = map(named_parameters, params[1:])
            self._step, self._weights = step, {"actor": actor, "critic": critic}
        self._given["policy_params_fn"](step, make_policy, params)

    def on_progress(self, step: int, metrics: Variables) -> None:
        # `log_training_metrics` adds calls from inside the compiled loop, on another clock.
        if any(key.startswith("episode/") for key in metrics):
            self._given["progress_fn"](step, metrics)
            return
        relay = self._relay
        values = {_KEYS.get(key, key): float(value) for key, value in metrics.items()}
        evaluation = {key: values.pop(key) for key in list(values) if key.startswith("eval/")}
        eval_rate = values.pop("throughput/eval_sps", None)
        if eval_rate and self._evaluated and relay.wants(Level.THROUGHPUT):  # the first includes compiling
            evaluation["throughput/eval_sps"] = eval_rate
        self._evaluated = True
        with self._evaluating:
            self._given["progress_fn"](step, metrics)
        if step:
            self._update(values)
        relay.log(evaluation, step)
        if relay.reporter.stop_reason and jax.process_count() == 1:  # other hosts would wait for ever
            self.result += (metrics,)
            raise StopTraining

    def on_report(self, record: Record, reporter: Host) -> None:
        if self._weights is not None:  # weights alone show no stage, so those of the rollouts stand
            record.stages.clear()
            record.checks.clear()
        # The monitor sees one step for each action, and brax counts each repeat of it.
        repeat = self._given["action_repeat"]
        for key in record.scalars:
            if key.startswith("episode/length/"):
                record.scalars[key] *= repeat
        if histogram := record.histograms.get("episode/length"):
            edges = tuple(edge * repeat for edge in histogram.edges)
            record.histograms["episode/length"] = replace(histogram, edges=edges)

    def _update(self, losses: Mapping[str, float]) -> None:
        relay, cost = self._relay, self._given["entropy_cost"]
        bonus = losses.get("losses/regularization/mean")
        entropy = {"policy/entropy/mean": -bonus / cost} if cost and bonus is not None else {}
        params = self._weights if relay.wants(READS_PARAMS) else None
        try:
            relay.update(self._step, {Level.LOSSES: losses, Level.ACTOR_EXTRA: entropy}, params=params)
            relay.report()  # `report_every` counts updates, of which this covers many
        finally:
            self._weights = None
