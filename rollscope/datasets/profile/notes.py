"""Say where reading took a guess or left something out, and why a file is of no use."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rollscope.core.errors import InputError
from rollscope.core.wording import counted
from rollscope.datasets.config import POOLED
from rollscope.datasets.formats.batch import EVALUATION, MOST_COMPONENTS, TaskId
from rollscope.datasets.formats.values import PROMPT, SPARE_IDS
from rollscope.datasets.profile.grouping import Grouping
from rollscope.datasets.read.files import display_name
from rollscope.datasets.read.rows import key_paths

_GUESSES = {name: f"no task index: grouped by {name}." for name in (PROMPT, *SPARE_IDS)}


def check_usable(grouping: Grouping, paths: Sequence[str]) -> None:
    if problem := why_unusable(grouping, paths):
        raise InputError(problem)


def why_unusable(grouping: Grouping, paths: Sequence[str]) -> str | None:
    """Say what was found instead, unless some task has a scored rollout."""
    config, origins, skipped = grouping.config, grouping.origins, grouping.bad_lines.describe()
    problem = f"No usable rollout in {', '.join(map(display_name, paths))}"
    if not origins:
        return f"{problem}. {skipped or 'It is empty.'}"
    if unknown := (config.reward_weights or {}).keys() - grouping.components:
        known = ", ".join(sorted(grouping.components)) or "none"
        return f"No rollout has the component {min(unknown)!r} to weight. They have: {known}."
    graded = grouping.by_origin["graded"]
    if any(graded[members].any() for members in grouping.of_step.values()):
        return None
    if not graded.any():
        cause = f"none has a score in {config.reward_key or 'reward'!r} (name the field with --reward-key)"
    elif grouping.task_file and any(origin.id is not None for origin in origins):
        cause = f"no scored rollout matches a task in {grouping.task_file.name} by index or prompt"
    else:
        lacking = repr(config.task_key) if config.task_key else "a task index or a prompt"
        cause = f"no scored rollout has {lacking} (name the field with --task-key)"
    return f"{problem}: {cause}.\nKeys found: {key_paths(origins.first_rollouts.row(0))}\n{skipped}".strip()


def notes_on(grouping: Grouping) -> list[str]:
    joins = _on_tasks(grouping.task_file.caveats if grouping.task_file else {})
    return [*_on_grouping(grouping), *_on_tasks(grouping.names.caveats), *_on_judging(grouping), *joins]


def _on_tasks(caveats: Mapping[str, set[TaskId]]) -> Iterator[str]:
    for caveat, ids in caveats.items():
        yield f"For {counted(len(ids), 'task')} (such as {min(ids, key=str)}), {caveat}"


def _on_grouping(grouping: Grouping) -> Iterator[str]:
    task_key, step_key, origins = grouping.config.task_key, grouping.config.step_key, grouping.origins
    orphaned, rollouts = f"no {task_key or 'task index or prompt'}: counted as orphans.", Counter[str]()
    for origin, count in zip(origins, grouping.by_origin["rollouts"].tolist(), strict=True):
        guess = orphaned if origin.id is None else None if task_key else _GUESSES.get(origin.context.field)
        for remark in filter(None, (guess, *origin.context.remarks)):
            rollouts[remark] += int(count)
    yield from (f"{counted(count, 'rollout')} with {remark}" for remark, count in rollouts.items())
    steps = {origin.context.step for origin in origins}
    if evaluations := sorted(step for step in map(str, steps) if step.startswith(EVALUATION)):
        yield (
            f"Rollouts of an evaluation have steps of their own, such as {evaluations[0]}. "
            "They are in the overall figures, and in no curve."
        )
    if len(steps) - len(evaluations) > 1:
        yield (
            f"Rollouts have {len(steps):,} values of {step_key or 'step'}, and a task counts once at each. "
            f"--step-key {POOLED} pools them."
        )
    elif step_key not in (None, POOLED) and steps == {None}:
        yield f"No rollout has {step_key}, so there are no steps."
    if grouping.repeats:
        yield (
            f"Left out {counted(grouping.repeats, 'duplicate rollout')}: an earlier row has the same task "
            "and rollout index. Give separate runs as separate files."
        )
    if origins.reworded is not None and not task_key:
        yield (
            f"Rollouts with one id (such as {origins.reworded}) have different prompts in one file, and are "
            "taken for one task. If task sets were joined, give each as a file of its own."
        )


def _on_judging(grouping: Grouping) -> Iterator[str]:
    rules, tally = grouping.rules, grouping.by_origin
    if rules.threshold is None:
        yield (
            "Nothing says which reward passes. For pass rates and pass@k, give --pass-threshold"
            + (", or name the component that is 0 or 1 with --reward-key." if tally.components else ".")
        )
    if 0 < (telling := int(tally.with_ending().sum())) < tally["rollouts"].sum():
        yield f"The cut-off rate covers only the {counted(telling, 'rollout')} that say how the answer ended."
    if len(tally.components) > MOST_COMPONENTS:
        yield f"Only the first {MOST_COMPONENTS} reward components are kept."
    if (key := grouping.config.answer_key) and not tally.votes:
        yield f"maj@k needs a --k above 1, and scored rollouts that have {key}."
