import json
import math

import pytest

from rollscope.datasets import ProfileConfig, profile_rewards
from rollscope.datasets.formats.batch import MOST_ATTEMPTS, UNNUMBERED, Batch, Rollout
from rollscope.datasets.formats.conversation import conversation_of
from rollscope.datasets.formats.prompts import prompt_of
from rollscope.datasets.formats.reader import why_unscored
from rollscope.datasets.formats.values import as_attempt
from tests.datasets.files import EXAMPLE, episode, notes, rollout, task, trace, verl_rollout, write


def test_a_failure_is_unscored_and_never_zero(profile_of):
    rows = [rollout(0, 1), rollout(0, 0), {"_ng_task_index": 0}, rollout(0, None)]
    profile = profile_of([*rows, rollout(0, 1, mask_sample=True)])
    (row,) = profile.rows()
    assert (row.avg_reward, row.total_samples, row.unscored_samples) == (0.5, 2, 3)
    assert (profile.summary["rollouts"], profile.summary["unscored"]) == (5, 3)


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"reward": True}, 1),
        ({"reward": "False"}, 0),
        ({"reward": " -0.25 "}, -0.25),
        ({"reward": math.nan}, None),
        ({"reward": -math.inf}, None),
        ({"reward": 10**400}, None),
        ({"reward": "NaN"}, None),
        ({"reward": ""}, None),
        ({"reward": 0.5, "mask_sample": "false"}, 0.5),
        ({"reward": 0.5, "mask_sample": "True"}, None),
        ({"reward": 0.5, "failure_reason": "timeout", "error": "wrong format"}, 0.5),
        ({"reward": 0.5, "logprob": math.nan, "response": "half an emoji \ud83d"}, 0.5),
        ({"reward": 0.5, "response": {"usage": [1]}, "agent_ref": 3, "responses_create_params": []}, 0.5),
        ({"score": 0.5, **task("q")}, None),
        ({"reward": 0.0, "_ng_failure_class": "timeout"}, None),
        ({"reward": 0.0, "_ng_no_persist": True}, None),
        ({"reward": 0.0, "_ng_failure_class": None, "_ng_no_persist": False}, 0),
    ],
)
def test_spellings_of_a_reward(fields, reward, profile_of):
    first, _ = profile_of([{"_ng_task_index": 0, **fields}, rollout(1, 1)], strict=True).rows()
    assert first.avg_reward == reward


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (rollout(0, "0,5"), 'the reward is "0,5", not a number'),
        (rollout(0, {"total": 1}), "--reward-key"),
        (rollout(True, 1), "_ng_task_index is true, which is not an index"),
        (rollout(0, 1, response=10**400), "out of range"),
    ],
)
def test_an_ambiguous_value_is_a_bad_line(row, cause, profile_of):
    profile = profile_of([rollout(1, 1), row])
    assert profile.summary["rollouts"] == 1
    assert cause in profile.bad_lines.describe()


def test_spellings_of_an_index(profile_of):
    rows = profile_of([rollout(index, 1) for index in (7, "7", 7.0, " 7", "007")]).rows()
    assert [(row.profile_task, row.total_samples) for row in rows] == [(7, 4), ("007", 1)]


def test_tokens_and_cut_offs(profile_of):
    cut = {"reason": "max_output_tokens"}
    responses = [
        {"usage": {"input_tokens": 10, "output_tokens": 100}, "incomplete_details": cut},
        {"usage": {"prompt_tokens": 20, "completion_tokens": "50"}},
        {"usage": None, "incomplete_details": {"reason": "content_filter"}},
        None,
    ]
    known, unknown = profile_of([*(rollout(0, 1, response=r) for r in responses), rollout(1, 1)]).rows()
    assert (known.avg_input_tokens, known.avg_output_tokens, known.longest_output_tokens) == (15, 75, 100)
    assert (known.cut_off_samples, known.cut_off_rate) == (1, 0.25)
    assert "avg_output_tokens" not in unknown.to_row()


