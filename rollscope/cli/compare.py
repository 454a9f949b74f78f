"""`rollscope compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rollscope.cli._arguments import CommaSeparated, FileOrStdin, Flag

if TYPE_CHECKING:
    from rollscope.datasets.profile.compare import Comparison

_LARGEST_CHANGES = 5
_PROMPT_LETTERS, _LEAD_LETTERS = 70, 15


def compare(
    before: Annotated[str, FileOrStdin],
    after: Annotated[str, FileOrStdin],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    pass_threshold: float | None = None,
    k: CommaSeparated = None,
    task_key: str | None = None,
    reward_key: str | None = None,
    reward_weights: CommaSeparated = None,
    step_key: str | None = None,
    json: Flag = False,
    strict: Flag = False,
    logdir: Path | None = None,
) -> None:
    """Compare two sets of rollouts, or their stored profiles, task by task.

    Example: `rollscope compare base.jsonl tuned.jsonl --output changes.jsonl`

    Args:
        before: A rollout file or folder, or a file that `rollscope profile --output` wrote.
        after: Another, for the same tasks or some of them.
        output: Write each task's change to this JSONL file.
        pass_threshold: A reward of at least this passes. Where every reward is 0 or 1, it is 1.
        k: The k of pass@k and maj@k, such as 1,4.
        task_key: The field that names a rollout's task, as a dotted path such as meta.id.
        reward_key: The field that has the reward, as a dotted path.
        reward_weights: The reward is this weighted sum of components, such as accuracy=1,format=0.1.
        step_key: The field that has the training step, if not `step`. `none` pools all steps.
        json: Print the summary as one JSON object.
        strict: Fail at the first bad line instead of skipping it.
        logdir: Send the comparison to wandb and TensorBoard in this folder, which may be a training run's.
    """
    from rollscope.cli import _datasets as shared
    from rollscope.core.wording import counted
    from rollscope.datasets import BadLines, ProfileConfig, compare_profiles
    from rollscope.datasets.profile.tracking import log_report
    from rollscope.datasets.read.files import files_among
    from rollscope.datasets.read.output import check_output, encode_row, write_lines

    config = shared.settings(
        ProfileConfig,
        pass_threshold=pass_threshold,
        k=shared.comma_separated(k or ()),
        task_key=task_key,
        reward_key=reward_key,
        reward_weights=shared.weights_in(reward_weights),
        step_key=step_key,
    )
    if output:
        check_output(output, files_among([before, after]))
    shared.check_logdir(logdir)
    bad_lines = BadLines(strict)
    comparison = compare_profiles(before, after, config=config, bad_lines=bad_lines)
    if output:
        write_lines(output, (encode_row(task._asdict()) for task in comparison.tasks))
    if json:
        shared.print_json(comparison.summary)
    else:
        _print_comparison(comparison)
    shared.tell_problems(bad_lines, comparison.summary["notes"])
    if output:
        shared.tell(f"Wrote {counted(len(comparison.tasks), 'task')} to {output}")
    if logdir:
        with shared.loggers_for(logdir, "compare") as loggers:
            log_report(comparison.report(), loggers, {"before": before, "after": after})


def _print_comparison(comparison: "Comparison") -> None:
    from rollscope.cli._datasets import print_table
    from rollscope.core.records import Table
    from rollscope.core.wording import counted, format_interval
    from rollscope.datasets.formats.prompts import shared_length

    summary = comparison.summary
    outcomes = ", ".join(f"{summary[name]:,} {name}" for name in ("improved", "worsened", "unchanged"))
    print(f"{counted(summary['tasks'], 'task')} in both: {outcomes}")
    if summary["only_before"] or summary["only_after"]:
        print(f"{summary['only_before']:,} only in the first, {summary['only_after']:,} only in the second")
    figures = tuple(
        (name, figure["before"], figure["after"], figure["change"], format_interval(figure["interval"]))
        for name, figure in summary["changes"].items()
    )
    print_table(Table(("measure", "before", "after", "change", "95% interval"), figures))
    if moves := tuple(tuple(move.values()) for move in summary["verdict_changes"]):
        print_table(Table(("verdict before", "after", "tasks"), moves))
    ranked = sorted(comparison.tasks, key=lambda task: task.change)
    losses = [task for task in ranked[:_LARGEST_CHANGES] if task.change < 0]
    gains = [task for task in ranked[-_LARGEST_CHANGES:] if task.change > 0]
    # Prompts often share a long start, as a chat template gives them.
    prompts = [" ".join(task.prompt.split()) for task in comparison.tasks]
    shared = shared_length(min(prompts), max(prompts)) if len(set(prompts)) > 1 else 0
    start = prompts[0].rfind(" ", 0, shared - _LEAD_LETTERS) + 1 if shared > _PROMPT_LETTERS / 2 else 0
    rows = []
    for task in losses + gains:
        prompt = " ".join(task.prompt.split())[start:]
        prompt = "… " * bool(start) + prompt[:_PROMPT_LETTERS] + "…" * (len(prompt) > _PROMPT_LETTERS)
        name = "" if task.prompt and task.task.startswith("prompt-") else task.task
        rows.append((": ".join(filter(None, (name, prompt))), task.before, task.after, task.change))
    if rows:
        print_table(Table(("most changed task", "before", "after", "change"), tuple(rows)))
