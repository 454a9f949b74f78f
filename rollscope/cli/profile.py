"""`rollscope profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rollscope.cli._arguments import CommaSeparated, FileOrStdin, Flag
from rollscope.core.errors import InputError

if TYPE_CHECKING:
    from rollscope.datasets import TaskFilter

_MOST_GROUPS_PRINTED = 30


def profile(
    *rollouts: Annotated[str, FileOrStdin],
    tasks: Annotated[str | None, FileOrStdin] = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    pass_threshold: float | None = None,
    k: CommaSeparated = None,
    by: str | None = None,
    subset: Path | None = None,
    only: CommaSeparated = None,
    min_pass_rate: float | None = None,
    max_pass_rate: float | None = None,
    min_rollouts: int = 2,
    task_key: str | None = None,
    reward_key: str | None = None,
    reward_weights: CommaSeparated = None,
    step_key: str | None = None,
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
        pass_threshold: A reward of at least this passes. Where every reward is 0 or 1, it is 1.
        k: The k of pass@k, pass^k and maj@k, such as 1,4.
        by: Break the summary down by this column of the rollouts or tasks, instead of by agent.
        subset: Copy the tasks that pass the filters, by default the mixed ones, to this file for training.
            Without it, the filters apply to --output.
        only: Filter: keep these verdicts (mixed, always_passes, always_fails, constant, too_few).
        min_pass_rate: Filter: keep tasks that pass at least this often, from 0 to 1.
        max_pass_rate: Filter: keep tasks that pass at most this often.
        min_rollouts: A task with fewer scored rollouts is too_few.
        task_key: The field that names a rollout's task, as a dotted path such as meta.id.
        reward_key: The field that has the reward, as a dotted path.
        reward_weights: The reward is this weighted sum of components, such as accuracy=1,format=0.1.
        step_key: The field that has the training step, if not `step`. `none` pools all steps.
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
    from rollscope.core.wording import counted
    from rollscope.datasets import ProfileConfig, TaskFilter, profile_rewards
    from rollscope.datasets.formats.scan import available_workers
    from rollscope.datasets.profile.tracking import send_curves
    from rollscope.datasets.read.files import files_among
    from rollscope.datasets.read.output import check_output

    config = shared.settings(
        ProfileConfig,
        pass_threshold=pass_threshold,
        k=shared.comma_separated(k or ()),
        by=by,
        min_rollouts=min_rollouts,
        task_key=task_key,
        reward_key=reward_key,
        reward_weights=shared.weights_in(reward_weights),
        step_key=step_key,
        answer_key=answer_key,
        strict=strict,
    )
    verdicts = shared.comma_separated(only or ())
    chosen = shared.settings(
        TaskFilter, only=verdicts, min_pass_rate=min_pass_rate, max_pass_rate=max_pass_rate
    )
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
        from rollscope.cli._follow import until_interrupted

        result = until_interrupted(rollouts, tasks, config, logdir, transcripts)
    else:
        with shared.progress_bar(inputs) as advance:
            result = profile_rewards(
                rollouts, tasks, config, workers=workers or available_workers(), progress=advance
            )
    # Files come first, so that a closed pipe cannot lose them.
    written = {}
    if output:
        written[output] = result.write(output, None if subset else keep)
    if subset:
        written[subset] = result.write_subset(subset, keep)
    if json:
        shared.print_json(result.summary)
    else:
        _print_summary(result.summary)
    shared.tell_problems(result.bad_lines, result.summary["notes"])
    for path, count in written.items():
        shared.tell(f"Wrote {counted(count, 'task')} to {path}")
        if not count:
            shared.tell(f"Warning: {path} is empty. {_why_empty(result.summary, keep)}")
    if logdir and not follow:
        with shared.delivery_to(logdir, config) as delivery:
            send_curves(result, delivery, transcripts=transcripts)


def _why_empty(summary: dict[str, Any], keep: "TaskFilter | None") -> str:
    verdicts = ", ".join(f"{count:,} {name}" for name, count in summary["verdict_counts"].items() if count)
    return f"No task {'passes the filters' if keep else 'is mixed'}. The verdicts are: {verdicts}."


def _print_summary(summary: dict[str, Any]) -> None:
    from rollscope.cli._datasets import print_table
    from rollscope.core.records import Table
    from rollscope.core.wording import counted, format_interval
    from rollscope.datasets.profile.figures import MEASURES
    from rollscope.datasets.profile.summary import breakdown_table

    counts = [counted(summary["tasks"], "task"), counted(summary["rollouts"], "rollout")]
    losses = {
        "unscored": f"{summary['unscored']:,} unscored",
        "orphans": counted(summary["orphans"], "orphan"),
        "tasks_without_rollouts": f"{counted(summary['tasks_without_rollouts'], 'task')} without rollouts",
        "duplicates": counted(summary["duplicates"], "duplicate"),
        "bad_lines": counted(summary["bad_lines"], "bad line"),
    }
    print(", ".join(counts + [text for name, text in losses.items() if summary[name]]))
    verdicts = tuple(
        (name, count, f"{summary['verdicts'][name]:6.1%}")
        for name, count in summary["verdict_counts"].items()
    )
    print_table(Table(("verdict", "tasks", " share"), verdicts))

    rows = []
    for name in (name for name in summary if f"{name}_interval" in summary):
        too_few = summary.get(f"{name.replace('^', '@').replace('maj@', 'pass@')}_ineligible")
        remark = f"{counted(too_few, 'task')} with too few rollouts left out" if too_few else ""
        if name != "pass^1":  # the same as pass@1
            value = "undefined" if summary[name] is None else summary[name]
            rows.append((name, value, format_interval(summary[f"{name}_interval"]), remark))
    rows += [(name, summary[name], "", "") for name in MEASURES if summary[name] is not None]
    rows = [row for row in rows if row[:2] != ("shaping_only_rate", 0)]
    rows += [(f"component/{name}", mean, "", "") for name, mean in summary["components"].items()]
    print_table(Table(("measure", "value", "95% interval", ""), tuple(rows)))
    if len(summary["breakdown"]) > 1:
        print_table(breakdown_table(summary, _MOST_GROUPS_PRINTED))
