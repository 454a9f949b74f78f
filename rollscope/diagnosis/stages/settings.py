"""Compares what an update was computed with against the run's own config."""

import re

from rollscope.diagnosis.stages.update import Update
from rollscope.diagnosis.verdicts import Verdict, departs

_SPELLINGS = {
    "γ": r"gamma|discount(ing)?(_factor)?",
    "λ": r"(gae_)?(lam|lambda_?|lmbda)",
    "ε": r"clip(ping)?_(range|eps|epsilon|coef|param)",
    "the gradient's limit": r"max_grad(ient)?_norm|gradient_clipping|grad_clip",
    "the entropy's weight": r"ent(ropy)?(_loss)?_(coeff?|coefficient|cost|weight)",
    "the critic's weight": r"(vf|value|critic)(_loss)?_(coeff?|coefficient|weight)",
    "normalisation": r"norm(ali[sz]e)?_adv(antages?)?",
}


def configured(update: Update, setting: str) -> dict[str, float]:
    """Find the numbers that the config gives for a setting, under its usual names and at any depth."""
    return {
        key: value
        for key, value in update.config.items()
        if re.fullmatch(_SPELLINGS[setting], re.split(r"[./]", key)[-1], re.IGNORECASE)
        and isinstance(value, int | float)
        and isinstance(value, bool) == (setting == "normalisation")
    }


def against_config(update: Update, setting: str, *readings: float, margin: float) -> Verdict | None:
    """Raise an alarm if the config has the setting, and no entry for it is near any reading of the update."""
    wanted = configured(update, setting)
    # A schedule soon takes a setting away from the config's value. γ and λ seldom have one, and show later.
    is_early = update.index < (4 if setting in ("γ", "λ") else 1)
    if not (wanted and is_early and all(abs(x - y) > margin for x in wanted.values() for y in readings)):
        return None
    key, value = next(iter(wanted.items()))
    found = readings[0] if isinstance(value, bool) else f"{round(readings[0], 4) + 0:.3g}"
    return departs(
        f"The update is computed with {setting} = {found}, but the config says {key} = {value}. Check that "
        "the setting reaches the formula, and in the right place among its arguments.",
        "config_mismatch",
    )
