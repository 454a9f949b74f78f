"""Diagnose the rollout files that a trainer has written."""

import shlex
from pathlib import Path

from rollscope.cli._arguments import RolloutOptions
from rollscope.cli._datasets import config_of
from rollscope.cli._printing import tell_problems
from rollscope.core.errors import InputError
from rollscope.datasets.read.files import files_among
from rollscope.datasets.read.rows import BadLines, read_rows
from rollscope.datasets.replay import replay_files
from rollscope.diagnosis.summary import Diagnosis, diagnoses_of

_FIELDS = {"reward", "score", "completion", "traces", "messages", "responses_create_params"}


def rollouts_at(path: Path, reward_key: str | None) -> Path | None:
    """Find the rollouts in a file, a folder or TRL's output folder, unless that is a stored run."""
    path = path.expanduser()
    try:
        if path.match("metrics*.jsonl") or (path / "metrics.jsonl").exists():
            return None
        path = path / "completions" if (path / "completions").is_dir() else path
        files = [name for name in files_among([str(path)]) if Path(name).is_file()]
        _, row = next((row for name in files[:1] for row in read_rows(name, BadLines())), (0, {}))
    except (InputError, OSError):
        return None  # reading it as a run will say what is wrong
    return path if row and (reward_key or row.keys() & _FIELDS) else None


def diagnose_rollouts(path: Path, options: RolloutOptions) -> list[Diagnosis]:
    given = vars(options) | {"reward_weights": ",".join(options.reward_weights or ()) or None}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    viewer = shlex.join(["rollscope", "view", str(path), *flags])
    histories, notes, bad_lines = replay_files(path, config_of(options), viewer)
    tell_problems(bad_lines, notes)
    return diagnoses_of(histories, {})
