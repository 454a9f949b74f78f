"""The settings of `rollscope train`, from flags and from a YAML file."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar, get_args, get_origin

import yaml
from cyclopts import Parameter
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollscope.cli._arguments import Repeated
from rollscope.cli._validation import explained
from rollscope.core.errors import InputError
from rollscope.core.masking import MASK, Masker
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.sweep import Sweep, checked_sweep

if TYPE_CHECKING:
    from rollscope.envs.vector import BaseEnv

_Config = TypeVar("_Config", bound=PPOConfig)


def _listed(value: object) -> list[str]:
    """Read `5,50`, `5 50` and `[5, 50]` alike."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items if item is not None for word in str(item).replace(",", " ").split()]


def _as_flags(sweep: object) -> object:
    """Turn a file's `sweep: {learning_rate: [0.0001, 0.001]}` into the values of flags."""
    if isinstance(sweep, dict):
        return [f"{name}={','.join(_listed(values))}" for name, values in sweep.items()]
    return [sweep] if isinstance(sweep, str) else sweep


class _ExponentLoader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, in which `1e-3` is text."""


_ExponentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_COMMAS_OR_SPACES = Parameter(consume_multiple=True, negative=())


class TrainOptions(PPOConfig):
    """PPO's settings, and what is logged."""

    total_steps: PositiveInt = PPOConfig().total_steps
    """Env steps for each seed, such as 300000 or 1e6. Rounded up to whole updates."""
    env: str = "cartpole"
    """cartpole, pendulum, library:name such as gymnax:CartPole-v1, or module:Class for your own."""
    env_option: Repeated = ()
    """key=value for the env's adapter. May be repeated."""
    sweep: Annotated[Repeated, BeforeValidator(_as_flags)] = ()
    """setting=values to train side by side, such as learning_rate=1e-4,1e-3. Repeat it for a grid.
    With env=a,b the envs train in turn, each in a folder of its own."""
    intervals: Literal["all", "overview"] = "overview"
    """With several seeds, the keys whose intervals go to TensorBoard. With all, each bound is a chart."""
    level: Annotated[str, BeforeValidator(lambda level: ",".join(_listed(level)))] = "all"
    """What to log: all, basic, none, or flags such as losses,weights or all,~layers."""
    percentiles: Annotated[
        tuple[Annotated[float, Field(ge=0, le=100)], ...], BeforeValidator(_listed), _COMMAS_OR_SPACES
    ] = ()
    """Such as 5,50,95."""
    histograms: bool = False
    """Log a histogram of every array."""
    report_every: PositiveInt | Literal["auto"] = 1
    """Updates for each report, or auto for as many as keep reports to about 1% of the time."""
    episode_window: NonNegativeInt = 0
    """Top a report up to this many episodes with the latest earlier ones."""
    on_alarm: Literal["warn", "stop", "raise"] = "warn"
    """What follows a health alarm."""
    eval_every: PositiveInt | None = None
    """Env steps between evaluations."""
    eval_at_start: bool = False
    """With --eval-every, also evaluate the untrained policy."""
    video_every: PositiveInt | None = None
    """Env steps between videos."""
    checkpoint_every: PositiveInt | None = None
    """Env steps between checkpoints. The default is a tenth of the run."""
    devices: PositiveInt = 1
    """Local devices over which to split the envs."""
    project: str = "rollscope"
    """The wandb project."""
    hidden_sizes: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed), _COMMAS_OR_SPACES] = (64, 64)
    """Layers of the actor, and of the separate critic."""
    conv_channels: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed), _COMMAS_OR_SPACES] = ()
    """Convolutions for image observations, such as 16,32, before the hidden layers."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("it takes a value, not true or false")
        if value is None and info.field_name == "hidden_sizes":
            raise ValueError("give the layers' sizes, or [] for no hidden layer")
        if not isinstance(value, str) or field.annotation is str or get_origin(field.annotation) is tuple:
            return value
        if value.lower() in ("none", "null") and type(None) in get_args(field.annotation):
            return None
        return float(value) if re.fullmatch(r"[\d.]+e\+?\d+", value.lower()) else value.lower()

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        return self  # flags and a file may each give some of the sizes: `ppo_config` checks them together

    def ppo_config(self) -> PPOConfig:
        return _validated(PPOConfig, self.model_dump(include=set(PPOConfig.model_fields)))

    def ppo_sweep(self) -> Sweep:
        sweep = {name: values for name, values in self._swept().items() if name != "env"}
        return checked_sweep(sweep, self.ppo_config())

    def by_env(self) -> dict[str, Self]:
        """Split a sweep over envs into the options of each, by the name of its folder."""
        swept = self._swept()
        if (envs := swept.pop("env", None)) is None:
            return {}
        rest = tuple(f"{name}={','.join(values)}" for name, values in swept.items())
        runs = {folder_name(env): self.model_copy(update={"env": env, "sweep": rest}) for env in envs}
        if not envs or len(runs) < len(envs):
            raise InputError(f"The sweep over env needs a list of distinct names, not {envs}.")
        return runs

    def env_options(self) -> dict[str, object]:
        texts = self._texts().items()
        return {key: _parsed(text, f"--env-option {key}", _ExponentLoader) for key, text in texts}

    def make_env(self) -> "BaseEnv":
        from rollscope.envs import make

        if lacking := [key for key, text in self._texts().items() if MASK in text]:
            flags = " ".join(f"--env-option {key}=..." for key in lacking)
            raise InputError(f"Secrets are not stored with a run. Give this again: {flags}")
        if str(Path.cwd()) not in sys.path:  # for module:Class, since a command does not look there
            sys.path.append(str(Path.cwd()))
        return make(self.env, **self.env_options())

    def as_yaml(self) -> str:
        """Write the settings as `--config` takes them, with secrets masked."""
        texts = [f"{key}={text}" for key, text in self._stored_texts().items()]
        return yaml.safe_dump(self.model_dump(mode="json") | {"env_option": texts})

    def secret_options(self) -> list[str]:
        """Name the env options that the stored settings hold only masked."""
        return [key for key, text in self._stored_texts().items() if MASK in text]

    def over(self, file: Path) -> Self:
        """Return the file's settings, overridden by those that were set here. Env options merge by key."""
        try:
            settings = _parsed(file.read_bytes(), str(file)) or {}
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from error
        if not isinstance(settings, dict):
            raise InputError(f"{file} must hold `setting: value` lines, not a {type(settings).__name__}.")
        named = {str(key).replace("-", "_"): value for key, value in settings.items()}
        overrides = self.model_dump(exclude_unset=True, exclude={"env_option"})
        merged = _validated(type(self), named | overrides, f"{file}: ")
        texts = merged._texts() | self._texts()
        return merged.model_copy(update={"env_option": tuple(f"{key}={text}" for key, text in texts.items())})

    def _swept(self) -> dict[str, list[str]]:
        swept = {}
        for flag in self.sweep:
            name, is_pair, values = flag.partition("=")
            name = name.strip().replace("-", "_")
            if not is_pair or name in swept:
                raise InputError(f"--sweep takes setting=values, once for each setting, not {flag!r}.")
            swept[name] = _listed(values)
        return swept

    def _texts(self) -> dict[str, str]:
        """Return each env option's value as it was typed."""
        if malformed := [option for option in self.env_option if "=" not in option]:
            raise InputError(f"--env-option takes key=value, not {malformed[0]!r}.")
        return {key: text for key, _, text in (option.partition("=") for option in self.env_option)}

    def _stored_texts(self) -> dict[str, str]:
        values = self.env_options()
        shown = Masker(values).tree(values)
        return {
            key: text if repr(shown[key]) == repr(values[key]) else json.dumps(shown[key], default=str)
            for key, text in self._texts().items()
        }


def folder_name(env: str) -> str:
    """Make an env's name fit for a folder."""
    return re.sub(r"\W+", "-", env)


def _parsed(text: str | bytes, source: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> object:
    try:
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def _validated(model: type[_Config], settings: dict[str, object], source: str = "") -> _Config:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise InputError(source + explained(error)) from error
