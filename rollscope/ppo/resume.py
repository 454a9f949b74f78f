"""Whether a checkpoint fits a run, and the state that it gives."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rollscope.callbacks.checkpoint_store import Checkpoint
from rollscope.core.errors import InputError
from rollscope.core.state import MonitorState
from rollscope.ppo.algorithm import TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.reducers.episodes import OpenEpisodes

FOR_TRAINING = ("env", *(name for name in PPOConfig.model_fields if name != "total_steps"))
FOR_ACTING = ("hidden_sizes", "activation", "recurrent", "normalize_obs", "seeds")


def check_settings(checkpoint: Checkpoint, env_name: str, config: PPOConfig, names: tuple[str, ...]) -> None:
    """These settings must be unchanged. One that is newer than the checkpoint had its default."""
    saved = {
        **PPOConfig().model_dump(mode="json"),
        **checkpoint.meta["config"],
        "env": checkpoint.meta["env"],
    }
    now = {**config.model_dump(mode="json"), "env": env_name}
    refuse(
        [f"{name} was {saved[name]!r} and is now {now[name]!r}" for name in names if saved[name] != now[name]]
    )


def refuse(differences: list[str]) -> None:
    if differences:
        more = f"; and {len(differences) - 6} more" if len(differences) > 6 else ""
        raise InputError(f"The checkpoint does not fit this run: {'; '.join(differences[:6])}{more}.")


def restored(
    checkpoint: Checkpoint, state: TrainState, metrics: MonitorState, envs_on_host: bool
) -> tuple[TrainState, MonitorState]:
    """The fresh state, overwritten. Callbacks may have changed: those that do not fit start afresh."""
    saved, fresh = checkpoint.filled(state, "train"), metrics.carry
    carry = checkpoint.filled(fresh.replace(callbacks={}), "monitor")
    own = {}
    for name, template in fresh.callbacks.items():
        if not checkpoint.misfits(template, f"monitor/callbacks/{name}"):
            own[name] = checkpoint.filled(template, f"monitor/callbacks/{name}")
        else:
            warnings.warn(
                f"The checkpoint has no fitting state for {name}, which starts afresh.", stacklevel=1
            )
            own[name] = _with_open_episodes(template, OpenEpisodes.of_unknown_start)
    if envs_on_host:  # they were reset, so their open episodes are gone
        saved = saved.replace(position=state.position)
        own = _with_open_episodes(own, lambda episodes: jax.tree.map(jnp.zeros_like, episodes))
    return saved, metrics.replace(carry=carry.replace(callbacks=own))


def _with_open_episodes(tree: Any, change: Callable[[OpenEpisodes], OpenEpisodes]) -> Any:
    def is_open(node: Any) -> bool:
        return isinstance(node, OpenEpisodes)

    return jax.tree.map(lambda node: change(node) if is_open(node) else node, tree, is_leaf=is_open)
