import html
import itertools
import json
import os
import re
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from rollscope.datasets import ProfileConfig
from rollscope.viewer import search
from rollscope.viewer.catalog import Catalog
from rollscope.viewer.server import make_app
from tests.datasets.files import EXAMPLE_TASKS, each_sample, episode, jsonl, read, rollout, task, trace, write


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
    assert re.search(r'rel="prev" href="/rollouts/1-\w+\?verdict=mixed"', page)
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
        ("/diff?rollout=1", 400),
        ("/diff?rollout=1&rollout=9", 404),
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


def answered(index, reward, answer, question="q"):
    return rollout(index, reward, **task(question), response={"output": answer})


def shown(client, number):
    """The reward in a rollout's heading, and its answer."""
    page = client.get(f"/rollouts/{number}").text
    return re.search(r'class="reward \w+">([^<]+)', page)[1], re.search(r"answer \w+", page)[0]


def test_a_file_that_is_rewritten_larger_is_read_again(tmp_path):
    client = client_of(write(tmp_path / "r", [answered(0, 1, "answer a"), answered(0, 0, "answer b")]))
    assert shown(client, 1) == ("1", "answer a")
    write(
        tmp_path / "r", [answered(0, 0, "answer c"), answered(0, 1, "answer d"), answered(1, 1, "answer e")]
    )
    assert [shown(client, n) for n in (1, 2, 3)] == [("0", "answer c"), ("1", "answer d"), ("1", "answer e")]
    assert "everything was read again" in client.get("/").text


def test_a_change_that_size_and_time_hide_never_shows_under_the_old_reward(tmp_path):
    client = client_of(write(path := tmp_path / "r", [answered(0, 1, "answer a")]))
    before = path.stat()
    write(path, [answered(0, 0, "answer b")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed since it was read" in client.get("/rollouts/1").text
    assert shown(client, 1) == ("0", "answer b")


def test_appended_rows_and_new_files_appear_once_they_are_whole(tmp_path):
    path, text = tmp_path / "1.jsonl", jsonl([answered(0, n % 2, "answer") for n in range(3)])
    first_line = text.index("\n")
    path.write_text(text[:first_line])
    client = client_of(tmp_path)
    for end, numbers in (first_line + 20, [1]), (len(text), [1, 2, 3]):
        with path.open("a") as file:
            file.write(text[path.stat().st_size : end])
        page = client.get("/")
        assert (listed(page), "unfinished row" in page.text) == (numbers, end < len(text))
    write(tmp_path / "2.jsonl", [answered(1, 1, "answer")])
    page = client.get("/")
    assert (listed(page), "bad line" in page.text, "read again" in page.text) == ([1, 2, 3, 4], False, False)
    assert "1.jsonl:3<" in client.get("/rollouts/3").text


def test_an_appended_bad_line_is_counted(tmp_path):
    rows = [answered(0, 1, "answer")]
    client = client_of(write(tmp_path / "r", rows))
    assert "bad line" not in client.get("/").text
    write(tmp_path / "r", [*rows, "oops"])
    assert "Skipped 1 bad line" in client.get("/").text


def test_a_duplicate_is_listed_once(tmp_path):
    rows = [{**answered(0, n, f"answer {n}"), "_ng_rollout_index": n} for n in (0, 0, 1)]
    client = client_of(write(tmp_path / "r", rows))
    assert (listed(client.get("/")), shown(client, 2)) == ([1, 2], ("1", "answer 1"))


def test_each_bar_of_the_histogram_lists_as_many_as_it_counts(tmp_path):
    rows = [*(rollout(0, n / 320) for n in range(321)), {"reward": 0.5}]
    client = client_of(write(tmp_path / "r", rows))
    bars = re.findall(r'(?s)<a href="(/\?min_reward[^#]+)#.*?: (\d+) rollout', client.get("/").text)
    assert sum(int(count) for _, count in bars) == len(rows)
    for address, count in bars:
        assert len(listed(client.get(html.unescape(address)))) == int(count)


def test_the_list_does_not_mislead(tmp_path):
    rows = [rollout(0, 0.9996), rollout(0, 0, _ng_failure_class="timeout"), rollout(0, None)]
    page = client_of(write(tmp_path / "r", [*rows, *[rollout(1, 0)] * 3, *["oops"] * 50])).get("/").text
    for text in (
        ">0.9996<",
        "_ng_failure_class is timeout",
        "the row has no reward",
        "50 bad lines",
        "30 more",
    ):
        assert text in page
    assert re.findall(r"Mean reward over (\w+)</span>\s*<b>([^<]+)", page) == [
        ("tasks", "0.5"),
        ("rollouts", "0.25"),
    ]


def test_the_prompt_column_skips_a_shared_preamble(tmp_path):
    rows = [answered(n, 1, "a", "Read this with care. " * 40 + f"Question {n}?") for n in range(3)]
    client = client_of(write(tmp_path / "r", rows))
    for query, numbers in ("", "012"), ("task=1", "1"):
        assert "".join(re.findall(r">… [\w. ]{1,40}Question (\d)", client.get(f"/?{query}").text)) == numbers


@pytest.fixture(scope="module", params=[True, False], ids=["escaped", "utf-8"])
def talks(request, tmp_path_factory):
    def call(code):
        return {"type": "function_call", "name": "run_python", "arguments": json.dumps({"code": code})}

    rows = [
        answered(0, 1, [call('x = "é"\nprint(x < 1)'), "It is 12 in all."], "Count the Apples"),
        answered(0, 0, [call('x = "é"\nprint(x < 2)'), "It is 13 in all."], "Count the Apples"),
        {**answered(1, None, "ЯБЛОКО 苹果 🍎", "a/b"), "note": "apples"},
    ]
    lines = [json.dumps(row, ensure_ascii=request.param) for row in rows]
    return client_of(write(tmp_path_factory.mktemp("talks") / "r", lines))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        *[("aPPles", [1, 2]), ("13 in", [2]), ("run_py", [1, 2]), ("x < 1)", [1]), ('"é"', [1, 2])],
        *[("яблоко", [3]), ("苹果", [3]), ("🍎", [3]), ("/", [3]), ("user", []), ("reward", []), (".*", [])],
    ],
)
def test_search_finds_and_marks_what_the_conversation_says(text, numbers, talks):
    assert listed(talks.get("/", params={"search": text})) == numbers
    for route in ["/", f"/rollouts/{numbers[0]}"] if numbers else []:
        marks = re.findall("<mark>(.*?)</mark>", talks.get(route, params={"search": text}).text)
        assert {html.unescape(mark).lower() for mark in marks} == {text.lower()}


