"""`rollscope diagnose`."""

from pathlib import Path

from rollscope.cli._arguments import Flag, RolloutOptions
from rollscope.core.errors import InputError


def diagnose(
    run: Path,
    /,
    *,
    json: Flag = False,
    options: RolloutOptions | None = None,
) -> None:
    """Say whether a stored run learnt, and if not, why.

    Example: `rollscope diagnose runs/first`

    Args:
        run: A run's folder, its metrics.jsonl, a folder of TensorBoard's event files, or rollout files.
        json: Print one JSON object, whose list "findings" is empty for a healthy run.
    """
    from rollscope.cli._rollout_files import diagnose_rollouts, rollouts_at
    from rollscope.core.wording import printable
    from rollscope.diagnosis.findings.history import Histories
    from rollscope.diagnosis.summary import diagnoses_of
    from rollscope.diagnosis.text import as_json, as_text
    from rollscope.runs.records import records_in

    options = options or RolloutOptions()
    rollouts = rollouts_at(run, options.reward_key)
    diagnoses = diagnose_rollouts(rollouts, options) if rollouts else []
    try:
        stored = [] if rollouts else records_in(run)
    except InputError as error:  # it quotes paths and the file's own text
        raise InputError(printable(str(error))) from None
    for records, config in stored:
        histories = Histories()
        for record in records:
            histories.add(record)
        diagnoses += diagnoses_of(histories, config)
    print(as_json(diagnoses) if json else "\n\n".join(map(as_text, diagnoses)))