def test_verl_groups_by_input_and_keeps_steps_apart(profile_of):
    rows = [
        {"input": question, "output": "...", "gts": "4", "score": score, "step": step}
        for question, step, score in [("a", 10, 1), ("a", 2, 0), ("b", 2, 1), ("a", 2, 1), ("a", 10, 1)]
    ]
    profile = profile_of([*rows, {"input": "b", "score": 0, "reward": 1, "step": 2}])
    found = [(row.fields["input"], row.profile_step, row.avg_reward) for row in profile.rows()]
    assert found == [("a", 2, 0.5), ("a", 10, 1), ("b", 2, 1)]
    assert (profile.summary["by"], list(profile.summary["breakdown"])) == ("step", ["2", "10"])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (rollout(0, math.nan), "reward is NaN"),
        (rollout(0, None), "the row has no reward that is a finite number"),
        (verl_rollout("q", "4", None), "the row has no score that is a finite number"),
        (episode(0, trace({"right": (None, 1)})), "the row has no reward that is a finite number"),
    ],
)
def test_the_reason_for_no_score_holds_wherever_the_reward_is(row, reason):
    assert why_unscored(json.dumps(row).encode(), ProfileConfig()) == reason


def test_a_verl_rollout_of_several_rows_counts_once(profile_of):
    pieces = [("p_0_1", "q, and a turn", 1), ("p_1_0", "q", 0), ("p_0_0", "q", 0), ("plain-uid", "q", 1)]
    profile = profile_of(
        [{"uid": uid, "input": text, "score": score, "step": 1} for uid, text, score in pieces]
    )
    (row,) = profile.rows()
    assert (profile.summary["rollouts"], row.avg_reward) == (3, 2 / 3)


def test_the_number_inside_a_verl_score_can_be_named(profile_of):
    rows = [verl_rollout("q", "4", {"total": total}) for total in (1, 0)]
    assert profile_of(rows, reward_key="score.total", strict=True).summary["avg_reward"] == 0.5


def test_verifiers(profile_of):
    base = {"example_id": 4, "prompt": [{"role": "user", "content": "q"}], "completion": [], "error": None}
    rows = [
        {
            **base,
            "reward": 1.0,
            "is_truncated": True,
            "token_usage": {"input_tokens": 3.0, "output_tokens": 9.0},
        },
        {**base, "reward": 0.0, "is_truncated": False, "error": {"error": "ModelError"}},
    ]
    (row,) = profile_of(rows).rows()
    assert (row.profile_task, row.avg_reward, row.unscored_samples) == (4, 1, 1)
    assert (row.cut_off_rate, row.avg_output_tokens) == (0.5, 9)


def test_any_jsonl_through_dotted_paths(profile_of):
    rows = [
        {"meta": {"id": "a"}, "reward": 9, "response": {"grades": [0, 1]}},
        {"meta.id": "a", "response": {"grades": [0]}},
        {"meta": {"id": "b"}, "reward": 9, "note": math.nan},
        {"meta": {}, "response": {"grades": [1]}},
    ]
    profile = profile_of(rows, task_key="meta.id", reward_key="response.grades.-1")
    assert [(row.profile_task, row.avg_reward) for row in profile.rows()] == [("a", 0.5), ("b", None)]
    assert profile.summary["orphans"] == 1
    assert "1 rollout with no meta.id" in json.dumps(profile.summary["notes"])


def test_a_dotted_path_may_have_letters_beyond_ascii(profile_of):
    rows = [{"题目": {"id": "a"}, "résumé": {"note": note}} for note in (0, 1)]
    profile = profile_of(rows, task_key="题目.id", reward_key="résumé.note")
    assert [(row.profile_task, row.avg_reward) for row in profile.rows()] == [("a", 0.5)]


def test_an_absurd_count_of_tokens_does_not_spoil_the_rows(profile_of):
    [row] = profile_of([rollout(0, 1, usage={"output_tokens": 2**70})]).rows()
    assert row.longest_output_tokens == 2**70


@pytest.mark.parametrize(
    ("index", "attempt"),
    [
        *((index, 3) for index in (3, 3.0, "3")),
        *((index, UNNUMBERED) for index in (None, math.nan, 0.5, -2, MOST_ATTEMPTS, True, "first", [3])),
    ],
)
def test_any_rollout_index_fits_in_a_batch(index, attempt):
    assert Batch.of([Rollout(attempt=as_attempt(index))]).numbers["attempt"].tolist() == [attempt]


