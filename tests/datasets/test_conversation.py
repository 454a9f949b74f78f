import json

import pytest

from rollscope.datasets.formats.conversation import conversation_of


def outline(row):
    """Each entry as (turn, step, name, its text, its output's text)."""
    return [
        (
            e.turn,
            e.step,
            e.name,
            *("".join(part.value for part in parts) for parts in (e.parts, e.output or [])),
        )
        for e in conversation_of(row).entries
    ]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_turns_steps_and_outputs_beside_their_calls():
    output = [
        {"type": "reasoning", "summary": []},
        *({"type": "function_call", "name": name, "call_id": name, "arguments": "x"} for name in "fg"),
        *({"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "gfh"),
        say("assistant", [{"type": "output_text", "text": "hmm</think>\n\nDone"}]),
        say("user", "More"),
        {"type": "mcp_call", "name": "search", "arguments": "y", "output": "found"},
        say("assistant", [{"type": "refusal", "refusal": "No"}]),
    ]
    row = {
        "responses_create_params": {"instructions": "Be brief", "input": "Go"},
        "response": {"output": output},
    }
    assert outline(row) == [
        (0, 0, "system", "Be brief", ""),
        (1, 0, "user", "Go", ""),
        (1, 0, "reasoning", "", ""),
        (1, 1, "f", "x", "F"),
        (1, 2, "g", "x", "G"),
        (1, 2, "tool output", "H", ""),
        (1, 2, "reasoning", "hmm", ""),
        (1, 2, "assistant", "Done", ""),
        (2, 0, "user", "More", ""),
        (2, 1, "search", "y", "found"),
        (2, 1, "assistant", "No", ""),
    ]


def test_verifiers_and_verl():
    call = json.dumps({"id": "1", "function": {"name": "add", "arguments": "2 2"}})
    completion = [
        say("assistant", None, reasoning_content="Add", tool_calls=[call]),
        say("tool", "4", tool_call_id="1"),
    ]
    assert outline({"prompt": [say("user", "2+2")], "completion": completion}) == [
        (1, 0, "user", "2+2", ""),
        (1, 0, "reasoning", "Add", ""),
        (1, 1, "add", "2 2", "4"),
    ]
    assert outline({"input": "2+2", "output": "4"}) == [
        (1, 0, "user", "2+2", ""),
        (1, 0, "assistant", "4", ""),
    ]


def test_transitions_that_repeat_the_history_show_it_once():
    a, b, c = say("user", "a"), say("assistant", "b"), say("user", "c")
    for output in [[a], [a, b], [a, b, c]], [[a, b], [c]]:
        assert [entry[3] for entry in outline({"response": {"output": output}})] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("data:image/png;base64,AAAA", "image"),
        ({"url": "data:image/jpeg;base64,AAAA"}, "image"),
        ("http://127.0.0.1:9/a.png", "json"),
        ("data:text/html;base64,AAAA", "json"),
    ],
)
def test_only_inline_bitmaps_are_images(url, kind):
    (entry,) = conversation_of({"prompt": [say("user", [{"type": "input_image", "image_url": url}])]}).entries
    assert entry.parts[0].kind == kind


def test_nothing_of_an_odd_row_is_hidden():
    unknown = {"type": "web_search_call", "query": "q"}
    request = {
        "input": [unknown, 7, say("user", "hi", name="Ann")],
        "temperature": 0,
        "seed": 1,
        "tools": [3],
    }
    conversation = conversation_of({"responses_create_params": request, "response": {"id": "r"}, "x": [1]})
    assert [json.loads(entry.parts[0].value) for entry in conversation.entries[:2]] == [unknown, 7]
    assert "Ann" in conversation.as_text()
    assert (conversation.sampling, conversation.tools) == ({"temperature": 0}, [("tool", 3)])
    assert conversation.other == {"x": [1], "responses_create_params": {"seed": 1}, "response": {"id": "r"}}
