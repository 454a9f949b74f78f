"""RSL-RL, the trainer of Isaac Lab and mjlab: `watch` for a runner's `learn`."""

import functools
from collections.abc import Callable, Iterable

from rollscope.core.errors import InputError, require
from rollscope.core.levels import BASIC
from rollscope.core.logger import Logger
from rollscope.integrations.shared.calls import Arguments, resolved
from rollscope.integrations.shared.coverage import RSL_RL
from rollscope.integrations.shared.relay import Metrics, Relay

__all__ = ["watch"]


def watch(
    learn: Callable[Arguments, None], loggers: Iterable[Logger], metrics: Metrics = BASIC
) -> Callable[Arguments, None]:
    """Give the same `runner.learn`, which also logs: `watch(runner.learn, loggers, ALL)(1500)`.

    Calling it again continues the run.

    Args:
        metrics: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
    """
    ppo = require("rsl_rl.algorithms", extra="rsl-rl").PPO
    from rollscope.integrations.rsl_rl.hooks import watching

    runner = getattr(learn, "__self__", None)
    if not isinstance(getattr(runner, "alg", None), ppo) or learn != getattr(runner, "learn", None):
        raise InputError(f"`watch` takes `runner.learn` of an RSL-RL runner that trains PPO, not {learn!r}.")
    relay = Relay(loggers, metrics, RSL_RL)

    @functools.wraps(learn)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        with watching(runner, relay, resolved(learn, args, kwargs)[1]["num_learning_iterations"]):
            learn(*args, **kwargs)

    return watched
