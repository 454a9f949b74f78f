"""`rollscope stats`."""

from pathlib import Path
from typing import Annotated

from rollscope.cli._arguments import FileOrStdin, Flag


def stats(
    *files: Annotated[str, FileOrStdin],
    json: Flag = False,
    median: Flag = False,
    strict: Flag = False,
    logdir: Path | None = None,
) -> None:
    """Print the aggregate metrics of a task or rollout file.

    Example: `rollscope stats examples/data/tasks.jsonl --json > example_metrics.json`

    Args:
        files: A JSONL or Parquet file, its shards, or a folder of them; `-` is standard input.
        json: Print one JSON object, in the layout of NeMo Gym's example_metrics.json.
        median: Add each column's exact median.
        strict: Fail at the first bad line instead of skipping it.
        logdir: Send the metrics to wandb and TensorBoard in this folder, which may be a training run's.
    """
    from rollscope.cli import _datasets as shared
    from rollscope.cli import _printing as printing
    from rollscope.core.records import Record
    from rollscope.datasets import BadLines, aggregate_metrics
    from rollscope.datasets.aggregate import EXAMPLES, metrics_report, metrics_table
    from rollscope.datasets.read.files import files_among

    shared.check_logdir(logdir)
    bad_lines = BadLines(strict)
    with shared.progress_bar(files_among(files)) as advance:
        metrics = aggregate_metrics(files, median=median, bad_lines=bad_lines, progress=advance)
    if json:
        printing.print_json(metrics)
    else:
        print(f"{EXAMPLES}: {metrics[EXAMPLES]:,}")
        printing.print_table(metrics_table(metrics))
    printing.tell_problems(bad_lines)
    if logdir:
        with shared.delivery_to(logdir, "stats", {"median": median}) as delivery:
            delivery.send(Record(0).add(metrics_report(metrics)))
