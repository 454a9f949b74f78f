"""Keep checkpoints on disk, through orbax.

Each is a folder named for its env step, with `arrays` (a flat list), `meta` (JSON: the format version, the
arrays' names and checksum, and what the trainer and the callbacks asked to keep) and `metrics` (its score,
and how often a resume had changed the env by then).

orbax's own manager reads every checkpoint when it opens, so that one damaged file would block them all.
"""

import json
import logging
import shutil
import textwrap
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from rollscope.atomic import sync
from rollscope.core.errors import InputError
from rollscope.core.traced.upgrade import upgraded_carry, with_fired_audits
from rollscope.loggers.files import local_path
from rollscope.reducers.tree import Tree, is_random_key, named_leaves

log = logging.getLogger("rollscope")

FORMAT_VERSION = 3
_UNSCORED = -1e300
_LEFTOVERS = ("*.orbax-checkpoint-tmp*", "*.pruned")

Meta = dict[str, Any]
"""JSON values, as any release has stored them."""


class DamagedError(InputError):
    """A checkpoint whose files cannot be read, or have changed."""


@dataclass(frozen=True)
class Checkpoint:
    """Holds a run's arrays by name, and the rest of its state as JSON values."""

    arrays: dict[str, np.ndarray]
    meta: Meta

    @classmethod
    def of(cls, tree: Tree, meta: Meta) -> Self:
        return cls({name: _on_host(leaf) for name, leaf in named_leaves(tree).items() if leaf.size}, meta)

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.arrays if f"{name}/".startswith(f"{prefix}/")]

    def without(self, prefix: str) -> Self:
        dropped = set(self.names_under(prefix))
        return replace(self, arrays={name: self.arrays[name] for name in self.arrays if name not in dropped})

    def misfits(self, template: Tree, prefix: str) -> list[str]:
        """Describe how the arrays under `prefix` differ from those of `template`."""
        wanted = {name: _raw_shape(leaf) for name, leaf in named_leaves(template, prefix).items()}
        wanted = {name: shape for name, shape in wanted.items() if 0 not in shape}
        saved = {name: self.arrays[name].shape for name in self.names_under(prefix)}
        return [
            f"{name} was {saved.get(name, 'absent')} and is now {wanted.get(name, 'absent')}"
            for name in {**wanted, **saved}
            if saved.get(name) != wanted.get(name)
        ]

    def filled(self, template: Tree, prefix: str) -> Tree:
        """Put the saved values into `template`, whose arrays must fit."""
        leaves, structure = jax.tree.flatten(template)
        positions = named_leaves(jax.tree.unflatten(structure, range(len(leaves))), prefix)
        for name, position in positions.items():
            if name in self.arrays:
                leaves[position] = _like(leaves[position], self.arrays[name])
        return jax.tree.unflatten(structure, leaves)


def _raw_shape(leaf: jax.Array) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, leaf).shape if is_random_key(leaf) else leaf.shape


def _like(leaf: jax.Array, saved: np.ndarray) -> jax.Array:
    """Give saved values the dtype and the devices of `leaf`."""
    if is_random_key(leaf):
        words = _like(jax.random.key_data(leaf), saved)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    if not leaf.committed:
        return jax.numpy.asarray(saved, leaf.dtype)
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, saved.astype(leaf.dtype).__getitem__)


def _on_host(leaf: jax.Array) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if is_random_key(leaf) else leaf
    return np.asarray(
        leaf if leaf.is_fully_addressable else multihost_utils.process_allgather(leaf, tiled=True)
    )


def saved_steps(directory: str | PathLike[str]) -> list[int]:
    """List the steps of the complete checkpoints. orbax gives a folder its plain name last."""
    return sorted(int(path.name) for path in local_path(directory).glob("*") if path.name.isdigit())


def save(
    directory: str | PathLike[str], step: int, checkpoint: Checkpoint, score: float | None, keep: int
) -> None:
    """Write a checkpoint, then delete all but the last `keep` and the best of each ranking."""
    import orbax.checkpoint as ocp  # it takes seconds, which a run without checkpoints is spared

    folder, arrays = local_path(directory), checkpoint.arrays
    about = {"format_version": FORMAT_VERSION, "names": list(arrays), "checksum": _checksum(arrays.values())}
    metrics = {name: checkpoint.meta[name] for name in checkpoint.meta.keys() & {"env_changes", "scored_by"}}
    metrics["score"] = _UNSCORED if score is None else score
    contents = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(list(arrays.values())),
        meta=ocp.args.JsonSave({**checkpoint.meta, **about}),
        metrics=ocp.args.JsonSave(metrics),
    )
    handler = ocp.CompositeCheckpointHandler("arrays", "meta", metrics=ocp.JsonCheckpointHandler("metrics"))
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder / str(step), contents, force=True)
    if jax.process_index() == 0:
        for path in (*(folder / str(step)).rglob("*"), folder / str(step), folder, folder.parent):
            sync(path)  # or a power cut could take both this one and those that it replaces
        _prune(folder, keep)


