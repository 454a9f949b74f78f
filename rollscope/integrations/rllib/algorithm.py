"""Builds an algorithm whose `train` also logs."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from rollscope.core.errors import InputError, require
from rollscope.core.levels import BASIC
from rollscope.core.logger import Logger
from rollscope.integrations.rllib.runner import send_episode
from rollscope.integrations.shared.coverage import RLLIB
from rollscope.integrations.shared.relay import Metrics, Relay

if TYPE_CHECKING:
    from ray.rllib.algorithms import Algorithm, AlgorithmConfig


def watch(
    config: "AlgorithmConfig", loggers: Iterable[Logger], metrics: Metrics = BASIC
) -> AbstractContextManager["Algorithm"]:
    """Build an algorithm whose `train` also logs: `with watch(config, loggers, ALL) as algorithm:`.

    Leaving the block stops the algorithm and closes the loggers. An alarm whose action is to stop sets
    `result["done"]`. The env runners must be able to import rollscope.

    Args:
        config: An `AlgorithmConfig` on RLlib's new API stack, which is the default. It is not changed.
        metrics: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
    """
    if not isinstance(config, require("ray.rllib.algorithms", extra="rllib").AlgorithmConfig):
        raise InputError(f"`watch` takes an AlgorithmConfig and builds it, not {type(config).__name__}.")
    if not config.enable_env_runner_and_connector_v2:
        raise InputError("`watch` needs RLlib's new API stack. With the old one, use `collect_metrics`.")
    return _built(config, Relay(loggers, metrics, RLLIB))


@contextmanager
def _built(config: "AlgorithmConfig", relay: Relay) -> Iterator["Algorithm"]:
    from ray.rllib.utils import force_list

    from rollscope.integrations.rllib.callback import ResultCallback, settings_of

    with relay.running(settings_of(config), finished_episodes=True):
        on_episode_end = [*force_list(config.callbacks_on_episode_end), send_episode]
        algorithm = config.copy(copy_frozen=False).callbacks(on_episode_end=on_episode_end).build_algo()
        try:
            # Not through the config, which is pickled for every worker and checkpoint.
            algorithm.callbacks.append(ResultCallback(relay))
            yield algorithm
        finally:
            algorithm.stop()
