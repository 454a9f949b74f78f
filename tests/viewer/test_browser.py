"""The pages in real Chromium."""

import base64
import io
import json
import os
import shutil

import pytest
from PIL import Image

from tests.datasets.files import EXAMPLE_ROLLOUTS, jsonl, rollout, verl_rollout, write
from tests.viewer.serving import viewing

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ("disable-background-networking", "disable-component-update", "disable-sync", "disable-quic")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        flags = [f"--{flag}" for flag in (*QUIET, "no-first-run")]
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def example():
    with viewing(EXAMPLE_ROLLOUTS, "--port", 0) as address:
        yield address


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def press(page, key):
    """Press a key that leads to another page, and wait until that page's script is ready."""
    with page.expect_navigation():
        page.keyboard.press(key)


@pytest.mark.heavy
def test_filter_sort_and_move_with_the_keys(page, example):
    errors = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(example)
    expect(page.locator(".histogram rect")).to_have_count(2)
    expect(page.locator("#metrics")).to_contain_text("Number of turns")
    press(page, "ArrowRight")
    expect(page.locator(".arrows")).to_contain_text("2 of 3")

    page.select_option("[name=verdict]", "mixed")
    page.fill("[name=task]", "8")
    press(page, "Enter")
    with page.expect_navigation():
        page.get_by_role("link", name="Reward", exact=True).click()
    expect(page.locator(".list .reward")).to_have_text(["0", "0", "0", "1", "1", "1"])
    numbers = page.locator("a.open").all_inner_texts()

    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    for key, at in ("Enter", 1), ("ArrowRight", 2), ("ArrowLeft", 1), ("ArrowLeft", 0):
        press(page, key)
        expect(page.locator("h1")).to_have_text(f"Rollout {numbers[at]}")
    page.reload()
    expect(page.locator(".entry.call .position")).to_have_text(["Turn 1 · Step 1", "Turn 1 · Step 2"])

    with page.expect_navigation():
        page.get_by_text("side by side").click()
    first, second = (page.locator(".column").nth(n).bounding_box() for n in (0, 1))
    assert first["y"] == second["y"]
    press(page, "ArrowRight")
    expect(page.locator("h1")).to_have_text("Task 9")
    assert errors == []


def test_a_search_and_its_filters_last_through_every_page(page, example):
    page.goto(example)
    page.keyboard.press("/")
    page.keyboard.type("13 * 23")
    page.select_option("[name=outcome]", "pass")
    page.fill("[name=task]", "10")
    press(page, "Enter")
    numbers = page.locator("a.open").all_inner_texts()
    expect(page.locator(".list mark")).to_have_text(["13 * 23"] * len(numbers))
    for link in page.locator("a.open").first, page.get_by_text("side by side"):
        with page.expect_navigation():
            link.click()
    expect(page.get_by_role("button", name="Compare two")).to_be_disabled()
    for at in (0, 1):
        page.get_by_role("checkbox").nth(at).check()
    with page.expect_navigation():
        page.get_by_role("button", name="Compare two").click()
    expect(page.locator(".parting")).to_contain_text("They part at")
    press(page, "Escape")
    expect(page.locator("a.open")).to_have_text(numbers)
    expect(page.locator(".filters [name=task]")).to_have_value("10")
    expect(page.locator(".filters [name=outcome]")).to_have_value("pass")


@pytest.mark.heavy
def test_appended_rows_appear_in_an_open_page(page, tmp_path):
    with viewing(write(path := tmp_path / "r", [rollout(0, 1)]), "--port", 0) as address:
        page.goto(address)
        page.get_by_role("checkbox").check()
        with path.open("a") as file:
            file.write(jsonl([rollout(0, 0)]))
        expect(page.locator(".list .reward")).to_have_text(["1", "0"], timeout=20_000)
        expect(page.get_by_role("checkbox").first).to_be_checked()


def test_a_bar_of_the_histogram_lists_its_rollouts(page, example):
    page.goto(example)
    page.locator(".histogram rect").first.click()
    expect(page.locator("#rollouts h2")).to_have_text("47 rollouts")


@pytest.mark.heavy
def test_markup_in_every_field_stays_text(browser, tmp_path):
    planted = []

    def markup(name):
        planted.append(f"""{name}"'></title></div><script>ran=1</script><img src=/planted onerror="ran=1">""")
        return planted[-1]

    png = io.BytesIO()
    Image.new("RGB", (12, 8), "red").save(png, "PNG")
    images = ["data:image/png;base64," + base64.b64encode(png.getvalue()).decode(), "/planted.png"]
    content = [{"type": "input_text", "text": markup("user")}, *({"image_url": url} for url in images)]
    row = {
        "responses_create_params": {
            "instructions": markup("instructions"),
            "input": [
                {"role": "user", "content": content},
                {"role": markup("role"), "content": markup("text")},
            ],
            "model": markup("model"),
            "tools": [{"name": markup("tool"), "description": markup("description")}],
        },
        "response": {
            "output": [
                {"type": "reasoning", "summary": [{"text": markup("reasoning")}]},
                {"type": "function_call", "name": markup("call"), "arguments": markup("arguments")},
                {"type": "function_call_output", "output": markup("output")},
                {"type": markup("type"), "value": markup("unknown")},
            ]
        },
        "_ng_task_index": markup("task"),
        markup("key"): markup("value"),
    }
    rows = [{**row, "reward": n, "agent_ref": {"name": markup(f"agent{n}")}} for n in (0, 1)]
    rows[1]["response"] = {
        "output": [{"type": "function_call", "name": markup("b"), "arguments": markup("c")}]
    }
    path = write(tmp_path / "<img src=x onerror=ran=1>", [*rows, "<script>ran=1</script>"])
    # With the content security policy off, escaping alone must hold.
    with viewing(path, "--port", 0) as address, browser.new_context(bypass_csp=True) as context:
        page, requests, text = context.new_page(), [], ""
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        compare = page.locator(".task a").first.get_attribute("href")
        marking = ("/?search=<script>", "/rollouts/1?search=<", "/diff?rollout=1&rollout=2")
        for route in ("/", compare, compare.replace("/compare", "/"), compare + "x", *marking, "/rollouts/1"):
            page.goto(address + route)
            assert page.evaluate("window.ran") is None
            assert page.locator("body script, [onerror], img:not([src^='data:image/png'])").count() == 0
            text += page.text_content("body")
        assert page.locator("img").evaluate("image => image.naturalWidth") == 12
    assert [value for value in planted if value not in text and json.dumps(value) not in text] == []
    assert [url for url in requests if not url.startswith(address) or url.startswith(f"{address}/pl")] == []


