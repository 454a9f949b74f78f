"""Cuts a bounded sample from an update, for `diagnosis.stages` to replay on the host.

Every result is a flat dict of float arrays. With several agents, a key is `field@agent`. A field whose shape
leaves its meaning in doubt is left out, so that the stages which need it are not judged.
"""

import math
import statistics
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp

from rollscope.core.signals.minibatch import Minibatch
from rollscope.core.signals.rollout import WHOLE_ENV, Rollout, by_agent, time_and_envs
from rollscope.reducers.kernels import stacked
from rollscope.reducers.tree import Tree, mask_for, named_arrays

Arrays = dict[str, jax.Array]

_AGENTS = 4
"""Agents share the code that is replayed, so a few speak for all."""
_TRANSITIONS, _ROWS = 2048, 1024
_OBS_VALUES, _OBS_DIMENSIONS, _ACTION_DIMENSIONS = 30_720, 512, 8
_ROW_FIELDS = ("advantage", "log_ratio", "value", "value_target", "log_prob", "old_value")
_LOSS_NAMES = {
    "actor": ("actor", "policy", "pg_loss"),
    "critic": ("critic", "value", "v_loss", "vf_loss"),
    "regularization": ("regulari",),
    "total": ("total",),
}


def rollout_sample(rollout: Rollout) -> Arrays:
    """Keep the last steps of a few envs, as `[time, env]` arrays, and some means over the whole rollout.

    `obs` and `action` have a third axis, and `obs` may cover fewer steps and envs. Images are left out.
    """
    shape = time_and_envs(rollout)
    if 0 in shape:
        return {}
    guides = (_fitting(tree, shape) for tree in (rollout.value, rollout.log_prob, rollout.terminated))
    guide = {name: leaf for name, leaf in next(filter(None, guides), {}).items() if name != WHOLE_ENV}
    agents = [
        (name, index, leaf.shape[2]) if leaf.ndim > 2 and leaf.shape[2] > 1 else (name, 0, 0)
        for name, leaf in (guide or {"": jnp.zeros(shape)}).items()
        for index in range(leaf.shape[2] if leaf.ndim > 2 else 1)
    ][:_AGENTS]
    return _by_agent(
        {
            f"{name}[{index}]" if count else name: _columns(rollout, name, index, count, len(agents))
            for name, index, count in agents
        }
    )


