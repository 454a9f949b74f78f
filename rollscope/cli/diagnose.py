"""`rollscope diagnose`."""

from pathlib import Path

from rollscope.cli._arguments import Flag


def diagnose(run: Path, /, *, json: Flag = False) -> None:
    """Say whether a stored run learnt, and if not, why.

    Example: `rollscope diagnose runs/first`

    Args:
        run: A run's folder, or its metrics.jsonl.
        json: Print one JSON object, whose list "findings" is empty for a healthy run.
    """
    from rollscope.runs.diagnosis import diagnosis_of
    from rollscope.runs.stored import read_run
    from rollscope.runs.text import as_json, as_text

    diagnosis = diagnosis_of(*read_run(run))
    print(as_json(diagnosis) if json else as_text(diagnosis))
