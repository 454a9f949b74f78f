"""Checkpoints on disk, through orbax.

Each is a folder named for its env step, with `arrays` (a flat list) and `meta` (JSON: the format version,
the arrays' names, and what the trainer and the callbacks asked to keep).
"""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from rollscope.core.errors import InputError
from rollscope.core.traced.upgrade import carry_from_format_1
from rollscope.loggers.files import local_path
from rollscope.reducers.tree import Tree, is_random_key, named_leaves

if TYPE_CHECKING:
    from orbax.checkpoint import CheckpointManager

FORMAT_VERSION = 2
_UNSCORED = -1e300  # orbax warns of every checkpoint that has no score


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, np.ndarray]
    meta: dict[str, Any]

    @classmethod
    def of(cls, tree: Tree, meta: dict[str, Any]) -> Self:
        return cls({name: _on_host(leaf) for name, leaf in named_leaves(tree).items() if leaf.size}, meta)

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.arrays if f"{name}/".startswith(f"{prefix}/")]

    def without(self, prefix: str) -> Self:
        dropped = set(self.names_under(prefix))
        return replace(
            self, arrays={name: array for name, array in self.arrays.items() if name not in dropped}
        )

    def misfits(self, template: Tree, prefix: str) -> list[str]:
        """How the arrays under `prefix` differ from those of `template`."""
        wanted = {name: _raw_shape(leaf) for name, leaf in named_leaves(template, prefix).items()}
        wanted = {name: shape for name, shape in wanted.items() if 0 not in shape}
        saved = {name: self.arrays[name].shape for name in self.names_under(prefix)}
        return [
            f"{name} was {saved.get(name, 'absent')} and is now {wanted.get(name, 'absent')}"
            for name in {**wanted, **saved}
            if saved.get(name) != wanted.get(name)
        ]

    def filled(self, template: Tree, prefix: str) -> Tree:
        """`template`, whose arrays must fit, with the saved values."""
        leaves, structure = jax.tree.flatten(template)
        positions = named_leaves(jax.tree.unflatten(structure, range(len(leaves))), prefix)
        for name, position in positions.items():
            if name in self.arrays:
                leaves[position] = _like(leaves[position], self.arrays[name])
        return jax.tree.unflatten(structure, leaves)


def _raw_shape(leaf: jax.Array) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, leaf).shape if is_random_key(leaf) else leaf.shape


def _like(leaf: jax.Array, saved: np.ndarray) -> jax.Array:
    if is_random_key(leaf):
        return jax.random.wrap_key_data(
            _like(jax.random.key_data(leaf), saved), impl=jax.random.key_impl(leaf)
        )
    if not leaf.committed:
        return jax.numpy.asarray(saved, leaf.dtype)
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, saved.astype(leaf.dtype).__getitem__)


def _on_host(leaf: jax.Array) -> np.ndarray:
    leaf = jax.random.key_data(leaf) if is_random_key(leaf) else leaf
    return np.asarray(
        leaf if leaf.is_fully_addressable else multihost_utils.process_allgather(leaf, tiled=True)
    )


def saved_steps(directory: str | PathLike[str]) -> list[int]:
    """Those of the complete checkpoints: orbax gives a folder its plain name last."""
    return sorted(int(path.name) for path in local_path(directory).glob("*") if path.name.isdigit())


def _manager(directory: str | PathLike[str], **options: object) -> "CheckpointManager":
    import orbax.checkpoint as ocp  # it takes seconds, which a run without checkpoints is spared

    settings = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False, best_fn=lambda metrics: metrics["score"], **options
    )
    return ocp.CheckpointManager(local_path(directory), options=settings)


def save(
    directory: str | PathLike[str], step: int, checkpoint: Checkpoint, score: float | None, keep: int
) -> None:
    """Write a checkpoint, then delete all but the last `keep` and the one with the highest score."""
    import orbax.checkpoint as ocp

    policies = ocp.checkpoint_managers
    best = policies.BestN(get_metric_fn=lambda metrics: metrics["score"], n=1)
    arrays, meta = checkpoint.arrays, checkpoint.meta
    contents = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(list(arrays.values())),
        meta=ocp.args.JsonSave({"format_version": FORMAT_VERSION, "names": list(arrays), **meta}),
    )
    kept = policies.AnyPreservationPolicy([policies.LatestN(keep), best])
    with _manager(directory, preservation_policy=kept, cleanup_tmp_directories=True) as manager:
        manager.save(
            step, args=contents, metrics={"score": _UNSCORED if score is None else score}, force=True
        )


def load(directory: str | PathLike[str], *, best: bool = False) -> Checkpoint:
    if not (steps := saved_steps(directory)):
        raise InputError(f"{directory} holds no checkpoint.")
    import orbax.checkpoint as ocp

    with _manager(directory, create=False) as manager:
        step = manager.best_step() if best else steps[-1]
        if best and manager.metrics(step)["score"] == _UNSCORED:
            raise InputError(f"No checkpoint in {directory} has a score, so none is the best.")

        def restore(**items: Any) -> Any:
            try:
                return manager.restore(step, args=ocp.args.Composite(**items))
            except Exception as error:
                raise InputError(
                    f"The checkpoint {Path(directory, str(step))} cannot be read ({error}). "
                    "Move it away to use the one before."
                ) from error

        meta = restore(meta=ocp.args.JsonRestore())["meta"]
        if (version := meta.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"The checkpoint in {directory} has format version {version}, and this rollscope reads "
                f"up to {FORMAT_VERSION}. Upgrade rollscope."
            )
        as_numpy = [ocp.RestoreArgs(restore_type=np.ndarray) for _ in meta["names"]]
        arrays = restore(arrays=ocp.args.PyTreeRestore(restore_args=as_numpy))["arrays"]
    checkpoint = Checkpoint(dict(zip(meta["names"], map(np.asarray, arrays), strict=True)), meta)
    return _from_format_1(checkpoint) if version == 1 else checkpoint


def _from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    """Only the monitor's carry has changed."""
    carry = {
        tuple(name.split("/")[1:]): checkpoint.arrays[name] for name in checkpoint.names_under("monitor")
    }
    upgraded = {"/".join(("monitor", *path)): array for path, array in carry_from_format_1(carry).items()}
    return Checkpoint(checkpoint.without("monitor").arrays | upgraded, checkpoint.meta)
