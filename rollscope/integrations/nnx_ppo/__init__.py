"""nnx-ppo: `watch` for its `train_ppo`, and its two metrics functions with rollscope's statistics."""

import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rollscope.core.errors import InputError, require
from rollscope.core.levels import BASIC, NONE, Level
from rollscope.core.logger import Logger
from rollscope.core.records import Video
from rollscope.core.settings import env_settings, layer_settings
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.shared.calls import Arguments, Result, Variables, check_parameters, resolved
from rollscope.integrations.shared.coverage import NNX_PPO
from rollscope.integrations.shared.relay import READS_PARAMS, READS_SAMPLES, Metrics, Relay
from rollscope.reducers.describe import describe
from rollscope.reducers.tree import Tree

__all__ = ["compute_metrics", "log_weight_stats", "watch"]


def watch(
    train: Callable[Arguments, Result], loggers: Iterable[Logger], metrics: Metrics = BASIC
) -> Callable[Arguments, Result]:
    """Wrap `train_ppo` so that it also logs: `watch(train_ppo, loggers, ALL)(env, networks, config)`.

    The level's flags are added to those of `config.ppo.logging_level`. Your own `log_fn` is still called.

    Args:
        metrics: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
    """
    defaults = require("nnx_ppo.algorithms.ppo", extra="nnx-ppo").default_config
    check_parameters(train, ("env", "networks", "config", "log_fn", "initial_state"), "nnx-ppo's train_ppo")
    from rollscope.integrations.nnx_ppo.signals import returning_signals

    relay = Relay(loggers, metrics, NNX_PPO)

    @functools.wraps(train)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        function, given = resolved(train, args, kwargs)
        hooks = _Hooks(relay, given, given["config"] or defaults())
        config = hooks.config
        network = layer_settings(nnx.iter_modules(given["networks"]))
        settings = {**dataclasses.asdict(config), **env_settings(given["env"]), "network": network}
        with (
            relay.running(settings, total_steps=config.ppo.total_steps, step=hooks.first_step),
            returning_signals(relay) if relay.wants(Level.EPISODES | READS_SAMPLES) else nullcontext(),
        ):
            return function(**given | hooks.arguments())

    return watched


def compute_metrics(
    loss_metrics: Mapping[str, Tree],
    rollout_data: Tree,
    logging_level: enum.Flag | str,
    percentile_levels: Iterable[float] | None = None,
) -> dict[str, jax.Array]:
    """Compute what nnx-ppo's function of this name does, over finite values only and with means.

    It is jittable. Under `jit` keys cannot depend on data, so each array's `nonfinite` is there even at 0.

    Args:
        loss_metrics: Arrays by key. All are described, whatever the level.
        rollout_data: nnx-ppo's `Transition`, or any object with its fields.
        logging_level: nnx-ppo's `LoggingLevel`, a `Level`, or text such as `"losses,rollout_stats"`.
    """
    level, trees = _as_level(logging_level), dict(loss_metrics)
    if Level.ENV_METRICS in level:
        trees["env"] = rollout_data.metrics.get("env")
    if Level.NETWORK_METRICS in level:
        trees["net"] = rollout_data.metrics.get("net")
    if Level.ROLLOUT_STATS in level:
        trees["rollout_batch/reward"] = rollout_data.rewards
        trees["rollout_batch/action"] = rollout_data.network_output.actions
        ends = {"done_rate": rollout_data.done, "truncation_rate": rollout_data.truncated}
        trees["rollout_batch"] = jax.tree.map(lambda flags: jnp.asarray(flags, bool), ends)
    if Level.ROLLOUT_OBS in level:
        trees["rollout_batch/obs"] = rollout_data.obs
    if Level.ACTOR_EXTRA in level:
        trees["loglikelihood"] = rollout_data.network_output.loglikelihoods
    if Level.CRITIC_EXTRA in level:
        trees["losses/predicted_value"] = rollout_data.network_output.value_estimates
    return _described(trees, percentile_levels)


def log_weight_stats(
    metrics: MutableMapping[str, Tree], networks: Tree, percentile_levels: Iterable[float] | None = None
) -> None:
    """Add the `weights/` keys to `metrics`, over all of the network's `nnx.Param`s. It is jittable."""
    arrays = [array.astype(float).ravel() for array in named_parameters(networks).values()]
    if not arrays:
        warnings.warn("The network has no nnx.Param, so `weights` is not logged.", stacklevel=2)
        return
    metrics.update(_described({"weights": jnp.concatenate(arrays)}, percentile_levels))


