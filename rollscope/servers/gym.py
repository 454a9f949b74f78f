"""What a server that is written with NeMo Gym's library expects of its launcher."""

import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from rollscope.core.errors import InputError
from rollscope.datasets.read.rows import Json
from rollscope.servers.config.schema import AGENTS, Config, RaySettings, Settings, parse
from rollscope.servers.config.sources import is_gym_checkout

CONFIG_ROUTE, RAY_ADDRESS = "/global_config_dict_yaml", "ray_head_node_address"

PYTHON = ">=3.13.14,<3.14"
# A cluster and its clients need one version of Ray. `start_local_ray` is known to keep this one on loopback.
_RAY = "ray[default]==2.61.0"
_LIBRARY = re.compile(
    rb"""^\s*(from|import) +nemo_gym\b|^[^#\n]*(^|-e +|["'])nemo-gym(?![\w-])""", re.MULTILINE
)
_LONGEST_VARIABLE = 2**17 - 32  # Linux's limit, less the name


def uses_gym(folder: Path) -> bool:
    """Say whether a server uses the library, whose servers all join a Ray cluster or start their own."""
    return any(map(_LIBRARY.search, _sources(folder)))


def reads_gym_variables(folder: Path) -> bool:
    return any(_LIBRARY.search(source) or b"NEMO_GYM_CONFIG_" in source for source in _sources(folder))


def shared_requirements(values: Settings) -> list[str]:
    listed = values.get("head_server_deps") or [_RAY]
    if not isinstance(listed, list):
        raise InputError(f"head_server_deps must be a list of requirements, such as ['{_RAY}']")
    return list(map(str, listed))


def ray_settings(config: Config) -> RaySettings:
    if address := config.values.get(RAY_ADDRESS):
        return parse(RaySettings, {"address": address}, RAY_ADDRESS)
    return config.ray or RaySettings()


def with_defaults(values: Settings, folder: Path, ports: Sequence[int]) -> Settings:
    """Add what Gym's own launcher adds and its servers read."""
    values = {"dry_run": False, "port_range_low": 10_001, "port_range_high": 20_000} | values
    values["disallowed_ports"] = list(ports)
    root = next(filter(is_gym_checkout, folder.parents), Path.cwd())
    for name in ("results", "cache"):  # absolute, since each server runs in its own folder
        chosen = values.get(f"{name}_dir") or root / name
        values[f"{name}_dir"] = str(Path(chosen).expanduser().resolve())
    shared = ("skip_verification", "skip_verification_reward")
    for_agents = {key: values[key] for key in shared if values.get(key) is not None}
    for name, instance in values.items():
        if isinstance(instance, dict) and AGENTS in instance:
            values[name] = {AGENTS: {key: for_agents | own for key, own in instance[AGENTS].items()}}
    return values


def variables_for(instance: str, values: Settings) -> dict[str, str]:
    text = as_yaml(values)
    if (size := len(text.encode())) > _LONGEST_VARIABLE:
        raise InputError(
            f"{instance} reads the configuration from one variable, which holds {_LONGEST_VARIABLE:,} bytes. "
            f"This configuration has {size:,}: start fewer servers at a time"
        )
    return {"NEMO_GYM_CONFIG_DICT": text, "NEMO_GYM_CONFIG_PATH": instance}


def as_yaml(values: Settings) -> str:
    return OmegaConf.to_yaml(_escaped(values))


def _escaped(node: Json) -> Json:
    """Escape `${...}` in what is plain text by now, since Gym resolves it once more."""
    if isinstance(node, dict):
        return {key: _escaped(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_escaped, node))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node


def _sources(folder: Path) -> list[bytes]:
    files = [*folder.glob("*.py"), folder / "requirements.txt", folder / "pyproject.toml"]
    return [file.read_bytes() for file in files if file.is_file()]
