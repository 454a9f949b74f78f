"""Turn hyperparameters, in the many objects that people keep them in, into plain values."""

import dataclasses
import dis
import enum
import functools
import inspect
import math
import re
import zlib
from argparse import Namespace
from collections.abc import Container, Iterable, Iterator, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from rollscope.core.wording import encodable

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_WRAPPED = ("env", "_env")
_LARGEST_ARRAY = 1000


def unpacked(value: Any) -> Any:
    """Return a config object's fields as a mapping or a list, and any other value as it is."""
    if isinstance(value, type):
        return value
    if type(value).__module__.startswith("omegaconf."):
        return _resolved(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    for method in ("model_dump", "to_dict", "as_dict"):  # pydantic, ml_collections, wandb
        if callable(getattr(type(value), method, None)):
            return getattr(value, method)()
    return value


def plain(value: object, _parents: tuple[int, ...] = ()) -> Any:
    """Return the value as strict JSON can hold it, and the same in every process.

    A function comes with the numbers that it was made from, so that two schedules can be told apart.
    """
    if id(value) in _parents:
        return "..."
    child = functools.partial(plain, _parents=(*_parents, id(value)))
    match value := unpacked(value):
        case enum.Enum():
            return value.name or str(value)
        case None | bool() | int():
            return value
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case str():
            return encodable(str(value))
        case Mapping():
            return {encodable(str(key)): child(each) for key, each in value.items()}
        case list() | tuple():
            return [child(each) for each in value]
        case set() | frozenset():
            return sorted(map(child, value), key=str)
        case type():
            return value.__name__
        case functools.partial():
            by_position = {str(index): each for index, each in enumerate(value.args)}
            return child({"function": value.func, **by_position, **value.keywords})
        case FunctionType() if made_from := _made_from(value):
            return child({"function": value.__qualname__.replace(".<locals>", ""), **made_from})
    if hasattr(value, "tolist") and not str(getattr(value, "dtype", "")).startswith("key<"):  # NumPy and JAX
        is_large = getattr(value, "size", 0) > _LARGEST_ARRAY and hasattr(value, "tobytes")
        return (
            f"array {getattr(value, 'shape', ())}, CRC {zlib.crc32(value.tobytes()):08x}"
            if is_large
            else child(value.tolist())
        )
    text = str(getattr(value, "__name__", value))
    is_callable_object = callable(value) and not hasattr(value, "__name__")
    if hasattr(value, "__dict__") and (_ADDRESS.search(text) or is_callable_object):
        return child(attributes(value))
    return encodable(_ADDRESS.sub("", text))


def attributes(value: object) -> dict[str, object]:
    """Return an object's class, its numbers, its public texts and functions, and the env that it wraps."""
    own = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if name in _WRAPPED or (isinstance(each, int | float) if name.startswith("_") else _is_setting(each))
    }
    return {"class": type(value).__name__, **own}


def constructor_values(value: object) -> dict[str, object]:
    """Return the attributes that are named like a parameter of the object's constructors."""
    constructors = (vars(kind).get("__init__") for kind in type(value).__mro__)
    names = (
        name
        for each in constructors
        if inspect.isfunction(each)
        for name in inspect.signature(each).parameters
    )
    return {name: vars(value)[name] for name in names if name in vars(value)}


def env_settings(env: object) -> dict[str, object]:
    """Describe an env of pure functions, whose attributes are all settings, and the wrappers around it."""
    options: dict[str, object] = {}
    wrappers: list[str] = []
    while True:
        own = getattr(env, "__dict__", {})
        kept = {name: each for name, each in own.items() if _is_setting(each) or name == "_config"}
        options = {name.lstrip("_"): each for name, each in kept.items()} | options
        if (inner := next((own[name] for name in _WRAPPED if name in own), None)) is None:
            return {"env": type(env).__name__, "env_options": options, "env_wrappers": wrappers}
        wrappers.append(type(env).__name__)
        env = inner


def layer_settings(layers: Iterable[tuple[tuple[object, ...], object]]) -> dict[str, object]:
    """Describe a network from `nnx.iter_modules`. Of flax's own layers, only sizes and rates are kept."""
    described: dict[str, object] = {}
    for path, layer in layers:
        own = {name: each for name, each in attributes(layer).items() if not name.startswith("_")}
        if type(layer).__module__.startswith("flax."):
            own = {name: each for name, each in own.items() if type(each) in (str, int, float, tuple)}
        described |= {".".join(map(str, path)): own} if path else own
    return described


def flattened(settings: Mapping[str, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested settings with its path."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, separator, f"{prefix}{key}{separator}")
        else:
            yield prefix + key, value


def _is_setting(value: object) -> bool:
    """Tell a hyperparameter from state, such as a buffer or a list of results."""
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    is_number = getattr(value, "shape", None) == () and hasattr(value, "dtype")
    return is_number or isinstance(value, int | float | str | enum.Enum | FunctionType | functools.partial)


def _made_from(function: FunctionType) -> dict[str, object]:
    """Return what a function has captured and, if it is the user's own, the other numbers that it reads."""
    code = function.__code__
    captured: dict[str, object] = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:  # the variable was never set
            continue
    if re.search(r"[/\\](site|dist)-packages[/\\]", code.co_filename):
        return _settings_in(captured, None)
    in_module = {name: function.__globals__.get(name) for name in code.co_names}
    captured |= {name: value for name, value in in_module.items() if not callable(value)}
    parameters = inspect.signature(function).parameters.values()
    captured |= {each.name: each.default for each in parameters if each.default is not each.empty}
    captured["constants"] = tuple(each for each in code.co_consts if type(each) in (int, float)) or None
    # What it changes is state, such as a count of its calls.
    stored = {each.argval for each in dis.get_instructions(code) if each.opname.startswith("STORE_")}
    grows_a_list = bool({"append", "extend", "pop"} & set(code.co_names))
    captured = {
        name: value
        for name, value in captured.items()
        if name not in stored and not (grows_a_list and isinstance(value, list))
    }
    # Of a whole config, only the entries that the code names are part of it, and not the seed.
    return _settings_in(captured, {*captured, *code.co_names, *code.co_consts})


def _settings_in(values: Mapping[Any, object], names: Container[object] | None) -> dict[str, object]:
    """Keep the hyperparameters among nested values: all of them, or those under the given names."""
    kept: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(name, str) and names is not None and name not in names:
            continue
        if isinstance(value := unpacked(value), Mapping):
            if nested := _settings_in(value, names):
                kept[name] = nested
        elif isinstance(value, list | tuple) and all(map(_is_setting, value)):
            kept[name] = dict(enumerate(value)) if any(map(callable, value)) else value
        elif _is_setting(value):
            kept[name] = value
    return kept


def _resolved(config: Any) -> Any:
    """Resolve a config's interpolations. One that fails, as Hydra's do outside a job, stays as written."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    written: Any = OmegaConf.to_container(config)
    for key in written if isinstance(written, dict) else range(len(written)):
        try:
            written[key] = unpacked(config[key])
        except OmegaConfBaseException:
            continue
    return written
