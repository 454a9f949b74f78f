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
    from rollscope.diagnosis.summary import diagnoses_of
    from rollscope.diagnosis.text import as_json, as_text
    from rollscope.runs.stored import read_run

    diagnoses = diagnoses_of(*read_run(run))
    print(as_json(diagnoses) if json else "\n\n".join(map(as_text, diagnoses)))
