"""Watches a module and its optimisers through their hooks. Only `take` copies anything to the host."""

import functools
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
from rollscope.integrations.torch.tensors import concatenated, room_for, stacked
from rollscope.reducers.tree import Tree

_BLOCK = 256


def trained_tensors(module: nn.Module) -> dict[str, nn.Parameter]:
    """Give the parameters by path, in the monitor's order, without those of target networks."""
    named = {_path(name): tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    return {path: named[path] for path in sorted(named) if not path.split("/")[0].endswith("_target")}


def weights_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Copy the parameters to the host."""
    values = concatenated("the weights", list(tensors.values()))
    ends = np.cumsum([tensor.numel() for tensor in tensors.values()])
    return {
        path: part.reshape(tensor.shape)
        for (path, tensor), part in zip(tensors.items(), np.split(values, ends), strict=False)
    }


class Network:
    """Gives an update's `params`, `gradients` and `activations`, as far as the level reads them.

    Attributes:
        learning_rate: That of the first optimiser's first group, at its latest step.
    """

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer], level: Level) -> None:
        self._tensors, self._level = trained_tensors(module), level
        stepped = [{id(each) for group in one.param_groups for each in group["params"]} for one in optimizers]
        if not all(any(id(tensor) in own for tensor in self._tensors.values()) for own in stepped):
            raise InputError("`optimizer` trains none of the parameters of `model`.")
        self.learning_rate, self.has_stepped = _learning_rate(optimizers[0]), False
        # Hooks cannot see into a compiled module, and would make it compile again.
        is_compiled = any(hasattr(each, "_orig_mod") for each in module.modules())
        reads_gradients = bool(level & (Level.GRAD_NORM | Level.LAYERS | Level.HEALTH))
        modules = {_path(name): each for name, each in module.named_modules()}
        self._activations = ActivationHook(modules if reads_gradients and not is_compiled else {})
        self._steps: _OptimiserSteps | None = None
        self._handles = []
        if reads_gradients:
            owners = [
                next((index for index, own in enumerate(stepped) if id(tensor) in own), 0)
                for tensor in self._tensors.values()
            ]
            self._steps = _OptimiserSteps(self._tensors, owners)
            self._handles += self._steps.handles
        for index, optimizer in enumerate(optimizers):
            self._handles.append(
                optimizer.register_step_pre_hook(functools.partial(self._before_step, index))
            )
            self._handles.append(
                optimizer.register_step_post_hook(functools.partial(self._after_step, index))
            )

    def before_learning(self) -> None:
        """Listen for activations until the next optimiser step. Doing so all the time would slow acting."""
        self._activations.start()

    def take(self) -> dict[str, Tree]:
        self._activations.stop()
        activations = self._activations.take()
        return {
            "activations": activations if self._level & (Level.LAYERS | Level.HEALTH) else None,
            "gradients": self._steps.take() if self._steps else None,
            "params": weights_of(self._tensors) if self._level & READS_PARAMS else None,
        }

    def close(self) -> None:
        self._activations.stop()
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable
    def _before_step(self, index: int, optimizer: Optimizer, *_: object) -> None:
        if index == 0:
            self.learning_rate, self.has_stepped = _learning_rate(optimizer), True
        if self._steps:
            # After `backward`, gradients in float16 are still scaled, and those of one rank not yet averaged.
            self._steps.before(reread=self._activations.saw_float16 or is_distributed())

    @torch.compiler.disable
    def _after_step(self, index: int, *_: object) -> None:
        self._activations.stop()
        if self._steps:
            self._steps.after(index)


class _OptimiserSteps:
    """Keeps the norms of all gradients and updates at each step, and a few of their coordinates.

    Loops clip gradients in place before the step, so they are copied as `backward` leaves them. Each array
    fills whole blocks of one buffer, so that one kernel takes the norms of all.

    Args:
        owners: For each tensor, the index of its optimiser.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], owners: Sequence[int]) -> None:
        self._names, self._tensors = tuple(tensors), list(tensors.values())
        sizes, device = [tensor.numel() for tensor in self._tensors], self._tensors[0].device
        *starts, blocks = np.cumsum([0, *(size // _BLOCK + 1 for size in sizes)]).tolist()
        buffer = torch.zeros(3, blocks, _BLOCK, dtype=torch.float32, device=device)
        self._measured, (_, self._update, self._before) = buffer[:2], buffer
        self._grads, self._afters, self._befores = (
            [
                part[start:].view(-1)[: tensor.numel()].view(tensor.shape)
                for start, tensor in zip(starts, self._tensors, strict=True)
            ]
            for part in buffer
        )
        arrays, offsets = np.array(coordinate_places(sizes)).T
        self._starts = np.array([*starts, *(blocks + start for start in starts)])
        self._places = torch.tensor(
            (self._starts.reshape(2, -1)[:, arrays] * _BLOCK + offsets).ravel(), device=device
        )
        self._owners = np.array(owners)[np.concatenate([*[np.arange(len(sizes))] * 2, arrays, arrays])]
        self._steps: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._room = 0
        self.handles = [
            tensor.register_post_accumulate_grad_hook(functools.partial(_copy_gradient, copy))
            for tensor, copy in zip(self._tensors, self._grads, strict=True)
        ]

    def before(self, reread: bool) -> None:
        for tensor, copy in zip(self._tensors, self._grads, strict=True):
            if tensor.grad is None:
                copy.zero_()
            elif reread:
                _copy_gradient(copy, tensor)
        with torch.no_grad():
            torch._foreach_copy_(self._befores, self._tensors)

    def after(self, optimizer: int) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._afters, self._tensors)
        self._update.sub_(self._before)
        norms = torch.linalg.vector_norm(self._measured, dim=2)
        self._steps.setdefault(optimizer, []).append((norms, self._measured.take(self._places)))

    def take(self) -> Gradients | None:
        """Give the steps since the last call. The n-th steps of all optimisers count as one."""
        steps, self._steps = self._steps, {}
        if not steps:
            return None
        count = max(map(len, steps.values()))
        self._room = room_for(count, self._room)
        table = np.zeros((len(self._owners), self._room), np.float32)
        for optimizer, own in steps.items():
            blocks, coordinates = (stacked("the gradients", each) for each in zip(*own, strict=True))
            squares = np.square(blocks.reshape(len(own), -1), dtype=np.float64)
            rows = np.hstack([np.sqrt(np.add.reduceat(squares, self._starts, axis=1)), coordinates]).T
            table[self._owners == optimizer, : len(own)] = rows[self._owners == optimizer]
        grad, update, coordinates = np.split(table, [len(self._names), 2 * len(self._names)])
        arrays: tuple[Tree, ...] = (grad, update, np.arange(self._room) < count, coordinates)
        return Gradients(self._names, *arrays)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _learning_rate(optimizer: Optimizer) -> float | torch.Tensor | None:
    rate = optimizer.param_groups[0].get("lr")
    return rate.clone() if isinstance(rate, torch.Tensor) else rate  # a schedule changes a tensor in place


def _copy_gradient(copy: torch.Tensor, tensor: torch.Tensor) -> None:
    grad = tensor.grad
    copy.copy_(grad.detach().to_dense() if grad.is_sparse or grad.requires_grad else grad)


def _path(name: str) -> str:
    return name.replace("_orig_mod.", "").replace(".", "/")
