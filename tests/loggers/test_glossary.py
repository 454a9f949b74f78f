"""`python -m tests.loggers.test_glossary` rewrites the table of docs/keys.md."""

import re

import pytest

from rollscope.loggers.glossary import ENTRIES, description_of, is_detail
from tests.helpers import ROOT

PAGE = ROOT / "docs/keys.md"


def page_with_todays_table():
    lines = ["| Flag | Key | Meaning |", "|---|---|---|"]
    for flag, entries in ENTRIES.items():
        for place, entry in enumerate(entries):
            key, dots, _ = entry.key.partition("…")
            words = ". ".join(filter(None, (entry.meaning, entry.reading)))
            lines.append(f"| {'' if place else f'`{flag}` '}| `{key}`{dots} | {words} |")
    return re.sub(r"\| Flag \| Key(.+\n)+", "\n".join(lines) + "\n", PAGE.read_text("utf-8"))


def test_the_manual_has_the_glossarys_table():
    assert PAGE.read_text("utf-8") == page_with_todays_table()
    assert "| `critic/bias` | mean(V − G)" in PAGE.read_text("utf-8")


@pytest.mark.parametrize(
    ("key", "words", "detail"),
    [
        ("episode/return/mean", "Each episode's return.*the mean", False),
        ("episode/return/red/p99.9", "one agent.*percentile 99.9", True),
        ("episode/return/policy/red/mean", "policies=", False),
        ("eval/episode/length/max/ci_low", "In evaluation.*number of steps.*greatest.*95%", True),
        ("episode/count", "ended in this report", False),
        ("episode/coins/mean", "An env metric", False),
        ("losses/critic_R^2/mean", "1 is perfect", False),
        ("losses/critic_R^2/std", r"deviation in each report\. V is", True),
        ("policy/approx_kl/mean", r"From 0.0005 to 0.02 is usual\. Far below", False),
        ("layers/actor/0/kernel/grad_norm", "one array's gradient", True),
        ("rollout_batch/obs/arm/std", "The observations.*standard deviation", True),
        ("env/<img src=x>/nonfinite", r"^What the env reports at each step\. This is the count", False),
        ("learning_rate", r"^The latest learning rate\.$", False),
        ("learning_rate/critic", "one learning rate", False),
        ("my/own/std", "^$", False),
    ],
)
def test_a_key_finds_its_entry(key, words, detail):
    assert re.search(words, description_of(key))
    assert is_detail(key) == detail


if __name__ == "__main__":
    PAGE.write_text(page_with_todays_table(), "utf-8")
