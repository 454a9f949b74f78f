"""The fields of a `Rollout`, read from a loop's own stacked transitions."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from rollscope.core.errors import InputError, checked_count, warn_user
from rollscope.reducers.tree import Tree, named_arrays

_USUAL_NAMES = {
    "reward": ("reward", "rewards"),
    "obs": ("obs", "observation", "observations"),
    "action": ("action", "actions"),
    "log_prob": ("log_prob", "log_probs", "logprob", "logprobs"),
    "value": ("value", "values"),
    "advantage": ("advantage", "advantages"),
    "value_target": ("value_target", "value_targets"),
}
_TERMINATED, _TRUNCATED = ("terminated", "termination"), ("truncated", "truncation")
# Recurrent loops keep the flag of the step before in `done`, so a wrapper's own flag comes first.
_ENDED = ("returned_episode", "is_terminal_step", "global_done", "done", "dones")
_SCORE = ("returned_episode_returns", "episode_return")
_BOOKKEEPING = (
    *(*_TERMINATED, *_TRUNCATED, *_ENDED, *_SCORE),
    *("returned_episode_lengths", "episode_length", "timestep", "discount", "final_observation"),
)
_OF_THE_ENV = ("task_id", "abandoned", "is_success")


def fields_of(
    transition: object, agents: int | Sequence[str] | None, given: Mapping[str, Tree]
) -> dict[str, Tree]:
    """Find the fields of a `Rollout` in a transition, as `Rollout.of` describes."""
    own = _entries(transition)
    info = own.get("info", own.get("infos"))
    info = dict(info) if isinstance(info, Mapping) else {}
    fields = {field: _first(own, names) for field, names in _USUAL_NAMES.items()} | dict(given)
    if fields["reward"] is None:
        raise InputError(f"The transition has no `reward` among {', '.join(own)}. Pass reward=...")
    if agents is not None:
        info = _without_flat_entries(info, fields["reward"], warn="episode_return" not in given)

    flags = info | own
    fields.setdefault("truncated", _first(flags, _TRUNCATED))
    if "terminated" not in given:
        fields["terminated"] = _terminated(flags, fields["truncated"])
    fields.setdefault("episode_return", _first(info, _SCORE))
    fields.setdefault("env_metrics", {name: info[name] for name in info if name not in _BOOKKEEPING} or None)
    return fields if agents is None else _by_agent(fields, agents)


def _entries(transition: object) -> dict[str, Tree]:
    if isinstance(transition, Mapping):
        return dict(transition)
    if hasattr(transition, "_asdict"):
        return dict(transition._asdict())
    if dataclasses.is_dataclass(transition):
        return {field.name: getattr(transition, field.name) for field in dataclasses.fields(transition)}
    raise InputError(
        f"A transition must be a named tuple, dataclass or dict, not {type(transition).__name__}."
    )


def _first(entries: Mapping[str, Tree], names: Sequence[str]) -> Tree:
    return next((entries[name] for name in names if entries.get(name) is not None), None)


def _terminated(flags: Mapping[str, Tree], truncated: Tree) -> Tree:
    terminated, ended = _first(flags, _TERMINATED), _first(flags, _ENDED)
    if terminated is not None and (truncated is not None or ended is None):
        return terminated
    if ended is None:
        raise InputError(f"The transition has no `done` among {', '.join(flags)}. Pass terminated=...")
    if truncated is None:
        return ended

    def without_time_limits(ended: jax.Array, truncated: jax.Array) -> jax.Array:
        first, second = jnp.broadcast_arrays(ended.T, truncated.T)  # one of them may go by agent
        return (first.astype(bool) & ~second.astype(bool)).T

    return jax.tree.map(without_time_limits, ended, truncated)


def _without_flat_entries(info: Mapping[str, Tree], reward: Tree, *, warn: bool) -> dict[str, Tree]:
    """Drop flat entries of `info`. JaxMARL's baselines flatten it by env and all else by agent."""
    actors = {leaf.shape[1:2] for leaf in jax.tree.leaves(reward)}
    flat = [name for name in info if any(leaf.shape[1:2] in actors for leaf in jax.tree.leaves(info[name]))]
    if warn and (scores := [name for name in flat if name in _SCORE]):
        warn_user(
            f"info[{scores[0]!r}] is flat, and its order of agents and envs is unknown, so episode/return is "
            "the sum of `reward`. Pass episode_return= shaped [time, env, agent], or None to agree."
        )
    return {name: value for name, value in info.items() if name not in flat}


def _by_agent(fields: Mapping[str, Tree], agents: int | Sequence[str]) -> dict[str, Tree]:
    """Split arrays that are `[time, agent × env, ...]` or `[time, env, agent, ...]` into dicts by agent."""
    if isinstance(agents, Sequence):
        names = list(map(str, agents))
    else:
        names = [f"agent_{index}" for index in range(checked_count("agents", agents))]
    shape = next(iter(named_arrays(fields["reward"]).values())).shape
    if len(shape) < 2 or not 0 < len(set(names)) == len(names) or shape[1] % len(names):
        raise InputError(
            f"`reward` must be [time, agent × env] for the distinct agents {names}, but it is {shape}."
        )
    envs = shape[1] // len(names)

    def share(leaf: jax.Array, agent: int) -> jax.Array:
        return leaf[:, agent * envs : (agent + 1) * envs] if leaf.shape[1] == shape[1] else leaf[:, :, agent]

    def split(field: str, tree: Tree) -> Tree:
        shapes = [leaf.shape[1:3] for leaf in jax.tree.leaves(tree)]
        flat = shapes and all(each[:1] == shape[1:2] for each in shapes)
        if not flat and (field != "episode_return" or shapes != [(envs, len(names))]):
            return tree
        if field in _OF_THE_ENV:
            return share(tree, 0)
        return {
            name: jax.tree.map(lambda leaf, agent=agent: share(leaf, agent), tree)
            for agent, name in enumerate(names)
        }

    return {field: split(field, tree) for field, tree in fields.items()}
