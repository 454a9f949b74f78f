"""nnx-ppo: `watch` for its `train_ppo`, and its two metrics functions with rollscope's statistics."""

import enum
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping

import jax
import jax.numpy as jnp
from flax import nnx

from rollscope.core.errors import InputError, require
from rollscope.core.levels import BASIC, Level
from rollscope.core.logger import Logger
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.shared.calls import Arguments, Result, check_parameters, resolved
from rollscope.integrations.shared.coverage import NNX_PPO
from rollscope.integrations.shared.relay import Metrics, Relay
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
    require("nnx_ppo.algorithms.ppo", extra="nnx-ppo")
    from rollscope.integrations.nnx_ppo.hooks import Hooks

    check_parameters(train, ("env", "networks", "config", "log_fn", "initial_state"), "nnx-ppo's train_ppo")
    relay = Relay(loggers, metrics, NNX_PPO)

    @functools.wraps(train)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        function, given = resolved(train, args, kwargs)
        with Hooks(relay, given).running() as changed:
            return function(**given | changed)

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
    metrics: MutableMapping[str, Tree], networks: nnx.Module, percentile_levels: Iterable[float] | None = None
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
