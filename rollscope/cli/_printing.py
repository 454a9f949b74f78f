"""Print the results of the dataset commands."""

import json
import sys
from collections.abc import Iterable, Mapping

from rollscope.core.records import Table
from rollscope.core.wording import aligned, counted, format_cell, format_interval, printable
from rollscope.datasets.formats.prompts import shared_length
from rollscope.datasets.profile.compare import Comparison
from rollscope.datasets.profile.figures import MEASURES, Figures
from rollscope.datasets.profile.summary import breakdown_table
from rollscope.datasets.read.rows import BadLines

_MOST_GROUPS_PRINTED, _LARGEST_CHANGES = 30, 5
_PROMPT_LETTERS, _LEAD_LETTERS = 70, 15


def tell(message: str) -> None:
    """Say something beside the result, on standard error, so that standard output can be piped."""
    sys.stdout.flush()  # keeps the order when both go to one file
    print(message, file=sys.stderr)


def tell_problems(bad_lines: BadLines, notes: Iterable[str] = ()) -> None:
    for note in notes:
        tell(f"Note: {printable(note)}")
    if bad_lines.count:
        tell(bad_lines.describe())


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps(value, indent=2))


def print_table(table: Table) -> None:
    texts = [at for at in range(len(table.columns)) if all(isinstance(row[at], str) for row in table.rows)]
    cells = [list(map(format_cell, row)) for row in (table.columns, *table.rows)]
    print(f"\n{aligned(cells, left=texts)}\n{table.note}".rstrip())


def print_summary(summary: Figures) -> None:
    counts = [counted(summary["tasks"], "task"), counted(summary["rollouts"], "rollout")]
    losses = {
        "unscored": f"{summary['unscored']:,} unscored",
        "orphans": counted(summary["orphans"], "orphan"),
        "tasks_without_rollouts": f"{counted(summary['tasks_without_rollouts'], 'task')} without rollouts",
        "duplicates": counted(summary["duplicates"], "duplicate"),
        "bad_lines": counted(summary["bad_lines"], "bad line"),
    }
    print(", ".join(counts + [text for name, text in losses.items() if summary[name]]))
    verdicts = (
        (name, n, f"{summary['verdicts'][name]:6.1%}") for name, n in summary["verdict_counts"].items()
    )
    print_table(Table(("verdict", "tasks", " share"), tuple(verdicts)))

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


def print_comparison(comparison: Comparison) -> None:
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
