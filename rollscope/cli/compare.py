"""`rollscope compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rollscope.cli._arguments import FileOrStdin, Flag

if TYPE_CHECKING:
    from rollscope.datasets.profile.compare import Comparison

_LARGEST_CHANGES = 5


def compare(
    before: Annotated[str, FileOrStdin],
    after: Annotated[str, FileOrStdin],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: Flag = False,
    strict: Flag = False,
    logdir: Path | None = None,
) -> None:
    """Compare two reward profiles task by task.

    Example: `rollscope compare base.profile.jsonl tuned.profile.jsonl --output changes.jsonl`

    Args:
        before: A file that `rollscope profile --output` wrote.
        after: Another, for the same tasks or some of them.
        output: Write each task's change to this JSONL file.
        json: Print the summary as one JSON object.
        strict: Fail at the first bad line instead of skipping it.
        logdir: Send the comparison to wandb and TensorBoard in this folder, which may be a training run's.
    """
    from rollscope.cli import _datasets as shared
    from rollscope.core.wording import counted
    from rollscope.datasets import BadLines, compare_profiles
    from rollscope.datasets.profile.tracking import log_report
    from rollscope.datasets.read.output import check_output, encode_row, write_lines

    if output:
        check_output(output, [before, after])
    shared.check_logdir(logdir)
    bad_lines = BadLines(strict)
    comparison = compare_profiles(before, after, bad_lines=bad_lines)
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
    if rows := tuple(task[:4] for task in losses + gains):
        print_table(Table(("most changed task", "before", "after", "change"), rows))
