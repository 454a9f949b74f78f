"""Whether a checkpoint fits a run, and the state that it gives."""

import warnings
from dataclasses import replace

import numpy as np

from rollscope.callbacks.episodes.live import EpisodeCarry
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint
from rollscope.core.errors import InputError
from rollscope.core.traced.state import Growing, MonitorState
from rollscope.ppo.algorithm import TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.sweep import Sweep
from rollscope.reducers.episodes import OpenEpisodes, with_open_episodes
from rollscope.reducers.tree import named_leaves

FOR_TRAINING = ("env", "sweep", *(name for name in PPOConfig.model_fields if name != "total_steps"))
FOR_ACTING = ("hidden_sizes", "conv_channels", "activation", "recurrent", "normalize_obs", "seeds")


def check_settings(
    checkpoint: Checkpoint, env_name: str, config: PPOConfig, sweep: Sweep, names: tuple[str, ...]
) -> None:
    """These settings must be unchanged. One that is newer than the checkpoint had its default."""
    saved = {
        **PPOConfig().model_dump(mode="json"),
        **checkpoint.meta["config"],
        "env": checkpoint.meta["env"],
        "sweep": list(map(tuple, checkpoint.meta.get("sweep", ()))),
    }
    now = {**config.model_dump(mode="json"), "env": env_name, "sweep": list(sweep.items())}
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
    """The fresh state, overwritten. Callbacks may have changed: those that do not fit start afresh.

    Every stored array is restored, or named in a warning or a refusal.
    """
    carry, own = metrics.carry.replace(callbacks={}), {}
    refuse(checkpoint.without("monitor/callbacks").misfits(carry, "monitor"))
    unused = checkpoint.without("train").arrays.keys() - named_leaves(carry, "monitor")
    for name, template in metrics.carry.callbacks.items():
        prefix = f"monitor/callbacks/{name}"
        stored = {
            path.removeprefix(f"{prefix}/"): checkpoint.arrays[path]
            for path in checkpoint.names_under(prefix)
        }
        if isinstance(template, Growing) and (fitting := template.fitting(stored)):
            own[name] = Growing(template | checkpoint.filled({key: template[key] for key in fitting}, prefix))
            unused -= {f"{prefix}/{key}" for key in fitting}
            continue
        if isinstance(template, EpisodeCarry):
            checkpoint = _with_later_rings(checkpoint, template, prefix)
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


def _with_later_rings(checkpoint: Checkpoint, carry: EpisodeCarry, prefix: str) -> Checkpoint:
    """An env may give more of an episode than when the checkpoint was made. Those windows start empty."""
    if not checkpoint.names_under(f"{prefix}/recent"):
        return checkpoint
    empty = {name: np.asarray(leaf) for name, leaf in named_leaves(carry.recent, f"{prefix}/recent").items()}
    return replace(checkpoint, arrays=empty | dict(checkpoint.arrays))
