"""Several settings of PPO that train side by side under `vmap`."""

import itertools
from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from rollscope.core.errors import InputError
from rollscope.ppo.config import PPOConfig

SWEEPABLE = (
    "learning_rate",
    "max_grad_norm",
    "gamma",
    "gae_lambda",
    "clip_range",
    "entropy_weight",
    "critic_weight",
)
"""The settings that change no shape and no branch."""

Sweep = dict[str, list[float]]


def checked_sweep(sweep: Mapping[str, Iterable[float | str]], config: PPOConfig) -> Sweep:
    if not isinstance(sweep, Mapping):
        raise InputError(f"`sweep` must be a dict such as {{'learning_rate': [1e-4, 1e-3]}}, not {sweep!r}.")
    checked = {}
    for name, values in sweep.items():
        if name not in SWEEPABLE:
            raise InputError(f"{name!r} cannot be swept in one program. Choose from: {', '.join(SWEEPABLE)}.")
        listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        checked[name] = [_checked_value(name, value, config) for value in listed]
        if not listed or len(set(checked[name])) < len(listed):
            raise InputError(f"The sweep over {name} needs a list of distinct values, not {listed}.")
    return checked


def runs_of(config: PPOConfig, sweep: Sweep) -> list[dict[str, float]]:
    """List every combination of the swept values, with each seed."""
    seeds = range(config.seed, config.seed + config.seeds)
    combinations = itertools.product(*sweep.values(), seeds)
    return [dict(zip((*sweep, "seed"), values, strict=True)) for values in combinations]


def _checked_value(name: str, value: object, config: PPOConfig) -> float:
    try:
        # As text, a float32 is the number that was written.
        return float(getattr(PPOConfig.model_validate({**config.model_dump(), name: str(value)}), name))
    except ValidationError as error:
        raise InputError(f"The sweep has {name}={value}: {error.errors()[0]['msg'].lower()}.") from None
