"""Merge the named files, the files that they pull in, `env.yaml` and the overrides, in that order."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from rollscope.core.errors import InputError
from rollscope.servers.config.schema import Settings, defines_server
from rollscope.servers.terminal import say

_INCLUDES, _ENV_FILE = "config_paths", "env.yaml"


def merge_sources(arguments: Sequence[str]) -> tuple[Settings, list[Path]]:
    """Return the merged values, with `${...}` still in them, and the files that they came from."""
    overrides = [argument for argument in arguments if "=" in argument and not _is_file(argument)]
    named = [Path(argument) for argument in arguments if argument not in overrides]
    include_overrides = [override for override in overrides if _key_of(override) == _INCLUDES]
    named += _take_includes(_overridden(DictConfig({}), include_overrides), "the command line", named)

    env = _read_env_file(named)
    if not named and env:
        named = env.includes
    if not named:
        raise InputError("give at least one YAML file; `rollscope servers init FOLDER` writes one")
    files = _with_includes(named)
    if env and all(file.path.resolve() != env.path.resolve() for file in files):
        files.append(env)

    merged = DictConfig({})
    for file in files:
        with yaml_errors_in(file.path):
            merged.merge_with(file.values)
    _overridden(merged, [override for override in overrides if override not in include_overrides])
    return cast(Settings, OmegaConf.to_container(merged)), [file.path for file in files]


def search_roots(files: Sequence[Path]) -> list[Path]:
    """List where a relative path is looked up. One of the folders above a file of Gym's is its checkout."""
    extra = [Path(root) for root in os.environ.get("NEMO_GYM_EXTRA_ROOTS", "").split(os.pathsep) if root]
    return [*extra, Path.cwd(), *(parent for file in files for parent in file.resolve().parents)]


def is_gym_checkout(folder: Path) -> bool:
    return _is_file(folder / "nemo_gym" / "__init__.py")


@contextmanager
def yaml_errors_in(source: object) -> Iterator[None]:
    """Reword the errors of YAML and OmegaConf as a place and a cause, since theirs may quote a secret."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{source}: its values are nested too deeply, or one contains itself") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        text = getattr(error.problem_mark, "buffer", None) or ""
        hint = " (the file has a no-break space)" if "\xa0" in text else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{source}: not YAML text in UTF-8 or UTF-16") from None
    except GrammarParseError as error:
        advice = "write `\\${` for plain text"
        raise InputError(f"{source}: {error.full_key}: bad `${{...}}`; {advice}") from None
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        place = getattr(error, "full_key", None)
        raise InputError(": ".join(filter(None, [str(source), place, str(error).splitlines()[0]]))) from None


@dataclass
class _File:
    path: Path
    values: DictConfig
    includes: list[Path]
    loaded: list[Self] = field(default_factory=list)  # those includes that no other file reached first

    @classmethod
    def read(cls, path: Path) -> Self:
        with yaml_errors_in(path):
            content = path.read_bytes()  # given bytes, the YAML parser honours a BOM
            # OmegaConf would take plain text, such as a .env file, for one long key.
            if not isinstance(yaml.compose(content), yaml.MappingNode | None):
                raise ValueError("expected a mapping, with lines such as `name: value`")
            values = cast(DictConfig, OmegaConf.load(io.BytesIO(content)))
        return cls(path, values, _take_includes(values, path, [path]))

    def in_merge_order(self) -> Iterator[Self]:
        for file in self.loaded:
            yield from file.in_merge_order()
        yield self


def _with_includes(named: Sequence[Path]) -> list[_File]:
    """Merge a file with those that it includes. One that comes twice counts at its shallowest place."""
    roots = [_File.read(path) for path in named]
    queue, seen = roots.copy(), {file.path.resolve() for file in roots}
    for file in queue:
        for path in file.includes:
            if path not in seen:
                seen.add(path)
                file.loaded.append(_File.read(path))
        queue += file.loaded
    try:
        TopologicalSorter({file.path.resolve(): file.includes for file in queue}).prepare()
    except CycleError as error:
        cycle = " -> ".join(map(os.path.relpath, reversed(error.args[1])))
        raise InputError(f"{_INCLUDES} form a cycle: {cycle}") from None
    with yaml_errors_in(_INCLUDES):
        return [file for root in roots for file in root.in_merge_order()]


def _take_includes(values: DictConfig, source: object, near: Sequence[Path]) -> list[Path]:
    """Remove `config_paths` from the values, and find the files that it lists."""
    with yaml_errors_in(source):
        listed = values.pop(_INCLUDES, None) or []
        names = list(listed) if OmegaConf.is_list(listed) else listed
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{source}: {_INCLUDES} must be a list of files, such as [a.yaml, b.yaml]")
    roots, found = search_roots(near), []
    for name in names:
        path = next(filter(_is_file, (root / Path(name).expanduser() for root in roots)), None)
        if path is None:
            raise InputError(
                f"{source}: {_INCLUDES} names {name}, which is neither here, "
                "nor above the file that names it, nor under NEMO_GYM_EXTRA_ROOTS"
            )
        found.append(path.resolve())
    return found


def _read_env_file(named: Sequence[Path]) -> _File | None:
    folders = [Path(), *filter(is_gym_checkout, search_roots(named))]
    path = next(filter(_is_file, (folder / _ENV_FILE for folder in folders)), None)
    if path is None or path.resolve() in map(Path.resolve, named):
        return None
    file = _File.read(path)
    values = cast(Settings, OmegaConf.to_container(file.values))
    # The name is also a natural one for a conda environment, and for the config of another RL environment.
    if isinstance(values.get("dependencies"), list) or any(map(defines_server, values.values())):
        say(f"{path} is left out, as it defines servers or a conda environment. To use it, name it last.")
        return None
    say(f"Using {path}.")
    return file


def _overridden(values: DictConfig, overrides: Sequence[str]) -> DictConfig:
    for override in overrides:
        key = _key_of(override)
        with yaml_errors_in(f"override {key}"):
            values.merge_with_dotlist([f"{key}={_as_yaml(override.partition('=')[2])}"])
    return values


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")  # Hydra puts + or ++ before a new key


def _as_yaml(value: str) -> str:
    """Respell Hydra's `{a:1}` with a space after the colon, since YAML would read a key `a:1`."""
    if not value.startswith(("{", "[")):
        return value
    yaml.compose(value)  # raises on a depth at which OmegaConf's parser, which is in C, would crash
    starts = [token.start_mark.index for token in yaml.scan(value) if isinstance(token, yaml.ValueToken)]
    events: Iterator[Any] = yaml.parse(value)
    for key, after in pairwise(events):
        unquoted = all(isinstance(event, yaml.ScalarEvent) and not event.style for event in (key, after))
        if unquoted and ":" in key.value and not after.value:
            starts.append(key.start_mark.index)
    for start in sorted(starts, reverse=True):
        value = value[:start] + value[start:].replace(":", ": ", 1)
    return value


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises on an override too long for a file's name)
