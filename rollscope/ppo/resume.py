"""Whether a checkpoint fits a run, and the state that it gives."""

import warnings

from rollscope.callbacks.checkpoint_store import Checkpoint
from rollscope.core.errors import InputError
from rollscope.core.state import MonitorState
from rollscope.ppo.algorithm import TrainState
from rollscope.ppo.config import PPOConfig


def check_settings(checkpoint: Checkpoint, env_name: str, config: PPOConfig) -> None:
    """Only `total_steps` may change. A setting that is newer than the checkpoint had its default."""
    defaults = PPOConfig().model_dump(mode="json")
    saved = {**defaults, **checkpoint.meta["config"], "env": checkpoint.meta["env"], "total_steps": None}
    now = {**config.model_dump(mode="json"), "env": env_name, "total_steps": None}
    refuse(
        [
            f"{name} was {saved[name]!r} and is now {value!r}"
            for name, value in now.items()
            if saved[name] != value
        ]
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
    own = dict(fresh.callbacks)
    for name, template in fresh.callbacks.items():
        if not checkpoint.misfits(template, f"monitor/callbacks/{name}"):
            own[name] = checkpoint.filled(template, f"monitor/callbacks/{name}")
        else:
            warnings.warn(
                f"The checkpoint has no fitting state for {name}, which starts afresh.", stacklevel=1
            )
        if envs_on_host and hasattr(
            template, "open"
        ):  # those envs were reset, so their open episodes are gone
            own[name] = own[name].replace(open=template.open)
    if envs_on_host:
        saved = saved.replace(position=state.position)
    return saved, metrics.replace(carry=carry.replace(callbacks=own))
