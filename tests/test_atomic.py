import stat

import pytest

from rollscope.atomic import replacing


@pytest.mark.parametrize("is_only_writer", [False, True])
def test_a_file_is_replaced_through_its_link_and_keeps_its_permissions(tmp_path, is_only_writer):
    file, link = tmp_path / ("f" * 240), tmp_path / "link"
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file)
    with replacing(link, is_only_writer=is_only_writer) as draft:
        draft.write_text("new")
        assert file.read_text() == "old"
    assert (file.read_text(), stat.S_IMODE(file.stat().st_mode)) == ("new", 0o600)
    assert link.is_symlink()
    assert set(tmp_path.iterdir()) == {file, link}


def test_only_writers_of_long_and_similar_names_do_not_share_a_draft(tmp_path):
    first, second = (tmp_path / ("f" * 200 + ending) for ending in "12")
    with replacing(first, is_only_writer=True) as one, replacing(second, is_only_writer=True) as other:
        one.write_text("1")
        other.write_text("2")
    assert (first.read_text(), second.read_text()) == ("1", "2")
