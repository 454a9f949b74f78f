"""`rollscope compare`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollscope.cli._arguments import CommaSeparated, FileOrStdin, Flag, RolloutOptions


def compare(
    before: Annotated[str, FileOrStdin],
    after: Annotated[str, FileOrStdin],
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    options: RolloutOptions | None = None,
    k: CommaSeparated = None,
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
        k: The k of pass@k and maj@k, such as 1,4.
        json: Print the summary as one JSON object.
        strict: Fail at the first bad line instead of skipping it.
        logdir: Send the comparison to wandb and TensorBoard in this folder, which may be a training run's.
    """
    from rollscope.cli import _datasets as shared
    from rollscope.cli import _printing as printing
    from rollscope.core.records import Record
    from rollscope.core.wording import counted
    from rollscope.datasets import BadLines, compare_profiles
    from rollscope.datasets.read.files import files_among
    from rollscope.datasets.read.output import check_output, encode_row, write_lines

    config = shared.config_of(options, k)
    if output:
        check_output(output, files_among([before, after]))
    shared.check_logdir(logdir)
    bad_lines = BadLines(strict)
    comparison = compare_profiles(before, after, config=config, bad_lines=bad_lines)
    if output:
        write_lines(output, (encode_row(task._asdict()) for task in comparison.tasks))
    if json:
        printing.print_json(comparison.summary)
    else:
        printing.print_comparison(comparison)
    printing.tell_problems(bad_lines, comparison.summary["notes"])
    if output:
        printing.tell(f"Wrote {counted(len(comparison.tasks), 'task')} to {output}")
    if logdir:
        with shared.delivery_to(logdir, "compare", {"before": before, "after": after}) as delivery:
            delivery.send(Record(0).add(comparison.report()))
