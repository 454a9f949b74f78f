"""Hidden activations of any nnx or linen network, without editing it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, struct
from jax.extend.core import Literal, Var

from rollscope.core.errors import InputError
from rollscope.reducers.tree import Tree

try:
    from jax.extend.core import get_opaque_trace_state
except ImportError:  # before jax 0.10
    from jax.core import get_opaque_trace_state

Call = tuple[str, jax.Array, jax.Array]
"""A layer's path, input and output."""


class Activations(struct.PyTreeNode):
    """What a network's hidden layers pass on.

    Attributes:
        hidden: `[batch, ..., units]` by layer, in the order of the forward pass.
        last: The layers that feed an output head.
    """

    hidden: OrderedDict[str, jax.Array]
    last: tuple[str, ...] = struct.field(pytree_node=False)


def capture_activations(network: nnx.Module | linen.Module, *args: Tree, **kwargs: Tree) -> Activations:
    """Call a copy of `network`, and keep what each hidden layer passes on. It works inside `jit`.

    An nnx module takes the arguments of its call. A linen module takes those of its `apply`, which begin with
    its variables.

    A layer is a module that owns a matrix of weights. Nonlinearities are plain functions and cannot be
    hooked, so a layer's activation is read where the next layer takes it in. Layers that the network runs
    under a transform of its own, such as `nnx.scan`, are left out.
    """
    if not isinstance(network, nnx.Module | linen.Module):
        raise InputError(f"capture_activations needs an nnx or linen module, not {type(network).__name__}.")
    recorded = _linen_calls if isinstance(network, linen.Module) else _nnx_calls
    paths: list[str] = []

    def forward() -> list[tuple[jax.Array, jax.Array]]:
        calls = recorded(network, args, kwargs)
        paths[:] = [path for path, _, _ in calls]
        return [(taken, given) for _, taken, given in calls]

    sources = _sources(forward)
    hidden: OrderedDict[str, jax.Array] = OrderedDict()
    last = []
    for call, (source, (taken, _)) in enumerate(zip(sources, forward(), strict=True)):
        if source is not None:
            hidden.setdefault(paths[source], taken)
            if call not in sources:
                last.append(paths[source])
    return Activations(hidden, tuple(dict.fromkeys(last)))


def _linen_calls(network: Any, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Call]:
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
        method: Callable[..., Tree], args: tuple[Tree, ...], kwargs: dict[str, Tree], context: Any
    ) -> Tree:
        given, module = method(*args, **kwargs), context.module
        taken = [value for value in (*args, *kwargs.values()) if hasattr(value, "shape")]
        is_call = context.method_name == "__call__" and module.path and get_opaque_trace_state() == trace
        if is_call and taken and isinstance(given, jax.Array):
            weights = linen.meta.unbox(dict(module.variables.get("params", {}))).values()
            if any(getattr(weight, "ndim", 0) >= 2 for weight in weights):
                calls.append(("/".join(module.path), jnp.asarray(taken[0]), given))
        return given

    with linen.intercept_methods(record):
        network.apply(*args, **{"mutable": True, **kwargs})  # such as batch statistics, which are dropped
    return calls


def _nnx_calls(network: Any, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> list[Call]:
    copy: Any = nnx.clone(network)
    calls: list[Call] = []
    trace = get_opaque_trace_state()

    def recorder(path: str) -> Callable[[jax.Array, object], None]:
        def record(taken: jax.Array, given: object) -> None:
            if isinstance(given, jax.Array) and get_opaque_trace_state() == trace:
                calls.append((path, jnp.asarray(taken), given))

        return record

    for path, module in list(nnx.iter_modules(copy)):
        weights = [value for value in vars(module).values() if isinstance(value, nnx.Param)]
        if path and callable(module) and any(jnp.ndim(weight.get_value()) >= 2 for weight in weights):
            object.__setattr__(module, "__class__", _recording(type(module)))
            object.__setattr__(module, "rollscope_record", recorder("/".join(map(str, path))))
    nnx.capture(copy, nnx.Intermediate)(*args, **kwargs)  # gives `sow` somewhere to go
    return calls


@cache
def _recording(layer: Any) -> type:
    class Recording(layer):
        def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
            given = super().__call__(*args, **kwargs)
            if taken := [value for value in (*args, *kwargs.values()) if hasattr(value, "shape")]:
                self.rollscope_record(taken[0], given)
            return given

    return Recording


def _sources(forward: Callable[[], list[tuple[jax.Array, jax.Array]]]) -> list[int | None]:
    """For each call, the latest earlier call on which its input depends."""
    program = jax.make_jaxpr(forward)().jaxpr
    inputs, outputs = program.outvars[0::2], program.outvars[1::2]
    made_by = {variable: call for call, variable in enumerate(outputs) if not isinstance(variable, Literal)}
    latest: dict[Var, int] = {}

    def source(variable: Var | Literal) -> int | None:
        return None if isinstance(variable, Literal) else made_by.get(variable, latest.get(variable))

    for equation in program.eqns:
        if found := [call for call in map(source, equation.invars) if call is not None]:
            latest.update(dict.fromkeys(equation.outvars, max(found)))
    return [source(variable) for variable in inputs]
