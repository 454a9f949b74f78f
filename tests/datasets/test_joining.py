import pytest

from rollscope.core.errors import InputError
from tests.datasets.files import notes, rollout, task, verl_rollout, verl_task


def means(profile, field="name"):
    return [(row.fields[field], row.avg_reward) for row in profile.rows()]


def test_rollouts_that_do_not_line_up_with_tasks(profile_of):
    tasks = [{"_ng_task_index": index} for index in (10, 11, 12)]
    profile = profile_of(
        [rollout(12, 1), rollout(10, 0), rollout(99, 1), '{"_ng_task_index": 11, "rew'], tasks
    )
    assert means(profile, "_ng_task_index") == [(10, 0), (12, 1)]
    counts = {"tasks": 2, "rollouts": 3, "tasks_without_rollouts": 1, "orphans": 1, "bad_lines": 1}
    assert counts.items() <= profile.summary.items()
    assert profile.summary["avg_reward"] == 0.5
    assert sum(profile.report()["profile/rollout_reward"].counts) == 2


def test_the_index_is_the_rank_among_distinct_lines_and_the_older_one_is_the_line(profile_of):
    tasks = [{"name": name} for name in "aabc"]
    assert means(profile_of([rollout(2, 1)], tasks)) == [("c", 1)]
    old = [{"_task_index": index, "reward": reward} for index, reward in enumerate([1, 0, 1])]
    assert means(profile_of(old, tasks)) == [("a", 0.5), ("b", 1)]


def test_a_bad_task_line_does_not_shift_the_others(profile_of):
    profile = profile_of(
        [rollout(1, 0), rollout(2, 1)], ["# a comment", {"name": "a"}, "", '{"name": "b', {"name": "c"}]
    )
    assert means(profile) == [("c", 1)]
    assert profile.bad_lines.examples[0].file.endswith("tasks.jsonl")


def test_without_an_index_the_prompt_joins_however_the_server_echoed_it(profile_of):
    tasks = [task("\u00e9", name="a"), {"responses_create_params": {"input": "b \ud83d"}, "name": "b"}]
    echoed = [
        [
            {
                "type": "message",
                "content": [{"text": "b \ud83d", "type": "input_text"}],
                "role": "user",
                "id": None,
            }
        ],
        [{"content": "e\u0301", "role": "user", "type": "message"}],
        [{"content": "\u00e9", "role": "system"}],
    ]
    rows = [
        {"responses_create_params": {"input": text, "top_p": None}, "reward": n}
        for n, text in enumerate(echoed)
    ]
    profile = profile_of(rows, tasks)
    assert means(profile) == [("a", 1), ("b", 0)]
    assert profile.summary["orphans"] == 1
    assert "grouped by prompt" in notes(profile)


def test_position_never_joins(profile_of):
    with pytest.raises(InputError, match="no scored rollout matches a task"):
        profile_of([task("x", reward=1), task("y", reward=0)], [task("a"), task("b")])


def test_indexes_from_before_the_task_file_was_filtered(profile_of):
    tasks = [task(name, name=name) for name in "bd"]
    rows = [rollout(index, index, **task(name)) for index, name in enumerate("abcd")]
    profile = profile_of(rows, tasks)
    assert (means(profile), profile.summary["orphans"]) == ([("b", 1), ("d", 3)], 2)
    assert "For 2 tasks (such as 1), the index does not point at" in notes(profile)
    assert "For 1 task (such as 0), the index points at another prompt" in notes(profile)
    assert means(profile_of(rows, tasks, task_key="_ng_task_index")) == [("b", 0), ("d", 1)]


def test_the_index_is_trusted_when_an_agent_rewrote_every_prompt(profile_of):
    profile = profile_of([rollout(1, 1, **task("Solve: b"))], [task(name, name=name) for name in "ab"])
    assert means(profile) == [("b", 1)]
    assert "Is it the right task file?" in notes(profile)


def test_tasks_that_share_a_prompt_are_pointed_out(profile_of):
    tasks, rows = [task("q", name="a"), task("q", name="b")], [task("q", name="b", reward=1)]
    assert "same prompt" in notes(profile_of(rows, tasks))
    assert means(profile_of(rows, tasks, task_key="name")) == [("b", 1)]


def test_empty_prompts_are_not_one_task(profile_of):
    rows = [{"responses_create_params": {"input": []}, "task_idx": n, "reward": n} for n in (1, 0)]
    assert means(profile_of(rows), "task_idx") == [(0, 0), (1, 1)]


def test_an_id_that_the_task_file_lacks_falls_back_to_the_prompt(profile_of):
    rows = [{"example_id": 0, "prompt": "b", "reward": 1}]
    assert means(profile_of(rows, [{"prompt": "a"}, {"prompt": "b"}]), "prompt") == [("b", 1)]


@pytest.mark.parametrize(
    "template",
    [
        "system\nBe brief.\nuser\n{}\nassistant\n",
        "system\n\nBe brief.user\n\n{}assistant\n\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>",
        "[INST] {} [/INST]",
        "user\n{}\nmodel\n",
        "User: What is 1 + 1\nAssistant: 2\nUser: {}\nAssistant: Let me think.",
    ],
)
def test_a_prompt_joins_from_inside_a_chat_template(template, profile_of):
    questions = ["What is 1 + 1", "What is 1 + 12", "What is 1 + 1\nin base 2?", "一加一", "Go"]
    strangers = ["What is 1 + 13", "What is 1 + 1 squared", "Guess What is 1 + 12"]
    rows = [{"input": template.format(q), "score": n} for n, q in enumerate(questions + strangers)]
    if "Assistant: 2" in template:  # there, every stranger does ask the first task's question
        del rows[len(questions) :]
    profile = profile_of(rows, [verl_task(q, None, name=q) for q in questions])
    assert means(profile) == [(q, n) for n, q in enumerate(questions)]
    assert profile.summary["orphans"] == len(rows) - len(questions)


def test_the_ground_truth_chooses_among_tasks_with_one_prompt(profile_of):
    tasks = [verl_task("<image>How many?", truth, name=truth) for truth in ("3", "5")]
    rows = [verl_rollout("How many?", truth, score) for truth, score in (("5", 1), ("3", 0), ("9", 1))]
    profile = profile_of(rows, tasks)
    assert (means(profile), profile.summary["orphans"]) == ([("3", 0), ("5", 1)], 1)
    assert "another ground truth" in notes(profile)
