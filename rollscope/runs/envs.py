"""Which env each stored run is of, and how scores from several envs come onto one scale."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec
import yaml

from rollscope.core.errors import InputError
from rollscope.runs.run import Run

_ENV_SETTING = re.compile(r"(?i)env|environment|task|game|(.*\.)?(env|environment|task)[._]?(id|name)")
_GYM_ID = r"[A-Z][a-z][A-Za-z0-9]*-v\d+"
_BUILT_IN = {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1"}

Scale = tuple[float, float]
"""The scores of an env that count as 0 and as 1."""


def envs_of(runs: Sequence[Run]) -> list[str]:
    """Name each run's env, from its settings or else from its folders. It is empty where neither says."""
    stated = [next((str(run.settings[name]) for name in env_settings(run)), "") for run in runs]
    known = {spelling for env in filter(None, stated) for spelling in (env, _common_name(env))}
    names = [env or _env_in_folders(run, known) for run, env in zip(runs, stated, strict=True)]
    spellings = Counter(map(_common_name, set(names)))
    return [name if spellings[_common_name(name)] == 1 else _common_name(name) for name in names]


def env_settings(run: Run) -> list[str]:
    """List the settings that name the env, such as `env_id`, with the likeliest first."""
    names = (key for key, value in run.settings.items() if _ENV_SETTING.fullmatch(key) and type(value) is str)
    return sorted(names, key=lambda name: ("env" not in name.lower(), len(name)))


def without_env(text: str, env: str) -> str:
    return re.sub(_as_a_word([env, _common_name(env)]), "", text, flags=re.IGNORECASE) if env else text


def _env_in_folders(run: Run, known: Collection[str]) -> str:
    if known and (found := re.findall(_as_a_word(known), run.source, re.IGNORECASE)):
        return next(env for env in sorted(known) if env.lower() == found[-1].lower())
    return next(reversed(re.findall(_GYM_ID, run.source)), "") if run.library else ""


def _as_a_word(names: Collection[str]) -> str:
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return rf"(?<![a-z])(?:{longest_first})(?![a-z\d]|-v\d)"


def _common_name(env: str) -> str:
    """Call an env as Gymnasium does, whichever library ran it."""
    return _BUILT_IN.get(env) or re.sub("^(gymnasium|gymnax|ray):", "", env)


def read_reference(path: Path) -> dict[str, Scale]:
    """Read a YAML or JSON file that gives each env's poor score and its good one."""
    try:
        scales = msgspec.convert(yaml.safe_load(path.read_bytes()), dict[str, Scale], strict=False)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"{path} must have a line such as `CartPole-v1: [22, 500]` for each env: {reason}."
        ) from None
    return {_common_name(env): scale for env, scale in scales.items()}


def reference_of(env: str, reference: Mapping[str, Scale], sign: int) -> Scale:
    if (scale := reference.get(_common_name(env))) is None:
        raise InputError(f"The reference scores lack {env or 'a name for the env of these runs'}.")
    if not (all(map(math.isfinite, scale)) and sign * scale[0] < sign * scale[1]):
        raise InputError(f"The reference scores of {env} must be a poor one and then a better one: {scale}.")
    return scale
