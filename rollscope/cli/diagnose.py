"""`rollscope diagnose`."""

from pathlib import Path

from rollscope.cli._arguments import CommaSeparated, Flag
from rollscope.core.errors import InputError


def diagnose(
    run: Path,
    /,
    *,
    json: Flag = False,
    pass_threshold: float | None = None,
    task_key: str | None = None,
    reward_key: str | None = None,
    reward_weights: CommaSeparated = None,
    step_key: str | None = None,
) -> None:
    """Say whether a stored run learnt, and if not, why.

    Example: `rollscope diagnose runs/first`

    Args:
        run: A run's folder, its metrics.jsonl, a folder of TensorBoard's event files, or rollout files.
        json: Print one JSON object, whose list "findings" is empty for a healthy run.
        pass_threshold: For rollout files: a reward of at least this passes.
        task_key: For rollout files: the field that names a rollout's task.
        reward_key: For rollout files: the field that has the reward.
        reward_weights: For rollout files: the weights of the reward's parts, such as accuracy=1,format=0.1.
        step_key: For rollout files: the field that has the training step, if not `step`.
    """
    from rollscope.cli._rollout_files import diagnose_rollouts, rollouts_at
    from rollscope.core.wording import printable
    from rollscope.diagnosis.findings.history import Histories
    from rollscope.diagnosis.summary import diagnoses_of
    from rollscope.diagnosis.text import as_json, as_text
    from rollscope.runs.records import records_in

    options = dict(pass_threshold=pass_threshold, task_key=task_key, reward_key=reward_key, step_key=step_key)  # noqa: C408
    rollouts = rollouts_at(run, reward_key)
    diagnoses = diagnose_rollouts(rollouts, reward_weights, options) if rollouts else []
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
