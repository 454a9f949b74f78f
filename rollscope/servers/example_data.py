"""Check a server folder against the folder rules: its README, its examples and their metrics."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from rollscope.core.errors import InputError
from rollscope.datasets import BadLines, aggregate_metrics
from rollscope.datasets.aggregate import EXAMPLES
from rollscope.datasets.read.rows import Row, read_rows
from rollscope.servers.config.schema import AGENTS, MODELS, RESOURCES
from rollscope.servers.folders import dependency_file

TASKS, METRICS, ROLLOUTS = "example.jsonl", "example_metrics.json", "example_rollouts.jsonl"
_EXAMPLE_COUNT = 5


def find_problems(folder: Path) -> list[str]:
    problems: list[str] = []
    if not any(file.name.upper().startswith("README") for file in folder.iterdir()):
        problems.append(f"{folder} has no README")
    try:
        dependency_file(folder)
    except InputError as error:
        problems.append(str(error))

    data = folder / "data"
    if folder.resolve().parent.name in (AGENTS, MODELS) and not data.exists():
        return problems  # these serve other folders' tasks
    problems += [f"{file} is left from a conflict; resolve and delete it" for file in data.glob("*conflict*")]
    task_problems = _check_rows(data / TASKS, _task_problem)
    problems += task_problems or _check_metrics(data / METRICS, aggregate_metrics(data / TASKS))
    return problems + _check_rows(data / ROLLOUTS, _rollout_problem)


def gym_accepts(folder: Path) -> bool:
    """Apply NeMo Gym's looser rules to a folder inside a type folder. They count lines, and parse none."""
    kind, data = folder.resolve().parent.name, folder / "data"
    try:
        dependency_file(folder)
        if kind != RESOURCES:
            return kind in (AGENTS, MODELS)
        counts = {len((data / name).read_bytes().splitlines()) for name in (TASKS, ROLLOUTS)}
        counts.add(json.loads((data / METRICS).read_bytes())[EXAMPLES])
        return counts == {_EXAMPLE_COUNT} and not any(data.glob("*conflict*"))
    except (InputError, OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _check_rows(file: Path, problem_of: Callable[[Row], str | None]) -> list[str]:
    bad_lines = BadLines()
    try:
        rows = list(read_rows(file, bad_lines))
    except InputError as error:
        return [str(error)]
    problems = [str(bad) for bad in bad_lines.examples]
    problems += [f"{file}:{line}: {problem}" for line, row in rows if (problem := problem_of(row))]
    if not problems and len(rows) != _EXAMPLE_COUNT:
        return [f"{file} should have {_EXAMPLE_COUNT} rows, and has {len(rows)}"]
    return problems


def _task_problem(row: Row) -> str | None:
    request = row.get("responses_create_params")
    if not isinstance(request, dict):
        return "responses_create_params must be an object"
    if not isinstance(request.get("input", ""), str | list):
        return "responses_create_params.input must be a string or a list"
    return None


def _rollout_problem(row: Row) -> str | None:
    reward = row.get("reward")
    if not isinstance(reward, int | float) or not abs(reward) < math.inf:
        return f"reward must be a finite number, not {reward!r:.40}"
    return _task_problem(row)


def _check_metrics(file: Path, computed: Row) -> list[str]:
    try:
        stored = json.loads(file.read_bytes())
        differences = list(_differences(stored, computed)) if type(stored) is dict else ["not a JSON object"]
    except OSError as error:
        differences = [str(error.strerror)]
    except (ValueError, RecursionError) as error:
        differences = [f"not valid JSON: {error}"]
    remedy = f"; `rollscope stats data/{TASKS} --json` prints the right metrics"
    return [f"{file}: {'; '.join(differences)}{remedy}"] if differences else []


def _differences(stored: Row, computed: Row) -> Iterator[str]:
    """Compare the statistics, but not the dataset's configuration or an older file's estimated medians."""
    for name, value in computed.items():
        found = stored.get(name)
        if found is None:
            yield f"{name!r} is missing"
        elif name == EXAMPLES or not isinstance(found, dict):
            if found != value:
                yield f"{name!r} is {found}, but the data gives {value}"
        else:
            for figure in value:
                if found.get(figure) != value[figure]:
                    yield f"{figure} of {name!r} is {found.get(figure)}, but the data gives {value[figure]}"
    for name, found in stored.items():
        if name not in computed and isinstance(found, dict) and found.keys() & {"Average", "unique_count"}:
            yield f"{name!r} is not in the data"
