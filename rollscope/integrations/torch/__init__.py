"""A PyTorch loop of your own: `watch` gives a scope that the loop tells of its steps and updates."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from rollscope.core.errors import require
from rollscope.core.levels import BASIC
from rollscope.core.logger import Logger
from rollscope.diagnosis.alarms import AlarmName
from rollscope.integrations.shared.relay import Metrics, Relay

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from rollscope.integrations.torch.scope import Scope

__all__ = ["watch"]


def watch(
    model: "Module | Mapping[str, Module]",
    optimizer: "Optimizer | Iterable[Optimizer]",
    loggers: Iterable[Logger],
    level: Metrics = BASIC,
    *,
    config: object = None,
    total_steps: int | None = None,
    autoreset: Literal["same_step", "next_step"] | None = None,
) -> "Scope":
    """Start a run, and give its scope: `with watch(agent, optimizer, loggers, ALL) as scope:`.

    Args:
        model: The module that is trained, or several by name.
        optimizer: Its optimiser, or several.
        level: A `Level`, text such as `"losses,weights"`, or a `MetricsCallback`.
        config: Hyperparameters for the trackers: a dict, or a config object such as CleanRL's `args`.
        total_steps: For the progress bar, and for `report_every="auto"` to spread a short run's reports.
        autoreset: `"next_step"` if the step after an episode's end is a dummy, and `"same_step"` if it is
            real. By default, this is read from the steps themselves.
    """
    require("torch", extra="torch")
    from rollscope.integrations.torch.env_steps import EnvSteps
    from rollscope.integrations.torch.scope import Scope

    # A JAX loop that passes `truncated` means to bootstrap there, but `step` gets it from every loop.
    ignore: list[AlarmName] = ["time_limit_as_terminal"]
    relay, steps = Relay(loggers, level, None), EnvSteps(autoreset)
    return Scope(model, optimizer, relay, steps, config=config, total_steps=total_steps, ignore=ignore)
