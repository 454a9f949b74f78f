"""Every public name, signature and flag is promised for good. After adding one, run this module."""

import enum
import importlib
import inspect
import re
from dataclasses import fields
from pathlib import Path

from pydantic import BaseModel

from rollscope import MetricsCallback, Monitor, Reporter
from rollscope.cli import _COMMANDS, _app
from rollscope.core.errors import InputError
from rollscope.ppo.policy import Policy
from rollscope.ppo.trainer import FitResult
from tests.helpers import one_env, output_of, python

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = (
    "",
    *(".callbacks", ".datasets", ".envs", ".loggers", ".ppo.distributions"),
    *(
        f".integrations.{name}"
        for name in ("brax", "nnx_ppo", "optax", "rllib", "rsl_rl", "sb3", "scan", "torch")
    ),
)


def exported(suffix):
    module = importlib.import_module(f"rollscope{suffix}")
    return {name: getattr(module, name) for name in module.__all__}


def signature(function):
    def shown(parameter):
        default = parameter.default
        plain = default is parameter.empty or isinstance(
            default, str | int | float | tuple | enum.Enum | None
        )
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    return str(inspect.Signature([shown(each) for each in inspect.signature(function).parameters.values()]))


def lines_for(name, value):
    if isinstance(value, enum.EnumType):
        return [f"{name}.{member}" for member in value.__members__]
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return [
            f"{name}.{key}" + f"={field.default!r}" * (not field.is_required())
            for key, field in value.model_fields.items()
        ]
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return [name]
    methods = vars(value).items() if inspect.isclass(value) and "callbacks." not in value.__module__ else ()
    own = {key: getattr(value, key) for key, _ in methods if not key.startswith("_") and key != "replace"}
    return [
        name + signature(value),
        *(f"{name}.{key}{signature(each)}" for key, each in own.items() if inspect.isroutine(each)),
        *(f"{name}.{key}" for key, each in own.items() if isinstance(each, property)),
    ]


def flags(app, path):
    if app.default_command:
        yield from (
            f"{path} {name}" for argument in app.assemble_argument_collection() for name in argument.names
        )
    for name in app:
        if not name.startswith("-"):
            yield from flags(app[name], f"{path} {name}")


def surface():
    lines = list(flags(_app(_COMMANDS), "rollscope"))
    for suffix in MODULES:
        for name, value in exported(suffix).items():
            lines += lines_for(f"rollscope{suffix}.{name}", value)
    return sorted({re.sub(r"<Level\.(\w+): \d+>", r"\1", line) for line in lines if not line.endswith("*")})


def test_the_public_surface_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_what_the_manual_teaches_beside_those_names():
    monitor, rollout = Monitor([MetricsCallback("episodes")]), one_env([1, 2])
    saved = monitor.observe(monitor.init(rollout=rollout), rollout=rollout).carry
    with Reporter(monitor, []) as first:
        assert (first.step, first.stop_reason) == (0, None)
    with Reporter(monitor, [], run_id=first.run_id, resume_step=2) as second:
        state = monitor.init(rollout=rollout).replace(carry=saved)
        second.report(monitor.drain(monitor.observe(state, rollout=rollout))[1])
    assert (second.run_id, second.step) == (first.run_id, 4)

    assert issubclass(InputError, ValueError)
    assert signature(Policy.act) == "(self, obs, memory=None, key=None)"
    assert [field.name for field in fields(FitResult)][:4] == ["policy", "step", "scalars", "stop_reason"]


def test_records_loggers_and_datasets_load_neither_jax_nor_a_tracker():
    code = (
        "import sys, rollscope.loggers, rollscope.datasets; from rollscope import ALL, PPOConfig, Record;"
        "print(sorted({'jax', 'wandb', 'tensorboardX'} & set(sys.modules)))"
    )
    assert output_of(python("-c", code)).strip() == "[]"


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
