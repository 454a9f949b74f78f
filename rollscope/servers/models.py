"""Know which model is behind an agent, so that a resumed file never mixes two."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rollscope.datasets.read.rows import Json, Row
from rollscope.servers.config.schema import MODELS, references
from rollscope.servers.tasks import CONFIGURED_MODEL, agent_named_in

_NAMES_A_MODEL = re.compile(r"(^|_)model(_name|_id|_path)?$")


def configured_model(agent: str, config: Mapping[str, Any]) -> str | None:
    """Give the model names in the settings of an agent and its model servers. URLs may change."""
    servers = [str(each["name"]) for _, each in references(config[agent], agent) if each["type"] == MODELS]
    names = {
        value
        for instance in (agent, *servers)
        for folders in config[instance].values()
        for settings in folders.values()
        for key, value in settings.items()
        if _NAMES_A_MODEL.search(key) and isinstance(value, str) and value
    }
    return ", ".join(sorted(names)) or None


class _Source(NamedTuple):
    field: str
    agent: str | None
    asked_for: str | None  # a task may choose its own model

    def overlaps(self, other: "_Source") -> bool:
        """Say whether two agents may be the same. One that was given as a URL has no name, and may be any."""
        same_agent = self.agent == other.agent or None in (self.agent, other.agent)
        return same_agent and (self.field, self.asked_for) == (other.field, other.asked_for)


class ModelLedger:
    """The models of a file's scored rollouts, as configured and as the replies name them."""

    def __init__(self) -> None:
        self._names: defaultdict[_Source, set[str]] = defaultdict(set)
        self._checked: set[_Source] = set()

    def add(self, row: Row) -> None:
        for source, name in _models_in(row):
            self._names[source].add(name)

    def change_in(self, row: Row) -> str | None:
        """Describe a change of model in an agent's first row. Later, a router may well name another."""
        for source, name in _models_in(row):
            if source not in self._checked:
                earlier = {
                    old for other, names in self._names.items() if source.overlaps(other) for old in names
                }
                if earlier and name not in earlier:
                    return f"the model {_listed(earlier)}, and {source.field} is now {name!r}"
                self._checked.add(source)
        return None

    def mixtures(self) -> list[str]:
        return [_listed(names) for names in self._names.values() if len(names) > 1]


def _models_in(row: Row) -> Iterator[tuple[_Source, str]]:
    agent = agent_named_in(row)
    if configured := row.get(CONFIGURED_MODEL):
        yield _Source("the configured one", agent, None), str(configured)
    if replied := _model_of(row.get("response")):
        yield _Source("the one that replies", agent, _model_of(row.get("responses_create_params"))), replied


def _model_of(node: Json) -> str | None:
    return str(node["model"]) if isinstance(node, dict) and node.get("model") else None


def _listed(names: set[str]) -> str:
    return " and ".join(map(repr, sorted(names)))
