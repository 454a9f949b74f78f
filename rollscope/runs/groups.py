"""Which stored runs are seeds of one setting."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from rollscope.core.errors import InputError
from rollscope.runs.envs import env_settings, envs_of, without_env
from rollscope.runs.libraries import SB3, parsed
from rollscope.runs.loading import nearest
from rollscope.runs.run import Run

_FOLDER = "folder"
_MOST_SETTINGS_IN_A_NAME = 3
_SEED = re.compile(r"(?i)(.*[._])?seed")
_SEED_IN_A_PATH = re.compile(r"(?i)(?<![a-z])s(?:eed)?[_=-]?(\d+)(?![\d.])")
# Such a setting is no hyperparameter if no two seeds share its value.
_LABEL = re.compile(
    r"(?i)name|id|(.*[._])?((run|exp|experiment|job|trial|wandb|logger)[._]?(name|id|tag)|\w*(dir|directory)"
    r"|path|folder|file|out|output|timestamp|date|start_time|host|hostname|port|seed)"
)


@dataclass
class Seed:
    """A stored run with the seed, env and group that were found for it.

    Attributes:
        settings: The run's settings, without the seed.
        env: The env's name, which is empty if it is not known.
        is_superseded: Whether a longer run has the same settings and seed, as after a crash.
    """

    run: Run
    seed: object
    settings: dict[str, object]
    env: str
    group: str = ""
    is_superseded: bool = False

    @property
    def identity(self) -> Hashable:
        """Tell the seeds of a setting apart. SB3 stores no seed, and numbers its folders."""
        return self.run.member, str(self.seed), self.run.source if self.run.library == SB3 else ""


@dataclass
class Grouping:
    """The runs, with notes on what was ambiguous (`ambiguities`) and on what was ignored (`assumptions`)."""

    seeds: list[Seed]
    ambiguities: list[str]
    assumptions: list[str]


def grouped(runs: Sequence[Run], by: Sequence[str] | None = None) -> Grouping:
    """Put each run in the group of its setting. A group spans envs, unless `by` names the env.

    Args:
        by: The settings that make a group, or `folder` for the one around a run's own. By default, all that
            vary within an env but the seed and the run's own labels.
    """
    seeds = _seeds_of(runs)
    known = {_FOLDER, *(name for seed in seeds for name in seed.settings)}
    for name in by or ():
        if name not in known:
            raise InputError(f"No run has the setting {name!r}. {nearest(name, known)}")
    grouping = Grouping(seeds, [], [])
    if any(name in env_settings(run) for name in by or () for run in runs):
        for seed in seeds:
            seed.env = ""
    envs, unnamed = {seed.env for seed in seeds} - {""}, [seed for seed in seeds if not seed.env]
    if len(envs) == 1 and unnamed:
        grouping.assumptions.append(f"Taken to be of {min(envs)}: {listed(s.run.source for s in unnamed)}.")
        for seed in unnamed:
            seed.env = min(envs)

    families = defaultdict(list)
    for seed in seeds:
        families["" if _FOLDER in (by or ()) else _family(seed)].append(seed)
    for family, own in families.items():
        _name_groups(own, family, by, grouping)
        source, *others = {seed.run.source for seed in own}
        default = source if not others else "rollscope" if len(families) > 1 else "all runs"
        for seed in own:
            seed.group = seed.group or default
    return grouping


def varying(seeds: Sequence[Seed], within: Sequence[Hashable] | None = None) -> list[str]:
    """List the settings that differ among the runs, or among those that are equal in `within`."""
    within = within or [None] * len(seeds)
    names = dict.fromkeys(name for seed in seeds for name in seed.settings)
    return [
        name
        for name in names
        if len({(part, str(seed.settings.get(name))) for part, seed in zip(within, seeds, strict=True)})
        > len(set(within))
    ]


def listed(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def _seeds_of(runs: Sequence[Run]) -> list[Seed]:
    values = defaultdict(list)
    for run in runs:
        for name, value in run.settings.items():
            values[name].append(value)
    # "0.001" is a number if another run has a number there, and 1e6 is 1000000.
    numeric = {name for name, own in values.items() if any(isinstance(value, int | float) for value in own)}
    seed_names = sorted(
        filter(_SEED.fullmatch, values), key=lambda name: (len({*map(str, values[name])}) < 2, len(name))
    )
    seeds = []
    for run, env in zip(runs, envs_of(runs), strict=True):
        settings = {name: parsed(value) if name in numeric else value for name, value in run.settings.items()}
        seed = next((parsed(settings.pop(key)) for key in seed_names if settings.get(key) is not None), None)
        if seed is None and run.library and (in_path := _SEED_IN_A_PATH.findall(run.source)):
            seed = int(in_path[-1])
        settings.pop("seeds", None)
        if "seeds" in run.settings and run.member is not None:
            seed = run.member  # the trainer's `seed` is only the first of a run's seeds
        seeds.append(Seed(run, seed, settings, env))
    return seeds


def _family(seed: Seed) -> str:
    """Name the runs whose settings compare: by their library or, if they store few, by their folders."""
    run = seed.run
    if not run.library or (run.settings and run.library != SB3):
        return run.library
    path = re.sub(r"_\d+$", "", run.source) if run.library == SB3 else run.source
    return _tidied(without_env(_SEED_IN_A_PATH.sub("", path), seed.env)) or run.library


def _tidied(path: str) -> str:
    return "/".join(filter(None, (re.sub("__+", "_", part).strip("_-") for part in path.split("/"))))


def _name_groups(seeds: Sequence[Seed], family: str, by: Sequence[str] | None, grouping: Grouping) -> None:
    within_envs = varying(seeds, [seed.env for seed in seeds])
    of_the_env = {name for seed in seeds for name in env_settings(seed.run)[:1]}
    labels = [name for name in within_envs if _is_label(name, seeds)]
    factors = [name for name in within_envs if name not in labels and name not in of_the_env]
    chosen = [name for name in by or () if any(_value(seed, name) is not None for seed in seeds)]
    names = _names(seeds, chosen if by else _distinguishing(factors, seeds))
    for seed, name in zip(seeds, names, strict=True):
        seed.group = " ".join(filter(None, (family, name)))

    if by:
        pooled = varying(seeds, [(seed.group, seed.env) for seed in seeds])
        if pooled := [name for name in pooled if name in factors]:
            grouping.ambiguities.append(
                f"A group's runs differ in {listed(pooled)}, and are taken as its seeds."
            )
    else:
        _separate_repeats(seeds, labels, grouping)
        if labels:
            grouping.assumptions.append(f"Taken as labels of single runs, and no settings: {listed(labels)}.")
        if by_env := [name for name in varying(seeds) if name not in {*within_envs, *of_the_env}]:
            grouping.assumptions.append(
                f"Taken as part of the env, since only envs differ in it: {listed(by_env)}."
            )
    if seeds[0].run.library == SB3 and len(seeds) > 1:
        grouping.assumptions.append(
            "SB3 stores few of its settings, so its runs are grouped by their folders."
        )


def _is_label(name: str, seeds: Sequence[Seed]) -> bool:
    pairs = {(str(seed.settings[name]), seed.identity) for seed in seeds if name in seed.settings}
    by_run = {(str(seed.settings[name]), seed.run.source) for seed in seeds if name in seed.settings}
    values = {value for value, _ in pairs}
    is_of_a_folder = len(by_run) == len(values) and name.lower().endswith(("dir", "path", "output"))
    return bool(_LABEL.fullmatch(name)) and (len(pairs) == len(values) or is_of_a_folder)


def _value(seed: Seed, name: str) -> object:
    if name == _FOLDER and name not in seed.settings:
        return _tidied(without_env(str(PurePosixPath(seed.run.source).parent), seed.env)) or "."
    return seed.settings.get(name)


def _names(seeds: Sequence[Seed], settings: Collection[str]) -> list[str]:
    return [",".join(f"{name}={_value(seed, name)}" for name in settings) for seed in seeds]


def _distinguishing(factors: Sequence[str], seeds: Sequence[Seed]) -> Sequence[str]:
    """Keep only the settings that tell more groups apart if there are many, so that names stay short."""
    if len(factors) <= _MOST_SETTINGS_IN_A_NAME:
        return factors
    kept: list[str] = []
    for name in factors:
        if len({*_names(seeds, [*kept, name])}) > len({*_names(seeds, kept)}):
            kept.append(name)
    return kept


def _separate_repeats(seeds: Sequence[Seed], labels: Sequence[str], grouping: Grouping) -> None:
    """Keep runs with the same settings and seed apart, since they may be two versions of the code."""
    groups: defaultdict[str, list[Seed]] = defaultdict(list)
    longest: defaultdict[Hashable, int] = defaultdict(int)
    for seed in seeds:
        place = seed.group, seed.env, seed.identity
        longest[place] = max(longest[place], seed.run.last_step)
        groups[seed.group].append(seed)
    for seed in seeds:
        is_short = seed.run.last_step < 0.9 * longest[seed.group, seed.env, seed.identity]
        seed.is_superseded = is_short and seed.seed is not None
    for own in groups.values():
        if not _has_repeats(own, [""] * len(own)):
            continue
        for what, names in _ways_to_separate(own, labels).items():
            if not _has_repeats(own, names) or what == "folder":
                break
        grouping.ambiguities.append(
            f"Some runs have the same settings and no different seed, so each {what} is a group of its own. "
            "To take them as seeds, group by a setting or by `folder`."
        )
        for seed, name in zip(own, names, strict=True):
            seed.group = " ".join(filter(None, (name, seed.group)))


def _ways_to_separate(seeds: Sequence[Seed], labels: Sequence[str]) -> Mapping[str, list[str]]:
    def unseeded(name: str, seed: Seed) -> str:
        text = re.sub(rf"(.*)(?<!\d){re.escape(str(seed.seed))}(?!\d)", r"\1*", str(seed.settings.get(name)))
        return f"{name}={without_env(text, seed.env)}"

    by_label = {name: [unseeded(name, seed) for seed in seeds] for name in labels}
    return {
        **dict(sorted(by_label.items(), key=lambda item: len(set(item[1])))),
        "folder of runs": [str(_value(seed, _FOLDER)) for seed in seeds],
        "folder": [_tidied(without_env(seed.run.source, seed.env)) or seed.run.source for seed in seeds],
    }


def _has_repeats(seeds: Sequence[Seed], names: Sequence[str]) -> bool:
    pairs = zip(seeds, names, strict=True)
    places = [(name, seed.env, seed.identity) for seed, name in pairs if not seed.is_superseded]
    return len(set(places)) < len(places)