def _columns(rollout: Rollout, name: str, index: int, count: int, agents: int) -> Arrays:
    """Sample the agent that has this name, or this index among `count` on the third axis."""
    shape = length, width = time_and_envs(rollout)
    envs = min(width, max(4, _TRANSITIONS // agents // length // 2 * 2))
    steps = min(length, _TRANSITIONS // agents // envs)

    def has_agent_axis(leaf: jax.Array, least_axes: int = 3) -> bool:
        return leaf.ndim >= least_axes and leaf.shape[2] == count

    def own(tree: Tree, least_axes: int = 3) -> list[jax.Array]:
        leaves = _own(_fitting(tree, shape), name).values()
        return [leaf[:, :, index] if has_agent_axis(leaf, least_axes) else leaf for leaf in leaves]

    def kept(leaves: Iterable[jax.Array]) -> jax.Array:
        return jnp.concatenate([_few_envs(leaf[-steps:], envs) for leaf in leaves], axis=-1, dtype=float)

    valid = by_agent(own(rollout.valid)).any(axis=-1) if own(rollout.valid) else None
    sample = {
        "time": jnp.arange(length - steps, length, dtype=float),
        "env": _few_envs(jnp.arange(width, dtype=float)[None], envs).ravel(),
    }
    if valid is not None:
        sample["valid"] = kept([valid])[..., 0]
    for field in ("terminated", "truncated"):
        if leaves := own(getattr(rollout, field)):
            sample[field] = kept(leaves).min(axis=-1)
    for field in ("reward", "log_prob"):
        if leaves := own(getattr(rollout, field)):
            sample[field] = kept(leaves).sum(axis=-1)
    whole = {
        field: leaves[0].reshape(shape).astype(float)
        for field in ("value", "value_target", "advantage")
        if _dimensions(leaves := own(getattr(rollout, field))) == 1
    }
    sample |= {field: kept([array])[..., 0] for field, array in whole.items()}
    if "value" in whole and "value_target" in whole:
        whole["gap"] = whole["value_target"] - whole["value"]
    whole.pop("value", None)
    sample |= _means(whole | {f"{field}²": array**2 for field, array in whole.items()}, valid)

    # A joint log-probability belongs to the whole action.
    log_probs = _own(_fitting(rollout.log_prob, shape), name).values()
    is_joint = count and log_probs and not any(map(has_agent_axis, log_probs))
    if action := list(_fitting(rollout.action, shape).values()) if is_joint else own(rollout.action):
        firsts = [leaf.reshape(*shape, -1)[..., :_ACTION_DIMENSIONS] for leaf in action]
        sample["action"] = kept(firsts)[..., :_ACTION_DIMENSIONS]
        sample["action_dimensions"] = jnp.asarray(_dimensions(action), float)
        sample["is_continuous"] = jnp.asarray(any(map(_is_floating, action)), float)
    if 0 < (dimensions := _dimensions(obs := own(rollout.obs, 4))) <= _OBS_DIMENSIONS:
        transitions = _OBS_VALUES // agents // dimensions
        sample["obs"] = kept(obs)[-transitions:, : max(1, transitions // steps)]
        sample["obs_is_floating"] = jnp.asarray(all(map(_is_floating, obs)), float)
    return sample


def _few_envs(leaf: jax.Array, envs: int) -> jax.Array:
    """Take envs from the start of both halves, which lie on different devices if there are several."""
    length, width = leaf.shape[:2]
    if envs < width and width % 2 == 0:
        leaf = leaf.reshape(length, 2, width // 2, -1)[:, :, : envs // 2]
    else:
        leaf = leaf[:, :envs]
    return leaf.reshape(length, envs, -1)


def minibatch_sample(minibatch: Minibatch) -> Arrays:
    """Keep evenly spaced rows of one gradient step, or all of them if they are few."""
    agents = _rows_by_agent(minibatch)
    return _by_agent(
        {
            agent: {field: row[:: math.ceil(row.size * len(agents) / _ROWS)] for field, row in rows.items()}
            for agent, rows in agents.items()
        }
    )


def step_sample(minibatch: Minibatch) -> Arrays:
    """Keep one gradient step's losses and settings, and the means that a sample of its rows cannot give."""
    return _by_agent(
        {agent: _step(minibatch, agent, rows) for agent, rows in _rows_by_agent(minibatch).items()}
    )


def _step(minibatch: Minibatch, agent: str, rows: Arrays) -> Arrays:
    losses = _own(named_arrays(minibatch.losses), agent)
    given = {
        usual: [loss for key, loss in losses.items() if any(word in key.lower() for word in words)]
        for usual, words in _LOSS_NAMES.items()
    }
    for field in ("clip_range", "learning_rate", *(() if "entropy" in rows else ("entropy",))):
        given[field] = list(_own(named_arrays(getattr(minibatch, field)), agent).values())
    # Two losses of one kind, such as `value` and `value_penalty`, leave it open which is meant.
    numbers = {name: found[0].astype(float).mean() for name, found in given.items() if len(found) == 1}

    terms: Arrays = {field: rows[field] for field in ("advantage", "log_ratio") if field in rows}
    terms |= {f"{field}²": row**2 for field, row in terms.items()}
    if "advantage" in rows and "log_ratio" in rows:
        advantage, ratio, limit = rows["advantage"], jnp.exp(rows["log_ratio"]), numbers.get("clip_range")
        clipped = ratio if limit is None else jnp.clip(ratio, 1 - limit, 1 + limit)
        terms["objective"] = jnp.minimum(ratio * advantage, clipped * advantage)
        terms["log_ratio·advantage"] = rows["log_ratio"] * advantage
    if "value" in rows and "value_target" in rows:
        terms["squared_error"] = jnp.square(rows["value"] - rows["value_target"])
    terms |= {field: rows[field] for field in ("value_target", "entropy") if field in rows}
    return numbers | _means(terms, rows["valid"] > 0 if "valid" in rows else None)


def _rows_by_agent(minibatch: Minibatch) -> dict[str, Arrays]:
    """Flatten the fields that go by sample. Agents are pooled unless each has losses of its own."""
    losses = named_arrays(minibatch.losses)
    names = [name for name in named_arrays(minibatch.log_ratio) if name and _named(losses, name)]
    return {name: _rows(minibatch, name) for name in names[:_AGENTS] or [""]}


def _rows(minibatch: Minibatch, agent: str) -> Arrays:
    fields = {
        field: leaves
        for field in (*_ROW_FIELDS, "entropy")
        if (leaves := _own(named_arrays(getattr(minibatch, field)), agent))
        and all(leaf.size > 1 for leaf in leaves.values())
    }
    rows = {field: _flat(leaves.values()) for field, leaves in fields.items()}
    if not rows:
        return {}
    size = statistics.mode(row.size for row in rows.values())
    rows = {field: row for field, row in rows.items() if row.size == size}
    if minibatch.valid is not None:
        leaves = fields[next(iter(rows))]
        rows["valid"] = _flat(mask_for(key, leaf.shape, minibatch.valid) for key, leaf in leaves.items())
    return rows


def _means(terms: Arrays, valid: jax.Array | None) -> Arrays:
    """Average arrays of one shape in one reduction, as `mean_{name}`, and give their `count`."""
    if not terms:
        return {}
    rows = stacked([1.0, *(term.ravel() for term in terms.values())])
    sums = (rows if valid is None else jnp.where(valid.ravel(), rows, 0)).sum(axis=1)
    means = sums / jnp.maximum(sums[0], 1)
    return {"count": sums[0]} | {f"mean_{name}": means[row] for row, name in enumerate(terms, start=1)}


def _by_agent(samples: Mapping[str, Arrays]) -> Arrays:
    return {
        f"{field}@{agent}" if len(samples) > 1 else field: array
        for agent, sample in samples.items()
        for field, array in sample.items()
    }


def _fitting(tree: Tree, shape: tuple[int, int]) -> Arrays:
    leaves = {name: leaf for name, leaf in named_arrays(tree).items() if leaf.size}
    return leaves if all(leaf.shape[:2] == shape for leaf in leaves.values()) else {}


def _named(leaves: Arrays, agent: str) -> Arrays:
    return {name: leaf for name, leaf in leaves.items() if f"/{agent}/" in f"/{name}/"}


def _own(leaves: Arrays, agent: str) -> Arrays:
    """Pick the agent's leaves. If none has its name, all belong to it."""
    return _named(leaves, agent) or leaves


def _dimensions(leaves: Iterable[jax.Array]) -> int:
    return sum(math.prod(leaf.shape[2:]) for leaf in leaves)


def _flat(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays], dtype=float)


def _is_floating(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
