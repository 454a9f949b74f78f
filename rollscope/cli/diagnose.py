"""`rollscope diagnose`."""

from pathlib import Path

from rollscope.cli._arguments import Flag
from rollscope.core.errors import InputError


def diagnose(run: Path, /, *, json: Flag = False) -> None:
    """Say whether a stored run learnt, and if not, why.

    Example: `rollscope diagnose runs/first`

    Args:
        run: A run's folder, its metrics.jsonl, or a folder of TensorBoard's event files.
        json: Print one JSON object, whose list "findings" is empty for a healthy run.
    """
    from rollscope.core.wording import printable
    from rollscope.diagnosis.findings.history import Histories
    from rollscope.diagnosis.summary import diagnoses_of
    from rollscope.diagnosis.text import as_json, as_text
    from rollscope.runs.records import records_in

    try:
        stored = records_in(run)
    except InputError as error:  # it quotes paths and the file's own text
        raise InputError(printable(str(error))) from None
    diagnoses = []
    for records, config in stored:
        histories = Histories()
        for record in records:
            histories.add(record)
        diagnoses += diagnoses_of(histories, config)
    print(as_json(diagnoses) if json else "\n\n".join(map(as_text, diagnoses)))
