"""Stable-Baselines3 and SBX: `watch` for a model's `learn`."""

import functools
from collections.abc import Callable, Iterable
from contextlib import closing

from rollscope.core.errors import InputError, require
from rollscope.core.levels import BASIC
from rollscope.core.logger import Logger
from rollscope.integrations.shared.calls import Arguments, Result, resolved
from rollscope.integrations.shared.relay import Metrics, Relay

__all__ = ["watch"]


def watch(
    learn: Callable[Arguments, Result], loggers: Iterable[Logger], metrics: Metrics = BASIC
) -> Callable[Arguments, Result]:
    """Give the same `model.learn`, which also logs: `watch(model.learn, loggers, ALL)(100_000)`.

    Your own callbacks still run. Calling it again with `reset_num_timesteps=False` continues the run.

    Args:
        metrics: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
    """
    base = require("stable_baselines3.common.base_class", extra="sb3").BaseAlgorithm
    from rollscope.integrations.sb3.callback import UpdateCallback, with_callback
    from rollscope.integrations.sb3.model import coverage_of, train_states
    from rollscope.integrations.sb3.settings import settings_of
    from rollscope.integrations.torch.worker import keep_jax_off_the_gpu

    model = getattr(learn, "__self__", None)
    if model is None or not isinstance(model, base) or learn != model.learn:
        raise InputError(f"`watch` takes `model.learn` of Stable-Baselines3 or SBX, not {learn!r}.")
    relay = Relay(loggers, metrics, coverage_of(model))
    if not train_states(model):
        relay.device = keep_jax_off_the_gpu()

    @functools.wraps(learn)
    def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        function, given = resolved(learn, args, kwargs)
        step = 0 if given["reset_num_timesteps"] else model.num_timesteps
        total_steps = step + int(given["total_timesteps"])
        with (
            relay.running(settings_of(model), total_steps=total_steps, step=step, finished_episodes=True),
            closing(UpdateCallback(relay)) as callback,
        ):
            return function(**given | {"callback": with_callback(callback, given["callback"])})

    return watched
