"""Edits a library's functions in memory: a mutation first, and then the taps that read its signals."""

import ast
import copy
import inspect
import textwrap
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import optax

_OPPOSITES = {"minimum": "maximum", "maximum": "minimum", "min": "max", "zeros_like": "ones_like"}


class Mutation(NamedTuple):
    """Replaces text in a function, as `ast.unparse` prints it. `right` has the stages that count as found."""

    function: str
    old: str
    new: str
    right: tuple[str, ...] = ()
    source: str = "mechanical"


class Tap:
    """Collects a run's signals on the host, and hands each update's to `report`. The parameters end one."""

    def __init__(self, report):
        self.report, self.seen, self.handed = report, defaultdict(list), 0

    def __call__(self, kind, **fields):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(fields)):
            jax.debug.callback(lambda fields: self.keep(kind, fields), fields)
        else:
            self.keep(kind, fields)
            self.hand_over()

    def keep(self, kind, fields):
        self.seen[kind].append(jax.tree.map(_as_array, fields))
        if kind == "params":
            self.seen["ends"].append(len(self.seen["gradient"]))

    def optimizer(self, inner):
        def update(grads, state, params=None):
            updates, state = inner.update(grads, state, params)
            self("gradient", grads=jax.tree.leaves(grads), updates=jax.tree.leaves(updates))
            return updates, state

        return optax.GradientTransformation(inner.init, update)

    def hand_over(self):
        """Report each new update's rollout, minibatches and parameters.

        brax and nnx-ppo compute advantages in the loss, so there the first minibatch stands for the rollout.
        """
        seen, ends = self.seen, self.seen["ends"]
        for index, (start, end) in list(enumerate(zip([0, *ends], ends, strict=False)))[self.handed :]:
            rollout = seen["rollout"][index] if seen["rollout"] else seen["sequences"][start]
            steps = [seen["loss"][step] | seen["gradient"][step] for step in range(start, end)]
            self.handed += 1
            self.report(rollout, steps, seen["params"][index]["params"])


def _as_array(leaf):
    array = np.array(leaf.detach() if hasattr(leaf, "detach") else leaf)
    return array.astype("float32") if array.dtype == "float64" else array


def source_of(owner, name):
    return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(getattr(owner, name)))))


@contextmanager
def edited(library, mutations, tap):
    """Swap in the library's functions, with the mutations and its taps."""
    with ExitStack() as stack:
        for name, owner in library.FUNCTIONS.items():
            source = source_of(owner, name)
            for mutation in mutations:
                if mutation.function == name:
                    assert mutation.old in source, f"{name} has no {mutation.old!r}"
                    source = source.replace(mutation.old, mutation.new, 1)
            tree = ast.parse(source)
            for (function, variable), statements in library.TAPS.items():
                if function == name:
                    _insert_after(tree, variable, ast.parse(statements).body)
            names, defined = vars(inspect.getmodule(getattr(owner, name))), {}
            stack.enter_context(patch.dict(names, tap=tap))
            exec(ast.unparse(tree), names, defined)
            stack.enter_context(patch.object(owner, name, defined[name]))
        yield


def _insert_after(tree, start, statements):
    """Insert after the last statement that begins with this text."""
    places = [
        (statement.lineno, node.body, index)
        for node in ast.walk(tree)
        if isinstance(getattr(node, "body", None), list)
        for index, statement in enumerate(node.body)
        if ast.unparse(statement).startswith(start)
    ]
    _, body, index = max(places, key=lambda place: place[0])
    body[index + 1 : index + 1] = statements


def mechanical(library):
    """List every small slip in the statements of `library.STAGES`, which says what stage each belongs to."""
    for (function, start), stages in library.STAGES.items():
        for statement in ast.walk(ast.parse(source_of(library.FUNCTIONS[function], function))):
            if isinstance(statement, ast.stmt) and (old := ast.unparse(statement)).startswith(start):
                for new in dict.fromkeys(_slips(statement)):
                    yield Mutation(function, old, new, tuple(stages.split()))


def _slips(statement):
    for index, node in enumerate(ast.walk(statement)):
        for change in _changes(node):
            twin = copy.deepcopy(statement)
            target = list(ast.walk(twin))[index]
            target.__class__, target.__dict__ = type(change), vars(change)
            yield ast.unparse(twin)


def _changes(node):
    """Flip a sign, drop or swap operands, or take the opposite function. Weights and epsilons may be any."""
    if isinstance(node, ast.BinOp):
        sides = (node.left, node.right)
        if any(isinstance(side, ast.Constant) and side.value in (0.5, 1e-8) for side in sides):
            return
        yield from (side for side in sides if not isinstance(side, ast.Constant))
        opposite = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
        if type(node.op) in opposite:
            yield ast.BinOp(node.left, opposite[type(node.op)](), node.right)
        if isinstance(node.op, ast.Sub):
            yield ast.BinOp(node.right, node.op, node.left)
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Attribute) and node.attr in _OPPOSITES:
        yield ast.Attribute(node.value, _OPPOSITES[node.attr], node.ctx)
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
