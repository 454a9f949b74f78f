import html
import re

import pytest
from starlette.testclient import TestClient

from rollscope.datasets import ProfileConfig
from rollscope.viewer.catalog import Catalog
from rollscope.viewer.server import make_app
from tests.datasets.files import EXAMPLE_TASKS, each_sample, read, rollout, task, write


def client_of(*paths):
    catalog = Catalog(paths, ProfileConfig())
    assert catalog.finished.wait(30)
    catalog.check()
    return TestClient(make_app(catalog, ["testserver"]))


def listed(page):
    return [int(number) for number in re.findall(r'class="open" href="/rollouts/(\d+)', page.text)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    first = [rollout(10, 1), rollout(2, None), "oops", rollout(10, 0)]
    second = [rollout(1, 1), {"reward": 0}, rollout(1, 1)]
    return client_of(write(folder / "a", first), write(folder / "b", second))


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ("", [4, 6, 2, 1, 3, 5]),
        ("sort=rollout&descending=true", [6, 5, 4, 3, 2, 1]),
        ("sort=reward", [3, 5, 4, 6, 1, 2]),
        ("sort=reward&descending=true", [4, 6, 1, 3, 5, 2]),
        ("sort=verdict", [1, 3, 4, 6, 2, 5]),
        ("sort=mean", [1, 3, 4, 6, 2, 5]),
        ("task=1", [4, 6]),
        ("task=0", [1, 3]),
        ("verdict=mixed&max_reward=0&task=", [3]),
        ("min_reward=0.5&page=9", [4, 6, 1]),
        ("unscored=on", [2]),
        ("task=nothing", []),
    ],
)
def test_sorting_and_filtering(query, numbers, client):
    assert listed(client.get(f"/?{query}")) == numbers


def test_a_rollout_knows_its_line_and_its_neighbours_in_the_list(client):
    page = client.get("/rollouts/3?verdict=mixed").text
    assert "/a:4<" in page
    assert 'rel="prev" href="/rollouts/1?verdict=mixed"' in page
    assert 'rel="next"' not in page
    assert "/b:1<" in client.get("/rollouts/4?verdict=mixed").text
    assert "/a:3: not a JSON object" in client.get("/").text


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/rollouts/0", 404),
        ("/rollouts/7", 404),
        ("/compare?task=3", 404),
        ("/?sort=x", 400),
        ("/?page=0", 400),
    ],
)
def test_a_wrong_address_gets_a_page_that_says_so(path, status, client):
    page = client.get(path)
    assert (page.status_code, "Back to the list" in page.text) == (status, True)


def test_a_tasks_page_shows_the_prompt_once_and_alternates_best_and_worst(tmp_path):
    answers = [{"output": f"answer {n}"} for n in range(10)]
    rows = [rollout(0, n or None, response=answer, **task("the prompt")) for n, answer in enumerate(answers)]
    client = client_of(write(tmp_path / "r", rows))
    pages = [client.get(f"/compare?task=0&page={page}").text for page in (1, 2)]
    assert pages[0].count("the prompt") == 1
    assert "".join(re.findall(r"answer (\d)", "".join(pages))) == "9182736450"


def test_a_task_file_displays_with_a_notice():
    client = client_of(EXAMPLE_TASKS)
    assert "none has a score" in client.get("/").text
    assert "A shop has" in client.get("/rollouts/18").text


def test_damaged_text_still_displays(tmp_path):
    (tmp_path / "r").write_bytes(b'{"_ng_task_index": 0, "reward": 1, "completion": "caf\xe9"}\n')
    client = client_of(tmp_path / "r", write(tmp_path / "s", [rollout("\ud83d", 1, **task("half \ud83d"))]))
    assert "caf\ufffd" in client.get("/rollouts/1").text
    assert "half ?" in client.get("/").text


def test_a_replaced_file_is_not_misread(tmp_path):
    client = client_of(write(tmp_path / "r", [rollout(0, 1)]))
    write(tmp_path / "r", [{}])
    assert "has changed since it was read" in client.get("/rollouts/1").text


@each_sample
def test_every_sample_displays(sample):
    path = sample / "example_rollouts.jsonl"
    client = client_of(path)
    home = client.get("/")
    assert sorted(listed(home)) == [1, 2, 3, 4, 5]
    for link in set(re.findall(r'href="(/compare[^"]+)', home.text)):
        assert client.get(link).status_code == 200
    for number, row in enumerate(read(path), start=1):
        page = html.unescape(client.get(f"/rollouts/{number}").text)
        last = row["response"]["output"][-1]
        last = last[-1] if isinstance(last, list) else last
        assert (last["content"][0]["text"].strip()[-20:] if "role" in last else "output") in page
        assert 'class="entry unknown' not in page