def test_a_tool_is_found_where_it_is_called_and_not_where_it_is_offered(tmp_path):
    rows = [answered(0, 1, [{"type": "function_call", "name": name}]) for name in ("add", "send_mail")]
    for row in rows:
        row["responses_create_params"]["tools"] = row["response"]["tools"] = [{"name": "send_mail"}]
    assert listed(client_of(write(tmp_path / "r", rows)).get("/?search=send_mail")) == [2]


def test_a_long_search_says_how_far_it_has_come_and_goes_on(tmp_path, monkeypatch):
    client = client_of(write(tmp_path / "r", [answered(n, 1, f"word{n % 20}.") for n in range(40)]))
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=itertools.count(step=0.4).__next__))
    first, second = (client.get("/?search=word3.") for _ in range(2))
    assert (listed(first), "40% searched" in first.text) == ([4], True)
    assert (listed(second), "searched" in second.text) == ([4, 24], False)


@pytest.mark.parametrize(("outcome", "numbers"), [("pass", [1]), ("fail", [2]), ("unscored", [3])])
def test_the_outcome_filter(outcome, numbers, talks):
    assert listed(talks.get(f"/?outcome={outcome}")) == numbers


def test_code_in_a_call_has_its_lines(talks):
    assert 'class="code" dir="auto">x = "é"\nprint(x < 1)<' in html.unescape(talks.get("/rollouts/1").text)


def test_two_rollouts_are_marked_where_they_part(talks):
    page = talks.get("/diff?rollout=1&rollout=2").text
    assert (page.count("Count the Apples"), "They part at Turn 1 · Step 1" in page) == (1, True)
    assert re.findall("<mark>(.*?)</mark>", page) == ["1", "2", "12 ", "13 "]
    assert "are the same" in talks.get("/diff?rollout=1&rollout=1").text
    assert "<mark>run_python" in talks.get("/diff?rollout=1&rollout=3").text


def test_each_trace_of_an_episode_shows_under_its_own_reward(tmp_path):
    def said(score, text):
        return trace({"win": (score, 1)}, nodes=[{"message": {"role": "assistant", "content": text}}])

    failed = episode(1, ok=False, errors=[{"message": "no sandbox"}])
    client = client_of(write(tmp_path / "r", [episode(0, said(1, "answer a"), said(0, "answer b")), failed]))
    assert [shown(client, n) for n in (1, 2)] == [("1", "answer a"), ("0", "answer b")]
    assert "no sandbox" in client.get("/rollouts/3").text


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


def called(arguments, output="done"):
    call = {"type": "function_call", "name": "run", "arguments": arguments}
    return answered(0, 1, [call, {"type": "function_call_output", "output": output}])


def with_choices(*texts):
    choices = [{"message": {"role": "assistant", "content": text}} for text in texts]
    return {"messages": [{"role": "user", "content": "q"}], "choices": choices, "reward": 1}