@pytest.mark.heavy
def test_the_page_opens_before_the_input_ends_and_then_catches_up(page):
    reading, writing = os.pipe()
    with (
        os.fdopen(reading) as stdin,
        os.fdopen(writing, "w") as pipe,
        viewing("-", "--port", 0, stdin=stdin) as url,
    ):
        page.goto(url)
        expect(page.get_by_role("status")).to_contain_text("Read 0 MB so far")
        early = page.context.new_page()
        early.goto(f"{url}/rollouts/2")
        expect(early.locator("#error")).to_contain_text("still being read")
        pipe.write(jsonl([rollout(0, 1), rollout(0, 0)]))
        pipe.close()
        expect(page.locator(".list .reward")).to_have_text(["1", "0"], timeout=20_000)
        expect(page.get_by_role("status")).to_have_count(0)
        expect(early.locator(".arrows span")).to_have_text("2 of 2", timeout=20_000)


def click(page, link):
    with page.expect_navigation():
        link.click()


def said(index, text):
    return rollout(index, 1, prompt="q", completion=text)


@pytest.mark.heavy
def test_the_place_the_ticks_and_the_filters_are_kept(page, example):
    page.goto(example)
    first = page.locator("a.open").first.inner_text()
    page.get_by_role("checkbox").first.check()
    press(page, "ArrowRight")
    second = page.locator("a.open").first.inner_text()
    page.get_by_role("checkbox").first.check()
    click(page, page.locator(".task a").first)
    press(page, "ArrowRight")
    press(page, "Escape")
    expect(page.locator(".arrows")).to_contain_text("2 of 3")
    expect(page.get_by_role("checkbox").first).to_be_checked()
    click(page, page.get_by_role("button", name="Compare two"))
    expect(page.locator("h1")).to_have_text(f"Rollouts {first} and {second}")
    press(page, "Escape")
    expect(page.locator(".arrows")).to_contain_text("2 of 3")
    page.get_by_role("button", name="Untick 2").click()
    expect(page.get_by_role("checkbox").first).not_to_be_checked()

    page.goto(f"{example}/?search=shop&outcome=pass")
    click(page, page.locator(".share.mixed"))
    for name, value in ("search", "shop"), ("outcome", "pass"), ("verdict", "mixed"):
        expect(page.locator(f".filters [name={name}]")).to_have_value(value)


@pytest.mark.heavy
def test_rollouts_show_on_the_first_screen_of_a_laptop(page, tmp_path):
    rows = [verl_rollout(f"q{n % 5}", "4", n / 7, n % 9, acc=n % 2) for n in range(90)]
    with viewing(write(tmp_path / "r", [*rows, "oops"]), "--port", 0) as address:
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(address)
        expect(page.locator("a.open").nth(3)).to_be_in_viewport(ratio=1)


@pytest.mark.heavy
def test_a_tick_and_an_open_page_stay_with_their_rollout_through_rewrites(browser, tmp_path):
    a, b, c = (said(0, f"answer {letter}") for letter in "abc")
    with (
        viewing(write(path := tmp_path / "r", [a, b]), "--port", 0) as address,
        browser.new_context() as tabs,
    ):
        listing, reading = tabs.new_page(), tabs.new_page()
        listing.goto(address)
        listing.get_by_role("checkbox").nth(1).check()
        reading.goto(f"{address}/rollouts/2")
        write(path, [c, a, b])
        expect(listing.get_by_role("checkbox").nth(2)).to_be_checked(timeout=20_000)
        expect(listing.locator("[form=pair]:checked")).to_have_count(1)
        expect(reading.locator("h1")).to_have_text("Rollout #3", timeout=20_000)
        expect(reading.locator(".conversation")).to_contain_text("answer b")
        path.unlink()
        expect(reading.locator("#error")).to_contain_text("is gone", timeout=20_000)
        expect(listing.locator("a.open")).to_have_count(0, timeout=20_000)


@pytest.mark.heavy
def test_a_search_is_typed_as_the_model_wrote_it(page, tmp_path):
    call = {"type": "function_call", "name": "run", "arguments": json.dumps({"code": r'print("\frac")'})}
    rows = [said(0, [call]), said(0, "<think>one\ntwo</think>done")]
    with viewing(write(tmp_path / "r", rows), "--port", 0) as address:
        page.goto(address)
        for text, number in (r'print("\frac")', "#1"), ("one two</think>done ", "#2"):
            page.fill("[name=search][type=search]", text)
            press(page, "Enter")
            expect(page.locator("a.open")).to_have_text([number])
