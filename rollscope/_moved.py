"""Modules that a release had elsewhere still import under their old names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW_AT = {
    "callbacks.checkpoint": "callbacks.trainer.checkpoint",
    "callbacks.checkpoint_store": "callbacks.trainer.checkpoint_store",
    "callbacks.dataset_profile": "callbacks.trainer.dataset_profile",
    "callbacks.early_stopping": "callbacks.trainer.early_stopping",
    "callbacks.evaluation": "callbacks.trainer.evaluation",
    "callbacks.finished_episodes": "callbacks.episodes.finished",
    "callbacks.training": "callbacks.trainer.training",
    "callbacks.video": "callbacks.trainer.video",
    "core.activations": "core.signals.activations",
    "core.delivery": "core.host.delivery",
    "core.local_ray": "local_ray",
    "core.monitor": "core.traced.monitor",
    "core.packet": "core.traced.packet",
    "core.reporter": "core.host.reporter",
    "core.seeds": "core.host.seeds",
    "core.state": "core.traced.state",
    "core.stopwatch": "core.host.stopwatch",
    "integrations._coverage": "integrations.shared.coverage",
    "integrations._rllib_runner": "integrations.rllib.runner",  # RLlib's checkpoints hold this name
    "integrations._rllib_summary": "integrations.rllib.summary",
}


class MovedModules:
    """A finder and a loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != __package__ or old not in _NOW_AT:
            return None
        return ModuleSpec(name, self, loader_state=f"{package}.{_NOW_AT[old]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """`import` returns whatever is in `sys.modules` afterwards, so both names give one module."""
        sys.modules[module.__name__] = importlib.import_module(vars(module)["__spec__"].loader_state)
