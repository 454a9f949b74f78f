"""`rollscope config`."""

import sys


def config(*config: str) -> None:
    """Print a resolved server configuration, with secrets masked.

    Example: `rollscope config quiz/config.yaml policy_model_name=my-model`

    Args:
        config: YAML files, merged in order, and key=value overrides.
    """
    import yaml

    from rollscope.core.masking import Masker
    from rollscope.servers.config import load_config

    values = load_config(config).values
    unicode = str(sys.stdout.encoding).lower().startswith("utf")  # elsewhere, YAML's escapes lose nothing
    yaml.safe_dump(Masker(values).tree(values), sys.stdout, sort_keys=False, allow_unicode=unicode)
