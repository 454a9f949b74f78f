"""Hidden activations of any nnx or linen network, without editing it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, struct
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jaxtyping import Array, Float

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

try:
    from jax.extend.core import get_opaque_trace_state
except ImportError:  # before jax 0.10
    from jax.core import get_opaque_trace_state

Call = tuple[str, tuple[jax.Array, jax.Array] | None]
"""A layer's path, with its input and output unless it ran under a transform."""


class Activations(struct.PyTreeNode):
    """What a network's hidden layers pass on.

    Attributes:
        hidden: By layer, in the order of the forward pass.
        last: The layers that feed an output head.
    """

    hidden: OrderedDict[str, Float[Array, "*batch unit"]]
    last: tuple[str, ...] = struct.field(pytree_node=False)


def capture_activations(network: nnx.Module | linen.Module, *args: Tree, **kwargs: Tree) -> Activations:
    """Call a copy of `network`, and keep what each hidden layer passes on. It works inside `jit`.

    An nnx module takes the arguments of its call. A linen module takes those of its `apply`, which begin with
    its variables.

    A layer is a recurrent cell, or a module that owns a matrix of weights. Nonlinearities are plain functions
    and cannot be hooked, so a layer's activation is read where the next layer takes it in. What the network
    runs under a scan of its own, such as `nn.RNN`, counts as one layer.
    """
    if not isinstance(network, nnx.Module | linen.Module):
        raise InputError(f"capture_activations needs an nnx or linen module, not {type(network).__name__}.")
    paths: list[str] = []
    scanned: list[str] = []

    def forward() -> list[tuple[jax.Array, jax.Array]]:
        calls = (
            _linen_calls(network, args, kwargs)
            if isinstance(network, linen.Module)
            else _nnx_calls(network, args, kwargs)
        )
        paths[:] = [path for path, ends in calls if ends]
        scanned[:] = dict.fromkeys(path for path, ends in calls if not ends)
        return [ends for _, ends in calls if ends]

    program = jax.make_jaxpr(forward)()
    inputs, last = _inputs_by_source(program.jaxpr, paths, scanned)
    pruned = ClosedJaxpr(program.jaxpr.replace(outvars=list(inputs.values())), program.consts)
    return Activations(OrderedDict(zip(inputs, jaxpr_as_fun(pruned)(), strict=True)), last)


def _linen_calls(network: linen.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Call]:
    if network.scope:
        network, variables = network.unbind()
        args = (variables, *args)
    if not (args and isinstance(args[0], Mapping) and "params" in args[0]):
        raise InputError(
            "A linen module needs its variables first, as in apply: "
            "capture_activations(network, {'params': params}, obs)."
        )
    calls: list[Call] = []
    trace = get_opaque_trace_state()

    def record(
        method: Callable[..., Tree],
        args: tuple[Tree, ...],
        kwargs: dict[str, Tree],
        context: linen.module.InterceptorContext,
    ) -> Tree:
        module, first = context.module, len(calls)
        given = method(*args, **kwargs)
        if context.method_name == "__call__" and module.path:
            weights = linen.meta.unbox(dict(module.variables.get("params", {}))).values()
            if is_cell := isinstance(module, linen.RNNCellBase):
                del calls[first:]  # its gates
            if is_cell or any(getattr(weight, "ndim", 0) >= 2 for weight in weights):
                calls.extend(_call("/".join(module.path), is_cell, (*args, *kwargs.values()), given, trace))
        return given

    with linen.intercept_methods(record):
        network.apply(*args, **{"mutable": True, **kwargs})  # such as batch statistics, which are dropped
    return calls


def _nnx_calls(network: nnx.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Call]:
    copy: Any = nnx.clone(network)
    calls: list[Call] = []
    trace = get_opaque_trace_state()

    def recorder(path: str, is_cell: bool) -> Callable[[tuple[Tree, ...], Tree], None]:
        return lambda taken, given: calls.extend(_call(path, is_cell, taken, given, trace))

    modules = dict(nnx.iter_modules(copy))
    cells = [path for path, module in modules.items() if isinstance(module, nnx.RNNCellBase)]
    for path, module in modules.items():
        weights = [value for value in vars(module).values() if isinstance(value, nnx.Param)]
        is_gate = any(path[: len(cell)] == cell != path for cell in cells)
        is_layer = path in cells or any(jnp.ndim(weight.get_value()) >= 2 for weight in weights)
        if path and callable(module) and is_layer and not is_gate:
            object.__setattr__(module, "__class__", _recording(type(module)))
            object.__setattr__(module, "rollscope_record", recorder("/".join(map(str, path)), path in cells))
    nnx.capture(copy, nnx.Intermediate)(*args, **kwargs)  # gives `sow` somewhere to go
    return calls


@cache
def _recording(layer: Any) -> type:
    class Recording(layer):
        def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
            given = super().__call__(*args, **kwargs)
            self.rollscope_record((*args, *kwargs.values()), given)
            return given

    return Recording


def _call(path: str, is_cell: bool, taken: tuple[Tree, ...], given: Tree, trace: object) -> list[Call]:
    """Pick a layer's input and output. A cell takes its memory first, and returns it first."""
    if get_opaque_trace_state() != trace:
        return [(path, None)]
    arrays, output = (
        [each for each in taken[is_cell:] if hasattr(each, "shape")],
        given[-1] if is_cell else given,
    )
    return [(path, (jnp.asarray(arrays[0]), output))] if arrays and isinstance(output, jax.Array) else []


def _inputs_by_source(
    program: Jaxpr, paths: list[str], scanned: list[str]
) -> tuple[dict[str, Var | Literal], tuple[str, ...]]:
    """Find what each layer passes to a later one, and the layers that feed a head.

    The program's results are the input and the output of each call in turn.
    """
    inputs, outputs = program.outvars[0::2], program.outvars[1::2]
    calls = {
        output: (path, taken)
        for path, taken, output in zip(paths, inputs, outputs, strict=True)
        if isinstance(output, Var)
    }
    layers: list[tuple[str, Var | Literal]] = []
    latest: dict[Var, int] = {}
    names = iter(scanned)

    def source(variable: Var | Literal) -> int:
        """Give the latest layer on which a value depends, or -1."""
        return latest.get(variable, -1) if isinstance(variable, Var) else -1

    for equation in program.eqns:
        latest.update(dict.fromkeys(equation.outvars, max(map(source, equation.invars), default=-1)))
        if equation.primitive.name == "scan" and scanned:
            latest.update(dict.fromkeys(equation.outvars, len(layers)))
            layers.append((next(names, f"scan_{len(layers)}"), max(reversed(equation.invars), key=source)))
        for output in filter(calls.__contains__, equation.outvars):
            latest[output] = len(layers)
            layers.append(calls[output])

    sources = [source(taken) for _, taken in layers]
    hidden: dict[str, Var | Literal] = {}
    for (_, taken), earlier in zip(layers, sources, strict=True):
        if earlier >= 0:
            hidden.setdefault(layers[earlier][0], taken)
    last = (
        layers[earlier][0] for index, earlier in enumerate(sources) if earlier >= 0 and index not in sources
    )
    return hidden, tuple(dict.fromkeys(last))
