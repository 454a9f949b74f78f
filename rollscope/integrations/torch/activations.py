"""Reads the hidden activations of any module from a forward pass that the loop makes anyway."""

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from rollscope.core.signals.activations import Activations
from rollscope.integrations.torch.tensors import on_host
from rollscope.reducers.tree import Tree

_ROWS = 256
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ActivationHook:
    """Between `start` and `stop`, keeps some rows of what each layer passes on while gradients are on.

    A layer is a module that owns a matrix of weights. Nonlinearities may be plain functions, so a layer's
    activation is read where the next layer takes it in, and autograd's graph says which layer that came from.

    Attributes:
        saw_float16: Whether any layer computed in float16.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.saw_float16 = False
        self._paths = {
            module: path
            for path, module in modules.items()
            if any(weight.ndim >= 2 for weight in module.parameters(recurse=False))
        }
        self._handle: RemovableHandle | None = None
        self._outputs: dict[Node, tuple[int, str]] = {}
        self._sources: dict[str, str | None] = {}
        self._readers: dict[str, str] = {}
        self._rows: dict[str, list[torch.Tensor]] = {}
        self._counts: dict[str, int] = {}

    def start(self) -> None:
        """Listen until the next optimiser step. Doing so all the time would slow acting."""
        # A hook of the module's own would travel with its copies and pickles.
        if self._paths and not self._handle:
            self._handle = nn.modules.module.register_module_forward_hook(self._on_forward)

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()
        self._handle, self._outputs = None, {}

    def take(self) -> Activations | None:
        self.stop()
        rows, self._rows = self._rows, {}
        if not rows:
            return None
        hidden: OrderedDict[str, Tree] = OrderedDict()
        for path, parts in rows.items():
            values = on_host(path, torch.cat(parts)[:_ROWS])
            # Another number of rows would compile the monitor again, so a smaller batch repeats some.
            count = self._counts.setdefault(path, len(values))
            hidden[path] = values if count == len(values) else np.resize(values, (count, values.shape[1]))
        fed = (source for path, source in self._sources.items() if source and path not in self._readers)
        return Activations(hidden, tuple(dict.fromkeys(source for source in fed if source in hidden)))

    def _on_forward(self, module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or module not in self._paths:
            return
        path, taken, given = self._paths[module], _first_tensor(inputs), _first_tensor(output)
        if taken is None or given is None:
            return
        self.saw_float16 |= given.dtype == torch.float16
        if path not in self._sources:
            self._sources[path] = self._latest_layer_behind(taken.grad_fn)
        self._outputs[given.grad_fn] = (len(self._outputs), path)
        if (source := self._sources[path]) and self._readers.setdefault(source, path) == path:
            parts = self._rows.setdefault(source, [])
            if sum(map(len, parts)) < _ROWS:  # a recurrent layer may be called with a few rows at a time
                parts.append(_some_rows(taken.detach(), isinstance(module, _CONVOLUTIONS)))

    def _latest_layer_behind(self, node: Node | None) -> str | None:
        found, seen, ahead = [], set(), [node]
        while ahead:
            if (node := ahead.pop()) is None or node in seen:
                continue
            seen.add(node)
            if node in self._outputs:
                found.append(self._outputs[node])
            else:
                ahead += [earlier for earlier, _ in node.next_functions]
        return max(found)[1] if found else None


def _first_tensor(value: object) -> torch.Tensor | None:
    while isinstance(value, tuple) and value:
        value = value[0]
    return value if isinstance(value, torch.Tensor) else None


def _some_rows(values: torch.Tensor, has_channels: bool) -> torch.Tensor:
    """Copy evenly spaced `[row, unit]` values. The units of an image are its channels."""
    values = torch.atleast_2d(values.movedim(1, -1) if has_channels else values)
    count = values.shape[:-1].numel()
    if count <= _ROWS:
        return values.reshape(count, -1).clone()
    places = torch.arange(_ROWS, device=values.device) * (count - 1) // (_ROWS - 1)
    return values[torch.unravel_index(places, values.shape[:-1])]