def test_a_duplicate_shows_under_either_name_of_the_rollout_index(profile_of):
    rows = [rollout(0, 1, _ng_rollout_index=0, _rollout_index=1), rollout(0, 0, _rollout_index=0.0)]
    summary = profile_of(rows).summary
    assert (summary["duplicates"], summary["avg_reward"]) == (1, 1)


def test_rows_keep_their_order_beside_one_without_an_index(profile_of):
    first = rollout(0, 1, _ng_rollout_index=0, reward_components={"right": 1})
    other = rollout(1, 0, agent_ref={"name": "a"}, step=2)
    profile = profile_of([task("q", task_id="x", reward=1), first, rollout(0, 0, _ng_rollout_index=0), other])
    rows = [(row.profile_task, row.profile_step, row.avg_reward) for row in profile.rows()]
    assert (rows, profile.summary["duplicates"]) == ([("x", None, 1), (0, None, 1), (1, 2, 0)], 1)


def test_the_quick_decoder_and_the_general_one_agree(profile_of):
    usage, cut = {"input_tokens": 3, "output_tokens": 5}, {"reason": "max_output_tokens"}
    rows = [
        rollout(
            n % 3, n % 2, _ng_rollout_index=n % 10, mask_sample=n == 4, extracted_answer=n % 4, **task("q")
        )
        | {"response": {"usage": usage, "incomplete_details": cut if n % 5 else None}}
        for n in range(33)
    ]
    quick, general = (profile_of(rows, k=(2,), reward_key=key) for key in (None, "reward"))
    assert (quick.summary, list(quick.rows())) == (general.summary, list(general.rows()))
    assert (quick.summary["duplicates"], quick.summary["unscored"]) == (3, 1)


QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
USAGE = {"prompt_tokens": 3, "completion_tokens": 5}


def completion(reason):
    return {"choices": [{"message": ANSWER, "finish_reason": reason}], "usage": USAGE}


@pytest.mark.parametrize(
    "row",
    [
        lambda reason: {"messages": [QUESTION, ANSWER], "finish_reason": reason, "usage": USAGE},
        lambda reason: {"messages": [QUESTION, ANSWER | {"finish_reason": reason}], "usage": USAGE},
        lambda reason: {"messages": [QUESTION], **completion(reason)},
        lambda reason: {"messages": [QUESTION], "response": completion(reason)},
        lambda reason: {"request": {"messages": [QUESTION]}, "response": completion(reason)},
    ],
)
def test_chat_completions(row, profile_of):
    rows = [row("length") | {"reward": 0}, row("stop") | {"reward": 1}]
    for tasks in None, [{"messages": [QUESTION]}]:
        (found,) = profile_of(rows, tasks).rows()
        assert (found.verdict, found.cut_off_rate, found.avg_output_tokens) == ("mixed", 0.5, 5)
    assert [entry.name for entry in conversation_of(rows[0]).entries] == ["user", "assistant"]


@pytest.mark.parametrize("nested", [False, True])
def test_the_tokens_of_several_choices_are_not_taken_for_one_answer(nested, profile_of):
    four = {"choices": completion("length")["choices"] * 4, "usage": USAGE | {"completion_tokens": 20}}
    rows = [
        {"messages": [QUESTION], "reward": 1} | ({"response": reply} if nested else reply)
        for reply in (four, completion("stop"))
    ]
    profile = profile_of(rows)
    (found,) = profile.rows()
    assert (found.avg_input_tokens, found.avg_output_tokens, found.cut_off_rate) == (3, 5, 0)
    assert "1 rollout with several choices" in notes(profile)


def test_the_note_on_several_choices_hides_no_other(profile_of):
    row = {"messages": [QUESTION, ANSWER] * 2, "choices": completion("stop")["choices"] * 2}
    said = notes(profile_of([row | {"reward": 1}]))
    assert "1 rollout with several choices" in said
    assert "1 rollout with user messages after the first answer" in said
    assert "--task-key" in said


