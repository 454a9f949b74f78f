"""Check that a checkpoint fits a run, and restore the state that it holds."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import optax
from flax import nnx

from rollscope.callbacks.episodes.live import EpisodeCarry
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint, Meta
from rollscope.core.errors import InputError, warn_user
from rollscope.core.masking import masked
from rollscope.core.settings import flattened, layer_settings, plain
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import BaseEnv
from rollscope.ppo.algorithm import Network, Optimizer, TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.reducers.episodes import OpenEpisodes, with_open_episodes
from rollscope.reducers.tree import named_leaves

_FOR_ACTING = ("hidden_sizes", "conv_channels", "activation", "recurrent", "normalize_obs", "seeds")
_LEARNER = ("network", "optimizer")
_FIXED = ("num_envs", "rollout_length", "seed", "seeds", "sweep")
"""They define the steps and the runs that have been logged, so no resume can change them."""


def parts_of(env: BaseEnv, network: Network | None, optimizer: Optimizer | None) -> Meta:
    """Describe what a run has beside its `PPOConfig`, with secrets masked."""
    layers = layer_settings(nnx.iter_modules(network)) if isinstance(network, nnx.Module) else network
    numbers = optimizer if optimizer is None or callable(optimizer) else _hyperparameters(optimizer)
    return masked({"env_options": env.made_with, "network": layers, "optimizer": numbers})


def _hyperparameters(optimizer: optax.GradientTransformation) -> dict[str, object]:
    """Collect the numbers in a chain by name, since how optax nests its functions may change."""
    found: defaultdict[str, list[object]] = defaultdict(list)
    for path, value in flattened({"init": plain(optimizer.init), "update": plain(optimizer.update)}, "."):
        if not isinstance(value, str) and value not in (own := found[path.rpartition(".")[2]]):
            own.append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def check_settings(saved: Meta, now: Meta, config: PPOConfig, allowed: Collection[str]) -> None:
    """Refuse an end that the run has passed, and each change of a setting that is not `allowed`."""
    changed = _changes(saved, now, _settings(now).keys() - {"total_steps", *_LEARNER})
    if any(name in changed for name in _FIXED):
        refuse(list(changed.values()))
    refuse_undeclared(changed, allowed)
    if config.num_updates < saved["updates"]:
        step = saved["updates"] * config.steps_per_update
        raise InputError(f"total_steps is {config.total_steps:,}, but the run is at step {step:,} already.")


def check_learner(checkpoint: Checkpoint, shapes: TrainState, now: Meta, allowed: Collection[str]) -> None:
    """Refuse a network or an optimiser whose arrays do not fit, or whose settings differ undeclared."""
    refuse(checkpoint.misfits(shapes, "train"))
    refuse_undeclared(_changes(checkpoint.meta, now, _LEARNER), allowed)


def check_for_acting(saved: Meta, now: Meta) -> None:
    """Refuse a network that would read the stored weights in another way."""
    refuse(list(_changes(saved, now, _FOR_ACTING).values()))


def env_changes(saved: Meta, now: Meta) -> int:
    """Count the resumes that changed the env, this one included. Only scores from one env compare."""
    return saved.get("env_changes", 0) + bool(_changes(saved, now, ("env", "env_options")))


def _settings(meta: Meta) -> Meta:
    """Return a run's settings by name. One of PPO's that is newer than a checkpoint had its default."""
    config = PPOConfig().model_dump(mode="json") | meta["config"]
    return {"env": meta["env"], **config, "sweep": meta.get("sweep", []), **meta.get("parts", {})}


def _changes(saved: Meta, now: Meta, names: Collection[str]) -> dict[str, str]:
    """Compare the named settings, as far as the checkpoint holds them."""
    before, after = _settings(saved), _settings(now)
    shared = [name for name in after if name in names and name in before]
    return differences({name: before[name] for name in shared}, {name: after[name] for name in shared})


def differences(saved: Meta, now: Meta) -> dict[str, str]:
    """Describe each difference between two sets of nested settings, by its path."""
    before, after = ({path: v for path, v in flattened(each, ".") if v != {}} for each in (saved, now))

    def shown(values: Meta, path: str) -> str:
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


def refuse(reasons: list[str], advice: str = "") -> None:
    if reasons:
        more = f"; and {len(reasons) - 6} more" if len(reasons) > 6 else ""
        raise InputError(f"The checkpoint does not fit this run: {'; '.join(reasons[:6])}{more}.{advice}")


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
            warn_user(f"The checkpoint has no fitting state for {name}, which starts afresh.")
            own[name] = with_open_episodes(template, OpenEpisodes.of_unknown_start)
        else:
            own[name] = checkpoint.filled(template, prefix)
            unused -= set(checkpoint.names_under(prefix))
    if unused:
        warn_user(f"The checkpoint holds arrays that this run does not use: {', '.join(sorted(unused))}.")
    saved = checkpoint.filled(state, "train")
    metrics = metrics.replace(carry=checkpoint.filled(carry, "monitor").replace(callbacks=own))
    if envs_on_host:
        return saved.replace(position=state.position), metrics.after_reset()
    return saved, metrics


def _with_later_metrics(
    checkpoint: Checkpoint, carry: EpisodeCarry, prefix: str, envs_on_host: bool
) -> Checkpoint:
    """Add empty arrays for the episode metrics that the env has gained since the checkpoint."""

    def fresh(part: str) -> dict[str, np.ndarray]:
        leaves = named_leaves(getattr(carry, part), f"{prefix}/{part}")
        is_stored = checkpoint.names_under(f"{prefix}/{part}")
        return {name: np.asarray(leaf) for name, leaf in leaves.items() if is_stored}

    reopened = fresh("open") if envs_on_host else {}  # they start new episodes anyway
    return replace(checkpoint, arrays=fresh("recent") | checkpoint.arrays | reopened)
