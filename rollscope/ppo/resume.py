"""Check that a checkpoint fits a run, and restore the state that it holds."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import optax
from flax import nnx

from rollscope.callbacks.episodes.live import EpisodeCarry
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint
from rollscope.core.errors import InputError
from rollscope.core.masking import masked
from rollscope.core.settings import flattened, layer_settings, plain
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import BaseEnv, options_of
from rollscope.ppo.algorithm import Network, Optimizer, TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.reducers.episodes import OpenEpisodes, with_open_episodes
from rollscope.reducers.tree import named_leaves

Settings = Mapping[str, Any]

_FOR_ACTING = ("hidden_sizes", "conv_channels", "activation", "recurrent", "normalize_obs", "seeds")
_LEARNER = ("network", "optimizer")
_FIXED = ("num_envs", "rollout_length", "seed", "seeds", "sweep")
"""They define the steps and the runs that have been logged, so no resume can change them."""


def parts_of(env: BaseEnv, network: Network | None, optimizer: Optimizer | None) -> dict[str, object]:
    """Describe what a run has beside its `PPOConfig`, with secrets masked."""
    return masked(
        {
            "env_options": options_of(env),
            "network": layer_settings(nnx.iter_modules(network))
            if isinstance(network, nnx.Module)
            else network,
            "optimizer": optimizer
            if optimizer is None or callable(optimizer)
            else _hyperparameters(optimizer),
        }
    )


def _hyperparameters(optimizer: optax.GradientTransformation) -> dict[str, object]:
    """Collect the numbers in a chain by name, since how optax nests its functions may change."""
    found: defaultdict[str, list[object]] = defaultdict(list)
    for path, value in flattened({"init": plain(optimizer.init), "update": plain(optimizer.update)}, "."):
        if not isinstance(value, str) and value not in (own := found[path.rpartition(".")[2]]):
            own.append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def check_for_training(checkpoint: Checkpoint, now: Settings, allowed: Collection[str]) -> None:
    """Refuse each change of a setting but those that are `allowed`."""
    compared = {name: now[name] for name in now if name not in ("total_steps", *_LEARNER)}
    changed = changes(_settings_of(checkpoint), compared)
    if any(name in changed for name in _FIXED):
        refuse(list(changed.values()))
    refuse_undeclared(changed, allowed)


def check_total_steps(checkpoint: Checkpoint, config: PPOConfig) -> None:
    """Refuse an end that the run has passed."""
    if config.num_updates < (updates := checkpoint.meta["updates"]):
        step = updates * config.steps_per_update
        raise InputError(f"total_steps is {config.total_steps:,}, but the run is at step {step:,} already.")


def check_learner(
    checkpoint: Checkpoint, shapes: TrainState, now: Settings, allowed: Collection[str]
) -> None:
    """Refuse a network or an optimiser whose arrays do not fit, or whose settings differ undeclared."""
    refuse(checkpoint.misfits(shapes, "train"))
    refuse_undeclared(changes(_settings_of(checkpoint), {name: now[name] for name in _LEARNER}), allowed)


def check_for_acting(checkpoint: Checkpoint, now: Settings) -> None:
    """Refuse a network that would read the stored weights in another way."""
    refuse(list(changes(_settings_of(checkpoint), {name: now[name] for name in _FOR_ACTING}).values()))


def env_changes(checkpoint: Checkpoint, now: Settings) -> int:
    """Count the resumes that changed the env, this one included. Only scores from one env compare."""
    is_changed = changes(_settings_of(checkpoint), {name: now[name] for name in ("env", "env_options")})
    return checkpoint.meta.get("env_changes", 0) + bool(is_changed)


def changes(saved: Settings, now: Settings) -> dict[str, str]:
    """Describe, by its path, each difference in the settings that both have."""
    before, after = (
        {
            path: value
            for path, value in flattened({name: each[name] for name in now if name in saved}, ".")
            if value != {}
        }
        for each in (saved, now)
    )

    def shown(values: Settings, path: str) -> str:
        return repr(values[path]) if path in values else "not set"

    return {
        path: f"{path} was {shown(before, path)} and is now {shown(after, path)}"
        for path in after | before
        if before.get(path, ...) != after.get(path, ...)
    }


def refuse_undeclared(changed: Mapping[str, str], allowed: Collection[str]) -> None:
    """Refuse the changes that no name allows. `g` and `env_options` both allow `env_options.g`."""
    paths = [path for path in changed if not any(f".{name}." in f".{path}." for name in allowed)]
    names = list(dict.fromkeys(path.removeprefix("env_options.").partition(".")[0] for path in paths))
    flags = " ".join(f"--allow-change {name}" for name in names)
    refuse([changed[path] for path in paths], f" If that is meant, give {flags}, or allow_changes={names}.")


def _settings_of(checkpoint: Checkpoint) -> Settings:
    """Return the stored settings. One of PPO's that is newer than the checkpoint had its default."""
    meta = checkpoint.meta
    sweep = [list(pair) for pair in meta.get("sweep", ())]
    return {
        **PPOConfig().model_dump(mode="json"),
        **meta["config"],
        "env": meta["env"],
        "sweep": sweep,
        **meta.get("parts", {}),
    }


