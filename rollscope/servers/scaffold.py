"""`servers init`: copy a template, and the files that all templates share, into a new folder."""

import json
import re
import shutil
from pathlib import Path

from rollscope.core.errors import InputError
from rollscope.datasets import aggregate_metrics
from rollscope.servers.example_data import METRICS, TASKS

_TEMPLATES = Path(__file__).with_name("templates")


def create_server(folder: Path, template: str) -> None:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise InputError(f"{folder} already exists; choose a new folder") from None
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}") from error
    try:
        _fill(folder, template)
    except OSError as error:
        shutil.rmtree(folder)
        raise InputError(f"cannot write in {folder}: {error.strerror}") from error


def _fill(folder: Path, template: str) -> None:
    blanks = {"NAME": re.sub(r"\W", "_", folder.name), "FOLDER": json.dumps(folder.name, ensure_ascii=False)}
    for source in (*_TEMPLATES.glob("shared/**/*"), *_TEMPLATES.glob(f"{template}/**/*")):
        if source.is_file() and "__pycache__" not in (parts := source.relative_to(_TEMPLATES).parts[1:]):
            text = re.sub("__(NAME|FOLDER)__", lambda blank: blanks[blank[1]], source.read_text("utf-8"))
            (target := folder.joinpath(*parts)).parent.mkdir(exist_ok=True)
            target.write_text(text, encoding="utf-8")
    metrics = aggregate_metrics(folder / "data" / TASKS)
    (folder / "data" / METRICS).write_text(json.dumps(metrics, indent=4) + "\n", encoding="utf-8")
