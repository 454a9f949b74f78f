"""What CleanRL, Stable-Baselines3 and RSL-RL call their numbers, and where they keep their settings."""

import ast
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import yaml

from rollscope.core.errors import InputError
from rollscope.core.masking import masked
from rollscope.core.settings import flattened
from rollscope.runs.run import Curve

CLEANRL, SB3, RSL_RL, OTHER = "CleanRL", "SB3", "RSL-RL", "TensorBoard"

TAGS: dict[str, dict[str, tuple[str, ...]]] = {
    OTHER: {},
    CLEANRL: {
        "episode/return/mean": ("charts/episodic_return", "charts/avg_episodic_return"),
        "episode/length/mean": ("charts/episodic_length",),
        "learning_rate": ("charts/learning_rate",),
        "losses/actor/mean": ("losses/policy_loss", "losses/actor_loss"),
        "losses/critic/mean": ("losses/value_loss", "losses/td_loss", "losses/qf_loss"),
        "losses/clipping_fraction/mean": ("losses/clipfrac",),
        "policy/approx_kl/mean": ("losses/approx_kl",),
        "policy/entropy/mean": ("losses/entropy",),
        "critic/explained_variance": ("losses/explained_variance",),
        "throughput/train_sps": ("charts/SPS",),
    },
    SB3: {
        "episode/return/mean": ("rollout/ep_rew_mean",),
        "episode/length/mean": ("rollout/ep_len_mean",),
        "episode/is_success/mean": ("rollout/success_rate",),
        "eval/episode/return/mean": ("eval/mean_reward",),
        "learning_rate": ("train/learning_rate",),
        "losses/actor/mean": ("train/policy_gradient_loss", "train/policy_loss", "train/actor_loss"),
        "losses/critic/mean": ("train/value_loss", "train/critic_loss"),
        "losses/clipping_fraction/mean": ("train/clip_fraction",),
        "policy/approx_kl/mean": ("train/approx_kl",),
        "policy/entropy/mean": ("train/entropy_loss",),
        "critic/explained_variance": ("train/explained_variance",),
        "throughput/train_sps": ("time/fps",),
    },
    RSL_RL: {
        "episode/return/mean": ("Train/mean_reward", "Training/mean_reward"),
        "episode/length/mean": ("Train/mean_episode_length", "Training/mean_episode_length"),
        "learning_rate": ("Loss/learning_rate", "Optimizer/learning_rate"),
        "losses/actor/mean": ("Loss/surrogate",),
        "losses/critic/mean": ("Loss/value", "Loss/value_function"),
        "policy/entropy/mean": ("Loss/entropy",),
        "throughput/train_sps": ("Perf/total_fps", "Performance/steps_per_second"),
    },
}
"""For each library and each of our keys, the tags that hold it in the library's scripts and releases."""

_NEGATED = "train/entropy_loss"
_SETTINGS_LOGGED_AS_NUMBERS = ("train/learning_rate", "train/clip_range")  # SB3 stores no others
_SETTINGS_FILES = {"agent.yaml": "", "env.yaml": "env_cfg."}  # Isaac Lab and mjlab put them in params/


def library_of(tags: Collection[str]) -> str:
    """Choose the library that has the most of these tags. One with a return among them comes first."""
    found = {library: [any(tag in tags for tag in own) for own in TAGS[library].values()] for library in TAGS}
    return max(found, key=lambda library: (any(found[library][:1]), sum(found[library])))


def in_env_steps(points: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn RSL-RL's iterations into env steps, and drop its copies that go by seconds."""
    points = {tag: own for tag, own in points.items() if not tag.endswith("/time")}
    for speed in TAGS[RSL_RL]["throughput/train_sps"]:
        section = speed.partition("/")[0]
        timings = speed, f"{section}/collection_time", f"{section}/learning_time"
        if all(tag in points for tag in timings):
            iterations = zip(*(points[tag][:, 1] for tag in timings), strict=False)
            # The rate was rounded down, so the largest product is the nearest to an iteration's steps.
            size = max(rate * (collecting + learning) for rate, collecting, learning in iterations)
            for own in points.values():
                own[:, 0] = (own[:, 0] + 1) * math.ceil(size * (1 - 1e-6))
    return points


def under_our_keys(curves: Mapping[str, Curve], library: str) -> dict[str, Curve]:
    return {
        key: Curve(curves[tag].steps, -curves[tag].values) if tag == _NEGATED else curves[tag]
        for key, spellings in TAGS[library].items()
        for tag in reversed(spellings)
        if tag in curves and key not in curves
    }


def settings_of(
    folder: Path, texts: Mapping[str, tuple[int, str]], curves: Mapping[str, Curve]
) -> dict[str, object]:
    """Collect the settings in CleanRL's table, in SB3's constant curves, and in the files beside RSL-RL's."""
    _, table = texts.get("hyperparameters/text_summary", (0, ""))
    settings: dict[str, object] = dict(re.findall(r"^\|([^|\n]*)\|(.*)\|$", table, re.MULTILINE)[2:])
    for tag in _SETTINGS_LOGGED_AS_NUMBERS:
        if tag in curves and np.ptp(values := curves[tag].values) == 0:
            settings[tag.removeprefix("train/")] = str(np.float32(values[0]))
    for name, prefix in _SETTINGS_FILES.items():
        if (file := folder / "params" / name).is_file():
            try:
                # This loader passes over the files' Python tags, and builds nothing but text.
                stored = yaml.load(file.read_bytes(), yaml.BaseLoader)
            except (OSError, yaml.YAMLError) as error:
                raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}.") from None
            settings.update(flattened(stored if isinstance(stored, dict) else {}, ".", prefix))
    if "experiment_name" in settings:  # there it names the task
        settings.setdefault("env", settings.pop("experiment_name"))
    return masked({name: parsed(value) for name, value in settings.items()})


def parsed(value: object) -> object:
    """Read back a setting that was stored as text or as a float."""
    if isinstance(value, list):
        return [parsed(each) for each in value]
    if isinstance(value, str) and re.fullmatch(r"True|False|None|-?[\d.]+(e[-+]?\d+)?|\[[-\d., ]*\]", value):
        try:
            value = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            return value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