def refuse(differences: list[str], advice: str = "") -> None:
    if differences:
        more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
        raise InputError(f"The checkpoint does not fit this run: {'; '.join(differences[:6])}{more}.{advice}")


def restored(
    checkpoint: Checkpoint, state: TrainState, metrics: MonitorState, envs_on_host: bool
) -> tuple[TrainState, MonitorState]:
    """Fill a fresh state from the checkpoint. Callbacks whose arrays do not fit start afresh.

    Every stored array is restored, or named in a warning or a refusal.
    """
    carry, own = metrics.carry.replace(callbacks={}), {}
    refuse(checkpoint.without("monitor/callbacks").misfits(carry, "monitor"))
    unused = checkpoint.without("train").arrays.keys() - named_leaves(carry, "monitor")
    for name, template in metrics.carry.callbacks.items():
        prefix = f"monitor/callbacks/{name}"
        if isinstance(template, EpisodeCarry):
            checkpoint = _with_later_metrics(checkpoint, template, prefix, envs_on_host)
        if checkpoint.misfits(template, prefix):
            warnings.warn(
                f"The checkpoint has no fitting state for {name}, which starts afresh.", stacklevel=1
            )
            own[name] = with_open_episodes(template, OpenEpisodes.of_unknown_start)
        else:
            own[name] = checkpoint.filled(template, prefix)
            unused -= set(checkpoint.names_under(prefix))
    if unused:
        warnings.warn(
            f"The checkpoint holds arrays that this run does not use: {', '.join(sorted(unused))}.",
            stacklevel=1,
        )
    saved = checkpoint.filled(state, "train")
    metrics = metrics.replace(carry=checkpoint.filled(carry, "monitor").replace(callbacks=own))
    if envs_on_host:
        return saved.replace(position=state.position), metrics.after_reset()
    return saved, metrics


def _with_later_metrics(
    checkpoint: Checkpoint, carry: EpisodeCarry, prefix: str, envs_on_host: bool
) -> Checkpoint:
    """Make room for what an env gives of an episode now, and did not when the checkpoint was made."""

    def fresh(part: str) -> dict[str, np.ndarray]:
        leaves = named_leaves(getattr(carry, part), f"{prefix}/{part}")
        is_stored = checkpoint.names_under(f"{prefix}/{part}")
        return {name: np.asarray(leaf) for name, leaf in leaves.items() if is_stored}

    # Envs on the host start new episodes anyway.
    return replace(
        checkpoint, arrays={**fresh("recent"), **checkpoint.arrays, **(fresh("open") if envs_on_host else {})}
    )
