"""What holds for all integrations, with or without their libraries."""

import importlib
import re
import sys

import pytest

from rollscope import ALL, BASIC, Level
from rollscope.core.errors import InputError, MissingExtraError
from rollscope.integrations.shared import coverage
from tests.integrations.support import ROOT

COLUMNS = [
    ("nnx-ppo", coverage.NNX_PPO),
    ("brax", coverage.BRAX),
    ("SB3, RSL-RL", coverage.SB3),
    ("SB3, RSL-RL", coverage.RSL_RL),
    ("SBX", coverage.SBX),
    ("SB3, SBX off-policy", coverage.OFF_POLICY),
    ("RLlib", coverage.RLLIB),
]


@pytest.mark.parametrize(("column", "coverage"), COLUMNS)
def test_the_table_in_the_docs_says_what_the_notice_says(column, coverage):
    text = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    lines = re.search(r"^\| Flag \|.*\n(\|.*\n)+", text, re.MULTILINE)[0].strip().splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    cells = {flag: row[header.index(column)] for row in rows for flag in row[0].split("`, `")}
    assert {flag: cell if cell in ("yes", "no") else "part" for flag, cell in cells.items()} == {
        flag.name: "no" if flag in coverage.lacks else "part" if flag in coverage.partly else "yes"
        for flag in ALL
    }


@pytest.mark.filterwarnings("error")
def test_only_flags_that_were_asked_for_are_announced():
    coverage.NNX_PPO.announce(BASIC)
    with pytest.warns(UserWarning, match=r"^RLlib gives only part of LOSSES\. See the table"):
        coverage.RLLIB.announce(BASIC)
    with pytest.raises(InputError, match="RLlib cannot give ROLLOUT_OBS"):
        coverage.RLLIB.announce(BASIC | Level.ROLLOUT_OBS)


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [
        ("brax", "brax", "brax"),
        ("nnx_ppo", "nnx_ppo", "nnx-ppo"),
        ("sb3", "stable_baselines3", "sb3"),
        ("rsl_rl", "rsl_rl", "rsl-rl"),
        ("torch", "torch", "torch"),
        ("rllib", "ray", "rllib"),
    ],
)
def test_a_missing_library_says_what_to_install(module, library, extra, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MissingExtraError, match=f"'{extra}' extra"):
        importlib.import_module(f"rollscope.integrations.{module}").watch(None, [], "basic")