def branches(*texts):
    return episode(
        0, trace({"r": (1, 1)}, nodes=[{"message": {"role": "assistant", "content": t}} for t in texts])
    )


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        (called(json.dumps({"code": 'print("hi")'})), 'print("hi")'),
        (called(json.dumps({"code": 'print("hi")'})), '{"code": "print(\\"hi'),
        (called(json.dumps({"answer": r"\frac{1}{2}"})), r"\frac{1}"),
        (called({"price": 1}, json.dumps({"body": json.dumps({"say": 'a "b"'})})), 'a "b"'),
        (called('{"price":19.90}'), "19.90"),
        (answered(0, 1, "<think>so</think>\n\nYes"), "</think>"),
        (answered(0, 1, "<think>so</think>\n\nYes"), "so</think> Yes"),
        (answered(0, 1, "The end"), "the end "),
        (answered(0, 1, "first line\r\n\tsecond\u00a0line"), "line second line"),
        (called(json.dumps({"code": "import os\nos.exit()"})), "import os os.exit"),
        (answered(0, 1, [{"type": "web_search_call", "query": 'the "best" one'}]), 'the "best"'),
        (with_choices("one", "two"), "two"),
        (branches("abandoned", "kept"), "abandoned"),
    ],
)
def test_search_finds_what_the_model_wrote(row, text, ensure_ascii, tmp_path):
    lines = [json.dumps(each, ensure_ascii=ensure_ascii) for each in (row, answered(0, 0, "The endless"))]
    page = client_of(write(tmp_path / "r", lines)).get("/", params={"search": text})
    assert (listed(page), "<mark>" in page.text) == ([1], True)


@pytest.mark.parametrize(
    "arguments", ['"{\\"price\\": 19.90, \\"n\\": [1e3]}"', '{"price": 19.90, "n": [1e3]}']
)
def test_numbers_are_shown_as_written_and_json_inside_json_without_escapes(arguments, tmp_path):
    row = called("ARGUMENTS", json.dumps({"status": 200, "body": json.dumps({"name": "Ann"})}))
    client = client_of(write(tmp_path / "r", [json.dumps(row).replace('"ARGUMENTS"', arguments)]))
    page = html.unescape(client.get("/rollouts/1").text)
    assert ('"price": 19.90,' in page, "1e3\n" in page, '"name": "Ann"' in page, "\\" in page) == (
        True,
        True,
        True,
        False,
    )


def addresses(client):
    return re.findall(r'class="open" href="/rollouts/([\w.-]+)', client.get("/?sort=rollout").text)


def test_an_address_stays_with_its_rollout(tmp_path):
    a, b, c = (answered(0, 1, f"answer {letter}") for letter in "abc")
    write(tmp_path / "1.jsonl", [a])
    write(tmp_path / "2.jsonl", [b])
    of_a, of_b = addresses(client_of(tmp_path))
    write(tmp_path / "1.jsonl", [a, c])
    restarted = client_of(tmp_path)
    assert shown(restarted, of_b) == ("1", "answer b")
    assert "answer c" not in restarted.get(f"/diff?rollout={of_a}&rollout={of_b}").text
    write(tmp_path / "1.jsonl", [c])
    for page in restarted.get(f"/rollouts/{of_a}"), restarted.get(f"/diff?rollout={of_a}&rollout={of_b}"):
        assert (page.status_code, "#1 is gone" in page.text) == (404, True)


def test_a_deleted_file_takes_its_rows_along_until_it_is_back(tmp_path):
    paths = [write(tmp_path / name, [answered(0, 1, f"answer {name}")]) for name in "ab"]
    client = client_of(*paths)
    for path, numbers in zip(paths, ([1], []), strict=True):
        os.remove(path)  # noqa: PTH107
        page = client.get("/")
        assert (listed(page), f"{path} is gone" in page.text, "read again" in page.text) == (
            numbers,
            True,
            False,
        )
    write(tmp_path / "b", [answered(0, 0, "answer c")])
    assert shown(client, 1) == ("0", "answer c")


@pytest.mark.parametrize("grows", [False, True])
def test_one_reward_changed_in_place_in_a_large_file_shows(grows, tmp_path):
    rows = [answered(n, 1, "x" * 30_000) for n in range(100)]
    client = client_of(write(tmp_path / "r", rows))
    rows[70]["reward"] = 0
    write(tmp_path / "r", rows + rows[:grows])
    assert listed(client.get("/?outcome=fail")) == [71]


def test_a_rollouts_page_says_that_a_search_goes_on_and_catches_up(tmp_path, monkeypatch):
    client = client_of(write(tmp_path / "r", [answered(n, 1, f"word{n % 20}.") for n in range(40)]))
    late = f"/rollouts/{addresses(client)[23]}"
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=itertools.count(step=0.4).__next__))
    assert "still searching" in client.get(f"{late}?search=word3.").text
    assert ">2 of 2<" in client.get(f"{late}?search=word3.").text
    assert ">1 of 1 so far<" in client.get(f"/rollouts/{addresses(client)[4]}?search=word4.").text
