"""Measures the gradients and updates of an optimiser's steps, on the device of its parameters."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.autograd import Variable

from rollscope.integrations.torch.tensors import on_host

_BLOCK = 256
_KEPT_VALUES, _KEPT_STEPS = 2**18, 16


class StepRecorder:
    """Copies the gradients and the parameters at each step, and keeps their norms and a few coordinates.

    A small network's time goes into starting kernels. So each array fills whole blocks of one buffer, which
    holds several steps if they are small, and one kernel takes the norms of all.

    Args:
        coordinates: The values to keep, each as a tensor's index and a flat index.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], coordinates: Iterable[tuple[int, int]]) -> None:
        self._tensors, device = list(tensors), tensors[0].device
        *self._starts, self._blocks = np.cumsum(
            [0, *(each.numel() // _BLOCK + 1 for each in tensors)]
        ).tolist()
        places = [self._starts[tensor] * _BLOCK + offset for tensor, offset in coordinates]
        self._places = torch.tensor(places, dtype=torch.long, device=device)
        steps = min(max(_KEPT_VALUES // (self._blocks * _BLOCK), 1), _KEPT_STEPS)
        buffer = torch.zeros(2 * steps + 1, self._blocks * _BLOCK, dtype=torch.float32, device=device)
        self._grads, self._params = buffer[:steps], buffer[steps:]  # the parameters from before the steps too
        self._grad_views, self._param_views = (
            [*map(self._views, self._grads)],
            [*map(self._views, self._params)],
        )
        self._step, self._is_first = 0, True
        self._reached: list[int] = []
        self._copied: set[int] = set()
        self._measured: list[torch.Tensor] = []
        self.handles = [
            tensor.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index))
            for index, tensor in enumerate(tensors)
        ]

    def before_step(self, reread: bool) -> None:
        """Read the gradients that no `backward` has left, or with `reread` all of them."""
        if reread or len(self._copied) < len(self._tensors):
            self._read([at for at in range(len(self._tensors)) if reread or at not in self._copied])
        if self._is_first:
            self._copy_params()

    def after_step(self) -> None:
        self._step, self._is_first = self._step + 1, False
        self._copied, self._reached = set(), []
        self._copy_params()
        if self._step == len(self._grads):
            self._measure()

    def take(self) -> np.ndarray:
        """Give `[step, 2, n]`: of the gradient and the update, each norm and then the coordinates."""
        if self._step:
            self._measure()
        measured, self._measured, self._is_first = self._measured, [], True
        if not measured:
            return np.zeros((0, 2, len(self._tensors) + len(self._places)))
        table = on_host("the gradients", torch.cat(measured))
        squares = np.add.reduceat(
            np.square(table[..., : self._blocks], dtype=np.float64), self._starts, axis=2
        )
        return np.concatenate([np.sqrt(squares), table[..., self._blocks :]], axis=2)

    def _views(self, row: torch.Tensor) -> list[torch.Tensor]:
        places = zip(self._starts, self._tensors, strict=True)
        return [row[start * _BLOCK :][: tensor.numel()].view(tensor.shape) for start, tensor in places]

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        """Have the gradients read as `backward` ends, since loops clip them in place before the step."""
        if not self._reached:
            Variable._execution_engine.queue_callback(self._after_backward)
        self._reached.append(index)

    @torch.compiler.disable
    def _after_backward(self) -> None:
        reached, self._reached = self._reached, []
        self._read(reached)

    def _read(self, indices: Sequence[int]) -> None:
        views = self._grad_views[self._step]
        self._copied.update(indices)
        torch._foreach_copy_([views[at] for at in indices], [_gradient(self._tensors[at]) for at in indices])

    def _copy_params(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._param_views[self._step], self._tensors)

    def _measure(self) -> None:
        """Reduce the steps in the buffer. An update is the change since the step before."""
        steps, self._step = self._step, 0
        updates = self._params[: steps + 1].diff(dim=0)
        parts: list[torch.Tensor] = []
        for rows in (self._grads[:steps], updates):
            parts += (
                torch.linalg.vector_norm(rows.view(steps, -1, _BLOCK), dim=2),
                rows.index_select(1, self._places),
            )
        self._measured.append(torch.hstack(parts).view(steps, 2, -1))
        self._params[0] = self._params[steps]


def _gradient(tensor: torch.Tensor) -> torch.Tensor:
    if (grad := tensor.grad) is None:
        return torch.zeros_like(tensor)
    return grad.detach().to_dense() if grad.is_sparse or grad.requires_grad else grad
