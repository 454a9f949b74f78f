"""Reword the errors of YAML and OmegaConf. Theirs may quote a secret, so ours give only place and cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from rollscope.core.errors import InputError


@contextmanager
def blaming(source: object) -> Iterator[None]:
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
        raise InputError(
            f"{source}: {error.full_key}: bad `${{...}}`; write `\\${{` for plain text"
        ) from None
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        place = getattr(error, "full_key", None)
        raise InputError(": ".join(filter(None, [str(source), place, str(error).splitlines()[0]]))) from None
