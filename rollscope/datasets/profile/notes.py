"""How rollouts were grouped and judged, wherever that took a guess or left something out."""

from collections import Counter
from collections.abc import Iterator

from rollscope.core.wording import counted
from rollscope.datasets.formats.batch import EVALUATION
from rollscope.datasets.formats.reader import POOLED
from rollscope.datasets.formats.values import PROMPT, SPARE_IDS
from rollscope.datasets.profile.figures import telling_cut_offs
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.profile.tally import MOST_COMPONENTS


def notes_on(grouping: Grouping) -> list[str]:
    joins = grouping.task_file.notes() if grouping.task_file else []
    return [*_on_grouping(grouping), *grouping.names.notes(), *_on_judging(grouping), *joins]


def _on_grouping(grouping: Grouping) -> Iterator[str]:
    keys, rollouts, steps = grouping.keys, Counter[str | None](), set()
    guesses = {PROMPT: "no task index: grouped by prompt."}
    guesses |= {name: f"no task index: grouped by {name}." for name in SPARE_IDS}
    orphaned = f"no {keys.task or 'task index or prompt'}: counted as orphans."
    for (context, value, _), count in zip(
        grouping.origins, grouping.by_origin["rollouts"].tolist(), strict=True
    ):
        guess = orphaned if value is None else None if keys.task else guesses.get(context.field)
        for remark in filter(None, (guess, *context.remarks)):
            rollouts[remark] += int(count)
        steps.add(context.step)
    yield from (f"{counted(count, 'rollout')} with {remark}" for remark, count in rollouts.items())
    if evaluations := sorted(step for step in map(str, steps) if step.startswith(EVALUATION)):
        yield (
            f"Rollouts of an evaluation have steps of their own, such as {evaluations[0]}. "
            "They are in the overall figures, and in no curve."
        )
    if len(steps) - len(evaluations) > 1:
        yield (
            f"Rollouts have {len(steps):,} values of {keys.step or 'step'}, and a task counts once at each. "
            f"--step-key {POOLED} pools them."
        )
    elif keys.step not in (None, POOLED) and steps == {None}:
        yield f"No rollout has {keys.step}, so there are no steps."
    if grouping.repeats:
        yield (
            f"Left out {counted(grouping.repeats, 'duplicate rollout')}: an earlier row has the same task "
            "and rollout index. Give separate runs as separate files."
        )
    if grouping.reworded is not None and not keys.task:
        yield (
            f"Rollouts with one id (such as {grouping.reworded}) have different prompts in one file, and are "
            "taken for one task. If task sets were joined, give each as a file of its own."
        )


def _on_judging(grouping: Grouping) -> Iterator[str]:
    rules, tally = grouping.rules, grouping.by_origin
    if rules.threshold is None:
        yield (
            "Nothing says which reward passes. For pass rates and pass@k, give --pass-threshold"
            + (", or name the component that is 0 or 1 with --reward-key." if tally.components else ".")
        )
    if 0 < (telling := int(telling_cut_offs(tally).sum())) < tally["rollouts"].sum():
        yield f"The cut-off rate covers only the {counted(telling, 'rollout')} that say how the answer ended."
    if len(tally.components) > MOST_COMPONENTS:
        yield f"Only the first {MOST_COMPONENTS} reward components are kept."
    if grouping.keys.answer and not tally.has_answers:
        yield f"maj@k needs a --k above 1, and scored rollouts that have {grouping.keys.answer}."
