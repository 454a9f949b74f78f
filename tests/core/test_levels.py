import pytest

from rollscope import ALL, BASIC, NONE, Level


def test_text_parses():
    assert Level("losses,weights") == Level.parse(" LOSSES | Weights") == Level.LOSSES | Level.WEIGHTS
    assert Level("all,~layers") == Level("~layers") == ALL & ~Level.LAYERS
    assert Level("none") == NONE


def test_presets():
    assert BASIC == Level.LOSSES | Level.EPISODES | Level.THROUGHPUT
    assert list(ALL) == list(Level)
    assert ~ALL == NONE


@pytest.mark.parametrize("text", ["loses", "", "losses,nope"])
def test_an_unknown_level_lists_the_choices(text):
    with pytest.raises(ValueError, match=r"Unknown level.*losses, actor_extra"):
        Level(text)
