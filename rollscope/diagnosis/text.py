"""A diagnosis in words, and as JSON."""

import json
import statistics
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rollscope.core.host.seeds import interquartile_mean
from rollscope.core.settings import plain
from rollscope.core.wording import printable
from rollscope.diagnosis.findings import keys
from rollscope.diagnosis.findings.group_keys import REWARD, SEE
from rollscope.diagnosis.summary import Diagnosis, Finding, Result
from rollscope.diagnosis.verdicts import number

_WIDTH = 100
_FAILURES = {"collapsed": "It learnt, and then collapsed", "never_learnt": "It does not learn"}


def as_json(diagnoses: Sequence[Diagnosis]) -> str:
    """Write one diagnosis, or for a sweep the findings of all groups and then each group's diagnosis."""
    groups = plain(diagnoses)
    findings = [{**finding, "group": group["group"]} for group in groups for finding in group["findings"]]
    return json.dumps(groups[0] if len(groups) == 1 else {"findings": findings, "groups": groups}, indent=2)


def as_text(diagnosis: Diagnosis) -> str:
    """Write the summary. Alarms and checks may hold any text, so control characters are spelt out."""
    return "\n".join(
        textwrap.fill(
            printable(line),
            sys.maxsize if line.lstrip().startswith(SEE) else _WIDTH,  # a command is copied whole
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in _lines(diagnosis)
    )


def headlines_of(diagnosis: Diagnosis) -> list[str]:
    """Say in a few short lines whether the run learns, and what was found."""
    headings = [_heading(finding, diagnosis.num_seeds > 1) for finding in diagnosis.findings]
    return [_verdict(diagnosis), *(headings or ["No alarm fired, and nothing was found."])]


def _verdict(diagnosis: Diagnosis) -> str:
    failed, seeds = {each.name: len(each.seeds) for each in diagnosis.findings}, diagnosis.num_seeds
    for name, words in _FAILURES.items():
        if name in failed:
            return f"{words} in {failed[name]} of {seeds} seeds." if seeds > 1 else f"{words}."
    if not diagnosis.results or "never_learnt" in diagnosis.not_judged:
        return "The records do not show whether it learns."
    start = number(float(interquartile_mean(np.array([result.start for result in diagnosis.results]))))
    if statistics.median(result.end - result.start for result in diagnosis.results) > 0:
        return f"It learns: the return rose from {start}."
    return f"The return did not rise from {start}."


def _lines(diagnosis: Diagnosis) -> Iterator[str]:
    several = diagnosis.num_seeds > 1
    seeds = f" of {diagnosis.num_seeds} seeds" * several + f" of {diagnosis.group}" * bool(diagnosis.group)
    yield f"Diagnosis{seeds}, from the reports of steps {diagnosis.first_step:,} to {diagnosis.last_step:,}"
    if diagnosis.results:
        yield _result(diagnosis.results)
    if diagnosis.likely_cause:
        yield f"The likely cause of trouble is {diagnosis.likely_cause}."
    elif not diagnosis.findings and any(stage.status == "departs" for stage in diagnosis.stages):
        yield "No alarm fired, but a stage departs from the usual formulas: a bug, unless you meant it."
    elif not diagnosis.findings:
        yield "No alarm fired, and nothing was found."
    for finding in diagnosis.findings:
        message, _, command = " ".join(finding.message.splitlines()).partition(f" {SEE}")
        yield f"{_heading(finding, several)}: {message}"
        yield from [f"    {SEE}{command}"] * bool(command)
    yield from _stages(diagnosis)

    def checks(status: str) -> list[tuple[str, str]]:
        return [(check.alarm, check.detail) for check in diagnosis.checks if check.status == status]

    yield from dict.fromkeys(f"Inferred: {detail}" for _, detail in checks("passed") if detail)
    yield from _by_reason("Checks undecided", "({})", checks("undecided"))
    yield from _by_reason("Checks not run", "for want of {}", checks("not run"))
    yield from _by_reason("Findings not judged", "for want of {}", diagnosis.not_judged.items())


def _stages(diagnosis: Diagnosis) -> Iterator[str]:
    if judged := [stage for stage in diagnosis.stages if stage.status != "not judged"]:
        yield "Stages of the update:"
    for stage in judged:
        told = [each.name for each in diagnosis.findings if stage.detail and stage.detail in each.message]
        detail = f"see {told[0]} above" if told and stage.status == "departs" else stage.detail
        yield f"  {stage.stage} {stage.status}: {detail}"
    unjudged = ((stage.stage, stage.detail) for stage in diagnosis.stages if stage.status == "not judged")
    yield from _by_reason("Stages not judged", "({})", unjudged)


def _result(results: list[Result]) -> str:
    ends = [result.end for result in results]
    start, end = interquartile_mean(np.array([(result.start, result.end) for result in results]))
    name = "return" if results[0].key.startswith(keys.RETURN) else "evaluation return"
    name = "reward" if results[0].key.startswith(REWARD) else name
    line = f"The {name} went from {number(start)} to {number(end)}"
    if len(results) > 1:
        line += f" (IQMs; the seeds ended between {number(min(ends))} and {number(max(ends))})"
    return f"{line}."


def _heading(finding: Finding, with_seeds: bool) -> str:
    heading = f"{finding.kind.capitalize()} {finding.name}"
    if finding.kind == "alarm":
        heading += f" at step {finding.step:,}"
    if with_seeds:
        first, *others = finding.seeds
        heading += f" in seed {first}" + f" (also {', '.join(map(str, others))})" * bool(others)
    return heading + f", which probably follows from {finding.follows_from}" * bool(finding.follows_from)


def _by_reason(title: str, wording: str, reasons: Iterable[tuple[str, str]]) -> Iterator[str]:
    groups = defaultdict(list)
    for name, reason in reasons:
        groups[reason].append(name)
    if groups:
        yield f"{title}:"
    for reason, names in groups.items():
        yield f"  {', '.join(names)}" + f" {wording.format(reason)}" * bool(reason)
