"""Turn YAML files and `key=value` overrides into one validated configuration, by NeMo Gym's rules."""

from collections.abc import Sequence

from rollscope.core.errors import InputError
from rollscope.core.masking import Masker
from rollscope.servers.config.resolving import resolve
from rollscope.servers.config.schema import Config, validate
from rollscope.servers.config.sources import merge_sources, yaml_errors_in


def load_config(arguments: Sequence[str]) -> Config:
    merged, files = merge_sources(arguments)
    with yaml_errors_in("configuration"):
        values = resolve(merged)
    try:
        return validate(values, files)
    except InputError as error:
        raise InputError(Masker(values).text(str(error))) from None