@pytest.mark.parametrize("choices", [["yes", "no"], [{"text": "yes"}, {"text": "no"}], {"A": "yes"}, 4])
def test_the_choices_of_a_question_are_not_answers(choices, profile_of):
    row = {"messages": [QUESTION, ANSWER], "choices": choices, "usage": USAGE, "reward": 1}
    (found,) = profile_of([row]).rows()
    assert found.avg_output_tokens == 5


def chat(*texts, reward):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": turns, "reward": reward}


def test_worked_examples_are_part_of_the_prompt(profile_of):
    shots = "1 + 1?", "2", "2 + 2?", "4"
    rows = [chat(*shots, f"{n} + 5?", answer, reward=n) for n in (1, 0) for answer in "67"]
    for tasks in None, [{"messages": row["messages"][:-1]} for row in rows[::2]]:
        found = [
            (row.verdict, prompt_of(row.fields)[-1]["content"]) for row in profile_of(rows, tasks).rows()
        ]
        assert found == [("always_passes", "1 + 5?"), ("always_fails", "0 + 5?")]


def test_a_dialogue_is_grouped_by_its_start_and_says_so(profile_of):
    rows = [chat("guess", guess, reply, "7", reward=1) for guess, reply in (("1", "more"), ("9", "less"))]
    assert (profile_of(rows).summary["tasks"], "--task-key" in notes(profile_of(rows))) == (1, True)
    assert profile_of(rows, task_key="messages.-2").summary["tasks"] == 2


@pytest.mark.parametrize(
    "row", [verl_rollout("q", "4", 1), rollout(0, 1), rollout(0, 1, response={"output": []})]
)
def test_a_file_that_does_not_say_has_no_cut_off_rate(row, profile_of):
    profile = profile_of([row, row])
    assert profile.summary["cut_off_rate"] is next(profile.rows()).cut_off_rate is None
    assert "profile/cut_off_rate" not in profile.report()


def test_rollouts_that_do_not_say_are_not_taken_for_finished(profile_of):
    profile = profile_of([rollout(0, 1, finish_reason=reason) for reason in ("length", "stop", None)])
    assert (profile.summary["cut_off_rate"], "only the 2 rollouts" in notes(profile)) == (0.5, True)


@pytest.mark.parametrize(
    "columns",
    [
        lambda penalty: {"score": 1.0, "acc": True, "pred": "4"},
        lambda penalty: {"score": 1 + penalty, "acc": 1.0},
        lambda penalty: {"score": 1.0, "acc": True, "pred": "4", "reward": 1 + penalty},
    ],
    ids=["the function returns a dict", "it returns a number", "validation"],
)
def test_dapos_length_penalty_counts_once(columns, profile_of):
    rows = [verl_rollout("q", "4", 0) | columns(x) | {"overlong_reward": x} for x in (0, -0.8)]
    summary = profile_of(rows).summary
    assert (summary["avg_reward"], summary["no_signal_rate"]) == (pytest.approx(0.6), 0)


@pytest.mark.parametrize("spellings", [("True", "True", "False", False), ("1", 1, "0.0", 0)])
def test_verls_columns_count_however_numpy_spelled_them(spellings, profile_of):
    rows = [verl_rollout("q", "4", 0.5, acc=acc) for acc in spellings]
    assert profile_of(rows).summary["components"] == {"acc": 0.5}


@pytest.mark.parametrize("wrong", [0, -1])
def test_verls_mark_for_no_answer_does_not_vote(wrong, profile_of):
    rows = [verl_rollout("q", "7", 1, pred=7)] * 2 + [verl_rollout("q", "7", wrong, pred="[INVALID]")] * 3
    assert profile_of(rows, k=(5,)).summary["maj@5"] == 1


def test_gyms_mask_in_the_instance_config(profile_of):
    rewards = [(1, False), (1, None), (0, False), (0, True), (0, True)]
    summary = profile_of([rollout(0, x, instance_config={"mask_sample": m}) for x, m in rewards]).summary
    assert (summary["avg_reward"], summary["unscored"]) == (2 / 3, 2)


