"""The settings of `rollscope train`, from flags and from a YAML file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from cyclopts import Parameter
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from rollscope.cli._validation import explained
from rollscope.core.errors import InputError
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.sweep import Sweep, checked_sweep


def _listed(value: Any) -> Any:
    """`5,50`, `5 50` and `[5, 50]` alike."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items if item is not None for word in str(item).replace(",", " ").split()]


def _as_flags(sweep: Any) -> Any:
    """A file may say `sweep: {learning_rate: [0.0001, 0.001]}`."""
    if isinstance(sweep, dict):
        return [f"{name}={','.join(_listed(values))}" for name, values in sweep.items()]
    return [sweep] if isinstance(sweep, str) else sweep


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value


_COMMAS_OR_SPACES = Parameter(consume_multiple=True, negative=())


class TrainOptions(PPOConfig):
    """PPO's settings, and what is logged."""

    total_steps: Annotated[PositiveInt, BeforeValidator(_number)] = PPOConfig().total_steps
    """Env steps for each seed, such as 300000 or 1e6. Rounded up to whole updates."""
    env: str = "cartpole"
    """cartpole, pendulum, or library:name, such as gymnax:CartPole-v1."""
    env_option: Annotated[tuple[str, ...], Parameter(negative=())] = ()
    """key=value for the env's adapter. May be repeated."""
    sweep: Annotated[tuple[str, ...], BeforeValidator(_as_flags), Parameter(negative=())] = ()
    """setting=values to train side by side, such as learning_rate=1e-4,1e-3. Repeat it for a grid."""
    intervals: Literal["all", "overview"] = "all"
    """With several seeds, the keys whose interval bounds go to TensorBoard, where each is a chart."""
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

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        return self  # flags and a file may each give some of the sizes: `ppo_config` checks them together

    def ppo_config(self) -> PPOConfig:
        return _validated(PPOConfig, self.model_dump(include=set(PPOConfig.model_fields)))

    def ppo_sweep(self) -> Sweep:
        sweep = {}
        for flag in self.sweep:
            name, is_pair, values = flag.partition("=")
            name = name.strip().replace("-", "_")
            if not is_pair or name in sweep:
                raise InputError(f"--sweep takes setting=values, once for each setting, not {flag!r}.")
            sweep[name] = _listed(values)
        return checked_sweep(sweep, self.ppo_config())

    def env_options(self) -> dict[str, Any]:
        if malformed := [option for option in self.env_option if "=" not in option]:
            raise InputError(f"--env-option takes key=value, not {malformed[0]!r}.")
        pairs = (option.split("=", 1) for option in self.env_option)
        return {key: _parsed(value, f"--env-option {key}") for key, value in pairs}

    def over(self, file: Path) -> Self:
        """The file's settings, overridden by those that were set here."""
        try:
            settings = _parsed(file.read_bytes(), str(file)) or {}
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from error
        if not isinstance(settings, dict):
            raise InputError(f"{file} must hold `setting: value` lines, not a {type(settings).__name__}.")
        named = {str(key).replace("-", "_"): value for key, value in settings.items()}
        return _validated(type(self), named | self.model_dump(exclude_unset=True), f"{file}: ")


def _parsed(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error


def _validated(model: Any, settings: dict[str, Any], source: str = "") -> Any:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise InputError(source + explained(error)) from error