def _prune(folder: Path, keep: int) -> None:
    steps = saved_steps(folder)
    for step in set(steps[:-keep]) - {ranked[0] for ranked in _rankings(folder) if ranked}:
        (folder / str(step)).rename(folder / f"{step}.{time.time_ns()}.pruned")  # a kill leaves no half
    for pattern in _LEFTOVERS:
        for leftover in folder.glob(pattern):
            shutil.rmtree(leftover, ignore_errors=True)


def _rankings(folder: Path) -> list[list[int]]:
    """Rank the steps that have a score, best first, for each env and key in turn, from the latest."""
    scores: dict[tuple[int, str | None], dict[int, float]] = {}
    key = None
    for step in reversed(saved_steps(folder)):  # the later one wins a tie
        try:
            metrics = json.loads((folder / f"{step}/metrics/metrics").read_bytes())
            score = float(metrics["score"])
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            log.warning("The checkpoint %s has lost its score.", folder / str(step))
            continue
        key = metrics.get("scored_by", key)  # earlier formats do not say
        comparable = scores.setdefault((metrics.get("env_changes", 0), key), {})
        if score > _UNSCORED:
            comparable[step] = score
    return [sorted(own, key=own.__getitem__, reverse=True) for own in scores.values()]


def load(directory: str | PathLike[str], *, best: bool = False) -> Checkpoint:
    """Read the latest checkpoint that is whole, or the best."""
    folder = local_path(directory)
    if not (steps := saved_steps(folder)[::-1]):
        raise InputError(f"{directory} holds no checkpoint.")
    if best and not (steps := next(iter(_rankings(folder)), [])):
        raise InputError(f"No checkpoint in {directory} has a score, so none is the best.")
    for step, next_choice in pairwise(steps):
        try:
            return _read(folder / str(step))
        except DamagedError as error:
            log.warning("%s Trying the one of step %s.", error, f"{next_choice:,}")
    return _read(folder / str(steps[-1]))


def set_aside_if_damaged(directory: Path, step: int) -> bool:
    """Rename a damaged checkpoint, so that a run which resumed from an earlier one can save there."""
    try:
        _read(path := directory / str(step))
    except DamagedError:
        if jax.process_index() == 0:
            path.rename(directory / f"{step}.{time.time_ns()}.damaged")
        return True
    return False


def _read(path: Path) -> Checkpoint:
    import orbax.checkpoint as ocp

    try:
        meta = json.loads((path / "meta/metadata").read_bytes())
        if (version := meta["format_version"]) in range(1, FORMAT_VERSION + 1):
            _read_every_value(path / "arrays")
            as_numpy = [ocp.RestoreArgs(restore_type=np.ndarray) for _ in meta["names"]]
            with ocp.PyTreeCheckpointer() as checkpointer:
                stored = checkpointer.restore(path / "arrays", ocp.args.PyTreeRestore(restore_args=as_numpy))
            arrays = dict(zip(meta["names"], map(np.asarray, stored), strict=True))
            if meta.get("checksum") not in (None, _checksum(arrays.values())):
                raise ValueError("its arrays have changed since they were saved")
            return _upgraded(Checkpoint(arrays, meta))
    except Exception as error:  # orbax and tensorstore have an error for each file
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise DamagedError(f"The checkpoint {path} cannot be read ({reason}).") from error
    raise InputError(
        f"The checkpoint in {path.parent} has format version {version}, and this rollscope reads "
        f"up to {FORMAT_VERSION}. Upgrade rollscope."
    )


def _read_every_value(arrays: Path) -> None:
    """Read the values one by one. After an error, orbax would print a traceback for each of them."""
    import tensorstore

    files = {"driver": "file", "path": f"{arrays}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
    if not [store.read(key).result().state for key in store.list().result()]:
        raise ValueError("its arrays are missing")


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    """Take a checksum of the arrays, since tensorstore does not check the values that it reads."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def _upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Bring a checkpoint to the present format. Only the monitor's carry and its latches have changed."""
    names = checkpoint.names_under("monitor")
    carry = upgraded_carry({tuple(name.split("/")[1:]): checkpoint.arrays[name] for name in names})
    states = dict(checkpoint.meta.get("callbacks", {}))
    for path in [path for path, array in carry.items() if array.dtype.kind == "U"]:
        summary = states.get(path[1].replace("Health", "HealthSummary"), {})
        states[path[1]] = with_fired_audits(json.loads(carry.pop(path).item()), summary)
    named = {"/".join(("monitor", *path)): array for path, array in carry.items()}
    return Checkpoint(checkpoint.without("monitor").arrays | named, checkpoint.meta | {"callbacks": states})
