from functools import partial

import pytest

from tests.runs.made import Ranked


@pytest.fixture
def ranked(capsys):
    return partial(Ranked, capsys)
