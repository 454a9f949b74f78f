"""`rollscope diagnose` for the rollout files that a trainer has written."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollscope.cli._datasets import settings, tell_problems, weights_in
from rollscope.core.errors import InputError
from rollscope.datasets import BadLines, ProfileConfig
from rollscope.datasets.read.files import files_among
from rollscope.datasets.read.rows import read_rows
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


def diagnose_rollouts(
    path: Path, reward_weights: Sequence[str] | None, options: Mapping[str, str | float | None]
) -> list[Diagnosis]:
    config = settings(ProfileConfig, reward_weights=weights_in(reward_weights), **options)
    given = {**options, "reward_weights": ",".join(reward_weights or ()) or None}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    histories, notes, bad_lines = replay_files(
        path, config, shlex.join(["rollscope", "view", str(path), *flags])
    )
    tell_problems(bad_lines, notes)
    return diagnoses_of(histories, {})