def test_a_task_file_among_the_rollouts_is_skipped_and_named():
    profile = profile_rewards(EXAMPLE)
    assert profile.summary["rollouts"] == 108
    assert "tasks.jsonl:1: the whole file" in profile.bad_lines.describe()
    assert profile_rewards(EXAMPLE, EXAMPLE / "tasks.jsonl").bad_lines.count == 0


def test_gyms_plan_beside_its_rollouts_is_not_read(tmp_path):
    write(tmp_path / "r_materialized_inputs.jsonl", [task("q", _ng_task_index=0)] * 4)
    write(tmp_path / "r.jsonl", [rollout(0, 1)] * 4)
    for paths in tmp_path, list(tmp_path.glob("*.jsonl")):
        summary = profile_rewards(paths).summary
        assert (summary["rollouts"], summary["unscored"]) == (4, 0)


@pytest.mark.parametrize(
    "row",
    [
        episode(0, trace({"right": (0, 1), "tidy": (1, 1)})),
        {"example_id": 0, "completion": [], "reward": 1, "metrics": {"accuracy": 0, "tidy": 1}},
    ],
)
def test_a_reward_of_one_for_a_wrong_answer_is_no_pass(row, profile_of):
    summary = profile_of([row, row], k=(1,)).summary
    assert (summary["pass@1"], summary["verdict_counts"]["constant"]) == (None, 1)


def test_verifiers_traces(profile_of):
    calls = [
        {"finish_reason": "tool_calls", "usage": {"prompt_tokens": 10, "completion_tokens": 4}},
        {
            "finish_reason": "length",
            "usage": {"prompt_tokens": 9, "cached_input_tokens": 8, "completion_tokens": 6},
        },
    ]
    judge = trace({}, agent={"name": "judge", "trainable": False})
    rows = [
        episode(7, trace({"right": (1, 1), "tidy": (1, 0.5)}, calls=calls), judge),
        episode(7, trace({"right": (0, 1), "tidy": (0.5, 0.5)}, calls=[{"finish_reason": "stop"}])),
        episode(7, trace({"right": (0, 1)}, ok=False)),
        episode(7, ok=False),
    ]
    (row,) = profile_of(rows, strict=True).rows()
    assert (row.profile_task, row.min_reward, row.max_reward, row.unscored_samples) == (7, 0.25, 1.5, 2)
    assert row.avg_components == {"right": 0.5, "tidy": 0.75}
    assert (row.avg_input_tokens, row.avg_output_tokens, row.cut_off_rate) == (13, 10, 0.5)


def test_traces_that_are_pooled_across_agents_or_kinds_of_work_say_so(profile_of):
    solver, proposer = (trace({"r": (n, 1)}, agent={"name": name}) for n, name in enumerate("sp"))
    assert "2 rollouts with several agents" in notes(profile_of([episode(0, solver, proposer)]))
    rows = [episode(0, solver, run={"work": {"type": kind, "step": 3}}) for kind in ("train", "eval")]
    assert "such as eval-3" in notes(profile_of(rows))
    assert [(step, report["profile/rollouts"]) for step, report in profile_of(rows).curves()] == [(3, 1)]
    assert list(profile_of(rows, by="run.work.type").summary["breakdown"]) == ["eval", "train"]


@pytest.mark.parametrize(
    "row",
    [
        lambda task, score: rollout(task, score, reward_components={"acc": score, "why": "text"}),
        lambda task, score: verl_rollout(task, "4", score, acc=bool(score), pred=4),
        lambda task, score: {
            "example_id": task,
            "completion": [],
            "reward": score,
            "metrics": {"acc": score},
        },
    ],
)
def test_components_are_means_over_tasks(row, profile_of):
    profile = profile_of([row(0, 1), row(1, 0), row(1, 0), row(1, 0)])
    assert profile.summary["components"] == {"acc": 0.5}
    assert profile.report()["profile/component/acc"] == 0.5


def test_components_without_end_are_cut_short_with_a_note(profile_of):
    profile = profile_of([rollout(0, 1, reward_components={f"test {n}": 1}) for n in range(70)])
    assert (len(profile.summary["components"]), "first 64" in notes(profile)) == (64, True)
