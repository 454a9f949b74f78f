"""Measures the gradients and updates of an optimiser's steps, on the device of its parameters."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch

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
        blocks = [each.numel() // _BLOCK + 1 for each in tensors]
        *self._starts, self._blocks = np.cumsum([0, *blocks]).tolist()
        places = [self._starts[tensor] * _BLOCK + offset for tensor, offset in coordinates]
        self._places = torch.tensor(places, dtype=torch.long, device=device)
        steps = min(max(_KEPT_VALUES // (self._blocks * _BLOCK), 1), _KEPT_STEPS)
        self._buffer = torch.zeros(3, steps, self._blocks * _BLOCK, dtype=torch.float32, device=device)
        self._grads, self._afters, self._befores = ([*map(self._views, part)] for part in self._buffer)
        self._step = 0
        self._copied: set[int] = set()
        self._measured: list[torch.Tensor] = []
        # Loops clip gradients in place before the step, so each is copied as `backward` leaves it.
        self.handles = [
            tensor.register_post_accumulate_grad_hook(functools.partial(self._copy_gradient, index))
            for index, tensor in enumerate(tensors)
        ]

    def before_step(self, reread: bool) -> None:
        """Read the gradients that the loop has set or dropped by hand, or with `reread` all of them."""
        for index, tensor in enumerate(self._tensors):
            if reread or index not in self._copied or tensor.grad is None:
                self._copy_gradient(index, tensor)
        self._copy_params(self._befores[self._step])  # a loop may clamp or reset them between steps

    def after_step(self) -> None:
        self._copy_params(self._afters[self._step])
        self._step += 1
        self._copied.clear()
        if self._step == len(self._grads):
            self._measure()

    def take(self) -> np.ndarray:
        """Give `[step, 2, n]`: of the gradient and the update, each norm and then the coordinates."""
        if self._step:
            self._measure()
        measured, self._measured = self._measured, []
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

    @torch.compiler.disable
    def _copy_gradient(self, index: int, tensor: torch.Tensor) -> None:
        self._copied.add(index)
        copy, grad = self._grads[self._step][index], tensor.grad
        if grad is None:
            copy.zero_()
        else:
            copy.copy_(grad.detach().to_dense() if grad.is_sparse or grad.requires_grad else grad)

    def _copy_params(self, copies: list[torch.Tensor]) -> None:
        with torch.no_grad():
            torch._foreach_copy_(copies, self._tensors)

    def _measure(self) -> None:
        """Reduce the steps in the buffer."""
        steps, self._step = self._step, 0
        self._buffer[1, :steps].sub_(self._buffer[2, :steps])
        rows = self._buffer[:2, :steps]  # the gradients, and now the updates
        norms = torch.linalg.vector_norm(rows.unflatten(2, (-1, _BLOCK)), dim=3)
        self._measured.append(torch.cat([norms, rows.index_select(2, self._places)], dim=2).transpose(0, 1))
        if self._copied:  # `backward` has already run for the next step
            self._buffer[0, 0] = self._buffer[0, steps]
