"""`rollscope profile`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollscope.cli._arguments import CommaSeparated, FileOrStdin, Flag, RolloutOptions
from rollscope.core.errors import InputError


def profile(
    *rollouts: Annotated[str, FileOrStdin],
    tasks: Annotated[str | None, FileOrStdin] = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    options: RolloutOptions | None = None,
    k: CommaSeparated = None,
    by: str | None = None,
    subset: Path | None = None,
    only: CommaSeparated = None,
    min_pass_rate: float | None = None,
    max_pass_rate: float | None = None,
    min_rollouts: int = 2,
    answer_key: str | None = None,
    follow: Flag = False,
    strict: Flag = False,
    json: Flag = False,
    logdir: Path | None = None,
    transcripts: int = 0,
    workers: int | None = None,
) -> None:
    """Profile the rewards of each task in rollout files.

    Example: `rollscope profile examples/data/rollouts.jsonl --tasks examples/data/tasks.jsonl --k 1,4`

    Args:
        rollouts: JSONL or Parquet files, or a folder of them, from NeMo Gym, verl, verifiers, TRL or others.
            `-` is standard input.
        tasks: The task file that the rollouts came from.
        output: Write each task with its profile to this JSONL or Parquet file.
        k: The k of pass@k, pass^k and maj@k, such as 1,4.
        by: Break the summary down by this column of the rollouts or tasks, instead of by agent.
        subset: Copy the tasks that pass the filters, by default the mixed ones, to this file for training.
            Without it, the filters apply to --output.
        only: Filter: keep these verdicts (mixed, always_passes, always_fails, constant, too_few).
        min_pass_rate: Filter: keep tasks that pass at least this often, from 0 to 1.
        max_pass_rate: Filter: keep tasks that pass at most this often.
        min_rollouts: A task with fewer scored rollouts is too_few.
        answer_key: The field whose answers vote in maj@k, if not `extracted_answer` or `pred`.
        follow: Keep up with a growing file or folder, and report each step, until Ctrl-C.
        strict: Fail at the first bad line instead of skipping it.
        json: Print the summary as one JSON object.
        logdir: Send the profile to wandb and TensorBoard in this folder, which may be a training run's.
            Rollouts with steps give curves.
        transcripts: Also send this many sample transcripts to the trackers.
        workers: How many processes read a large file. Default: one a core, up to 8.
    """
    from rollscope.cli import _datasets as shared
    from rollscope.cli import _printing as printing
    from rollscope.core.wording import counted
    from rollscope.datasets import TaskFilter, profile_rewards
    from rollscope.datasets.formats.scan import available_workers
    from rollscope.datasets.profile.rewards import send_curves
    from rollscope.datasets.read.files import files_among
    from rollscope.datasets.read.output import check_output

    config = shared.config_of(
        options, k, by=by, min_rollouts=min_rollouts, answer_key=answer_key, strict=strict
    )
    band = {"min_pass_rate": min_pass_rate, "max_pass_rate": max_pass_rate}
    chosen = shared.settings(TaskFilter, only=shared.comma_separated(only), **band)
    keep = None if chosen == TaskFilter() else chosen
    inputs = [*files_among(rollouts), *([tasks] if tasks else [])]
    for is_wrong, message in (
        (keep and not (subset or output), "A filter needs a file to write: add --subset or --output."),
        (subset and not tasks, "--subset copies rows of the task file: add --tasks, or use --output."),
        (subset and output and subset.resolve() == output.resolve(), "--subset and --output are one file."),
        (transcripts and not logdir, "--transcripts go to the trackers: add --logdir."),
        (follow and not rollouts, "Give a file or folder to follow."),
        (follow and "-" in inputs, "--follow needs files or folders, not standard input."),
        (transcripts < 0, "--transcripts cannot be negative."),
        (workers is not None and workers < 1, "--workers must be at least 1."),
    ):
        if is_wrong:
            raise InputError(message)
    for target in filter(None, (output, subset)):
        check_output(target, inputs)
    shared.check_logdir(logdir)

    if follow:
        result = shared.follow(rollouts, tasks, config, logdir, transcripts)
    else:
        with shared.progress_bar(inputs) as advance:
            workers = workers or available_workers()
            result = profile_rewards(rollouts, tasks, config, workers=workers, progress=advance)
    # Files come first, so that a closed pipe cannot lose them.
    written = {}
    if output:
        written[output] = result.write(output, None if subset else keep)
    if subset:
        written[subset] = result.write_subset(subset, keep)
    if json:
        printing.print_json(result.summary)
    else:
        printing.print_summary(result.summary)
    printing.tell_problems(result.bad_lines, result.summary["notes"])
    for path, count in written.items():
        printing.tell(f"Wrote {counted(count, 'task')} to {path}")
        if not count:
            cause = f"No task {'passes the filters' if keep else 'is mixed'}"
            verdicts = ", ".join(f"{n:,} {name}" for name, n in result.summary["verdict_counts"].items() if n)
            printing.tell(f"Warning: {path} is empty. {cause}. The verdicts are: {verdicts}.")
    if logdir and not follow:
        with shared.delivery_to(logdir, "profile", config.model_dump(mode="json")) as delivery:
            send_curves(result, delivery, transcripts=transcripts)