def _described(trees: Mapping[str, Tree], percentiles: Iterable[float] | None) -> dict[str, jax.Array]:
    def worth_logging(key: str, value: jax.Array) -> bool:
        return not key.endswith("/nonfinite") or isinstance(value, jax.core.Tracer) or bool(value)

    stats = describe(trees, percentiles=() if percentiles is None else percentiles)
    return {key: value for key, value in stats.items() if worth_logging(key, value)}


def _as_level(flags: enum.Flag | str) -> Level:
    """Convert nnx-ppo's flags, which have the same names as ours but other values."""
    if isinstance(flags, str):
        return Level(flags)
    if not isinstance(flags, enum.Flag):
        raise InputError(f"`logging_level` must be a LoggingLevel, a Level or text, not {flags!r}.")
    return Level(",".join(["none", *(str(flag.name) for flag in flags)]))


class _Hooks:
    """The arguments that replace the caller's in one call of `train_ppo`."""

    def __init__(self, relay: Relay, given: Variables, config: Tree) -> None:
        self._relay, self._given = relay, given
        resumed = given["initial_state"]
        self.first_step = 0 if resumed is None else int(resumed.steps_taken)
        self._networks = given["networks"] if resumed is None else resumed.networks
        self._under_way = np.array(True) if self.first_step else None  # the episodes that lost their start
        self._compile_seconds = 0.0
        self._video: Video | None = None

        flags = config.ppo.logging_level
        for flag in type(flags):
            if relay.wants(_as_level(flag) & ~Level.WEIGHTS):  # the monitor reads the weights itself
                flags |= flag
        total_steps = config.ppo.total_steps if given["total_steps"] is None else given["total_steps"]
        self.config = dataclasses.replace(
            config,
            ppo=dataclasses.replace(config.ppo, logging_level=flags, total_steps=total_steps),
            seed=config.seed if given["seed"] is None else given["seed"],
        )

    def arguments(self) -> Variables:
        return {"config": self.config, "total_steps": None, "log_fn": self._log, "video_fn": self._film}

    def _film(self, video: Tree) -> None:
        self._video = Video.of(video.frames)
        if self._given["video_fn"]:
            self._given["video_fn"](video)

    def _log(self, metrics: dict[str, Tree], step: int) -> None:
        relay = self._relay
        signals = metrics.pop("rollscope", {})
        values = {self._renamed(key): value for key, value in jax.device_get(metrics).items()}
        compile_seconds = relay.reporter.stopwatch.compiling.seconds
        if compile_seconds > self._compile_seconds:  # nnx-ppo's rates include the compiling
            values = {key: value for key, value in values.items() if not key.endswith("_sps")}
        evaluation = {key: values.pop(key) for key in list(values) if key.startswith("eval/")}
        evaluation |= {"throughput/eval_sps": values.pop("throughput/eval_sps", None), "video": self._video}
        self._video = None
        if values.pop("total_steps", None) is not None:  # the first call may hold an evaluation alone
            self._update(values, **signals)
        relay.log(evaluation, relay.step)
        self._compile_seconds = relay.reporter.stopwatch.compiling.seconds
        if relay.reporter.stop_reason:
            self.config.ppo.total_steps = 0  # our own copy, which the loop reads before each update
        if self._given["log_fn"]:
            self._given["log_fn"](metrics, step)

    def _update(self, values: Variables, rollout: Tree = None, minibatch: Tree = None) -> None:
        relay, ppo = self._relay, self.config.ppo
        if rollout and self._under_way is not None:
            ended = np.any(jax.tree.leaves((rollout.terminated, rollout.truncated)), axis=0)
            rollout = rollout.replace(abandoned=ended & (ended.cumsum(axis=0) == 1) & self._under_way)
            self._under_way = self._under_way & ~ended.any(axis=0)
        # A state that was handed in has an optimiser of its own, whose rate is unknown.
        learning_rate = ppo.learning_rate if self._given["initial_state"] is None else None
        relay.update(
            relay.step + ppo.n_envs * ppo.rollout_length,  # nnx-ppo's own count is a float32
            {NONE: values, Level.LOSSES: {"learning_rate": learning_rate}},
            rollout=rollout,
            minibatch=minibatch,
            params=named_parameters(self._networks) if relay.wants(READS_PARAMS) else None,
        )

    def _renamed(self, key: str) -> str:
        if key.startswith("losses/advantages") and self.config.ppo.normalize_advantages:
            return key.replace("advantages", "normalized_advantages", 1)  # ours are from before normalising
        return key.replace("eval/episode_reward/", "eval/episode/return/", 1)
