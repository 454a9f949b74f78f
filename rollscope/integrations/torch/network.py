"""Watches a module and its optimisers through their hooks. Only `take` copies anything to the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from rollscope.core.errors import InputError
from rollscope.core.levels import Level
from rollscope.core.signals.parameters import Gradients, coordinate_places
from rollscope.integrations.shared.relay import READS_PARAMS
from rollscope.integrations.torch.activations import ActivationHook
from rollscope.integrations.torch.gradients import StepRecorder
from rollscope.integrations.torch.tensors import Arrays, concatenated, padded_size
from rollscope.reducers.tree import Tree


def trained_tensors(module: nn.Module) -> dict[str, nn.Parameter]:
    """Give the parameters by path, in the monitor's order, without those of target networks."""
    named = {_path(name): tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    return {path: named[path] for path in sorted(named) if not path.split("/")[0].endswith("_target")}


def weights_of(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    """Copy the parameters to the host."""
    values, weights = concatenated("the weights", list(tensors.values())), {}
    for path, tensor in tensors.items():
        weights[path], values = values[: tensor.numel()].reshape(tensor.shape), values[tensor.numel() :]
    return weights


class Network:
    """Gives an update's `params`, `gradients` and `activations`, as far as the level reads them.

    Attributes:
        learning_rate: That of the first optimiser's first group at its latest step.
    """

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], level: Level) -> None:
        self._tensors, self._level, self._first = trained_tensors(module), level, optimizers[0]
        tensors = list(self._tensors.values())
        stepped = [{each for group in one.param_groups for each in group["params"]} for one in optimizers]
        if any(own.isdisjoint(tensors) for own in stepped):
            raise InputError("`optimizer` trains none of the parameters of `model`.")
        self.learning_rate, self.has_stepped = _learning_rate(self._first), False
        self._is_distributed = is_distributed()
        reads_gradients = bool(level & (Level.GRAD_NORM | Level.LAYERS | Level.HEALTH))
        # Hooks cannot see into a compiled module, and would make it compile again.
        is_compiled = any(hasattr(each, "_orig_mod") for each in module.modules())
        modules = {_path(name): each for name, each in module.named_modules()}
        self.activations = ActivationHook(modules if reads_gradients and not is_compiled else {})
        self._handles = [one.register_step_pre_hook(self._before_step) for one in optimizers]
        self._handles += [one.register_step_post_hook(self._after_step) for one in optimizers]

        # Each tensor belongs to the first optimiser that has it, and each row of `Gradients` to one tensor.
        owners = np.array([np.argmax([tensor in own for own in stepped]) for tensor in tensors])
        places = coordinate_places([tensor.numel() for tensor in tensors])
        self._owner_of_row = owners[[*range(len(tensors)), *(tensor for tensor, _ in places)]]
        self._recorders: dict[Optimizer, StepRecorder] = {}
        self._owners, self._length = np.unique(owners) if reads_gradients else (), 0
        for owner in self._owners:
            own = np.flatnonzero(owners == owner).tolist()
            coordinates = [(own.index(tensor), offset) for tensor, offset in places if tensor in own]
            self._recorders[optimizers[owner]] = StepRecorder([tensors[at] for at in own], coordinates)
            self._handles += self._recorders[optimizers[owner]].handles

    def take(self) -> dict[str, Tree]:
        activations = self.activations.take()
        return {
            "activations": activations if self._level & (Level.LAYERS | Level.HEALTH) else None,
            "gradients": self._gradients(),
            "params": weights_of(self._tensors) if self._level & READS_PARAMS else None,
        }

    def close(self) -> None:
        self.activations.stop()
        for handle in self._handles:
            handle.remove()

    def _gradients(self) -> Gradients | None:
        """Give the steps since the last call. The n-th steps of all optimisers count as one."""
        tables = [recorder.take() for recorder in self._recorders.values()]
        if not (steps := max(map(len, tables), default=0)):
            return None
        self._length, arrays = padded_size(steps, self._length), len(self._tensors)
        rows = np.zeros((2, len(self._owner_of_row), self._length), np.float32)
        for owner, table in zip(self._owners, tables, strict=True):
            rows[:, self._owner_of_row == owner, : len(table)] = table.transpose(1, 2, 0)
        fields: tuple[Tree, ...] = (
            *rows[:, :arrays],
            np.arange(self._length) < steps,
            rows[:, arrays:].reshape(-1, self._length),
        )
        return Gradients(tuple(self._tensors), *fields)

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self._first:
            self.learning_rate, self.has_stepped = _learning_rate(optimizer), True
        if recorder := self._recorders.get(optimizer):
            # After `backward`, gradients in float16 are still scaled, and those of one rank not yet averaged.
            recorder.before_step(reread=self.activations.saw_float16 or self._is_distributed)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.activations.stop()
        if recorder := self._recorders.get(optimizer):
            recorder.after_step()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _learning_rate(optimizer: Optimizer) -> float | torch.Tensor | None:
    rate = optimizer.param_groups[0].get("lr")
    return rate.clone() if isinstance(rate, torch.Tensor) else rate  # a schedule changes a tensor in place


def _path(name: str) -> str:
    return name.replace("_orig_mod.", "").replace(".", "/")
