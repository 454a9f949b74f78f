"""Whether the return is up, from sums of [updates, steps, reward, squares, rewarded steps, ends]."""

import pytest

from rollscope.diagnosis.notes import NOTE, Notes


def is_up(early, *later):
    notes = Notes()
    for late in later:
        row = {"update": 50, "progress": (early, late), "given": frozenset(), "first_reward": 0}
        NOTE["rollout"](row, notes)
    return notes.improved


def lasting(length):
    return 3, 3000, 3000, 3000, 3000, 3000 / length


def succeeding(share, length):
    wins = share * 3000 / length
    return 3, 3000, wins, wins, wins, 3000 / length


@pytest.mark.parametrize(
    ("lengths", "expected"), [([35], False), ([100], True), ([100, 35], True), ([100, 27], False)]
)
def test_a_gain_takes_more_to_show_than_to_keep(lengths, expected):
    assert is_up(lasting(25), *map(lasting, lengths)) == expected


@pytest.mark.parametrize(("share", "expected"), [(1, True), (0.55, False)])
def test_more_episodes_may_succeed_while_steps_earn_the_same(share, expected):
    assert is_up(succeeding(0.5, 20), succeeding(share, 40)) == expected
