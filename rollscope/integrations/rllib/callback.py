"""Reads RLlib's results on the driver. Importing this imports Ray."""

import math
import numbers
from collections.abc import Mapping

from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.typing import ResultDict

from rollscope.callbacks.episodes.finished import Episode, summarize_episodes
from rollscope.core.levels import Level
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.rllib.runner import EPISODES_KEY
from rollscope.integrations.shared.relay import READS_PARAMS, Relay
from rollscope.reducers.tree import join, named_leaves

_STEPS = ("env_runners", "num_env_steps_sampled_lifetime")
_LOSSES = {
    "policy_loss": "losses/actor",
    "mean_pi_loss": "losses/actor",
    "vf_loss": "losses/critic",
    "mean_vf_loss": "losses/critic",
    "qf_loss": "losses/critic",
}


def settings_of(config: AlgorithmConfig) -> dict[str, object]:
    """Return the hyperparameters, with those of the network and the env."""
    settings = config.to_dict() | {
        "model_config": config.model_config,
        "rl_module_spec": config._rl_module_spec,
    }
    settings["env_options"] = settings.pop("env_config")
    del settings["model"]  # the old API stack's, which is refused
    public = {key: value for key, value in settings.items() if not (key.startswith("_") or value is None)}
    return {"algorithm": getattr(config.algo_class, "__name__", None), **public}


class ResultCallback(RLlibCallback):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay = relay

    def on_train_result(self, *, algorithm: Algorithm, result: ResultDict, **_: object) -> None:
        relay, runners = self._relay, result.get("env_runners", {})
        episodes = _take_episodes(runners)
        _take_episodes(result.get("evaluation", {}).get("env_runners", {}))  # logged when it ended
        # RLlib fills a window that is still empty with NaN.
        filled = {key: value for key, value in _numbers(runners, "env_runners").items() if value == value}
        weights = algorithm.learner_group.get_weights() if relay.wants(READS_PARAMS) else None
        relay.update(
            int(result[_STEPS[-1]]),
            {**_learner_values(result.get("learners", {})), Level.ENV_METRICS: filled},
            episodes=episodes,
            params=weights and named_parameters(weights),
        )
        if relay.reporter.stop_reason:
            result["done"] = True

    def on_evaluate_end(
        self, *, metrics_logger: MetricsLogger, evaluation_metrics: ResultDict, **_: object
    ) -> None:
        metrics = self._relay.metrics
        episodes = _take_episodes(evaluation_metrics.get("env_runners", {}))
        summary = summarize_episodes(episodes, percentiles=metrics.percentiles, histograms=metrics.histograms)
        values = {f"eval/{key}": value for key, value in summary.items() if key != "episode/total"}
        self._relay.log(values, int(metrics_logger.peek(_STEPS, default=0)))


def _take_episodes(runners: ResultDict) -> list[Episode]:
    """Take the episodes out of the result, so that they do not fill RLlib's own logs."""
    found = runners.pop(EPISODES_KEY, None)
    if isinstance(found, Mapping):  # Ray unwraps a list of one
        found = [found]
    return [Episode(**fields) for fields in found] if isinstance(found, list) else []


def _numbers(tree: ResultDict, prefix: str = "") -> dict[str, float]:
    leaves = named_leaves(tree, prefix, is_leaf=lambda node: not isinstance(node, Mapping))
    return {key: float(leaf) for key, leaf in leaves.items() if isinstance(leaf, numbers.Real)}


def _learner_values(learners: ResultDict) -> dict[Level, dict[str, float]]:
    losses, entropies = {}, {}
    for module, tree in learners.items():
        stats = _numbers(tree)
        # A module that was not trained in this iteration has only placeholders.
        if module == "__all_modules__" or not stats.get("num_module_steps_trained", math.nan) > 0:
            continue
        own = "" if module == "default_policy" else str(module)
        sums = {"vf_loss"} if "mean_vf_loss" in stats else set()  # as in IMPALA
        for name in (_LOSSES.keys() & stats.keys()) - sums:
            losses[join(_LOSSES[name], own, "mean")] = stats.pop(name)
        if "default_optimizer_learning_rate" in stats:
            losses[join("learning_rate", own)] = stats.pop("default_optimizer_learning_rate")
        if "entropy" in stats:
            entropies[join("policy/entropy", own, "mean")] = entropy = stats.pop("entropy")
            if "curr_entropy_coeff" in stats:
                losses[join("losses/regularization", own, "mean")] = -stats["curr_entropy_coeff"] * entropy
        losses.update({f"learners/{module}/{name}": value for name, value in stats.items()})
    return {Level.LOSSES: losses, Level.ACTOR_EXTRA: entropies}
