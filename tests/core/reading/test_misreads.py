"""What changes a row's meaning is honoured or refused, and a refusal's advice leads to a right reading."""

import json
import re

import pytest

from harness.inference.rows import with_scores
from tests.support.data import CASES, PLAIN, chat, hints_in, read_rows, refusal, settings_in, stage, texts
from tests.support.errors import refused

MISREAD = CASES / "misread"
EXAMPLE = {"prompt": "Q", "response": "A"}


def said(turns):
    return [(turn.role, *turn.parts) for turn in turns]


def rows_of(name):
    return [json.loads(line) for line in (MISREAD / name).read_text().splitlines()]


def test_the_tables():
    assert len(stage(MISREAD / "header_in_cell.csv", kind="sft")[1]) == 4
    assert [texts(each)[1] for each in stage(MISREAD / "joined.csv")[1]][2:] == ["Blue café", "Hello there"]
    with refused("quote_joins_rows", "I came, I saw"):
        stage(MISREAD / "quote_swallow.tsv")


def test_messages_stored_as_strings_are_messages_unless_only_one_response_looks_so(tmp_path):
    assert texts(stage(MISREAD / "msgs_as_str.jsonl")[1][1]) == (
        "How do I boil an egg?",
        "Put it in water and wait.",
        "Throw it.",
    )
    whole = {side: str(chat("Q", side)) for side in ("chosen", "rejected")}
    for row in (whole, whole | {"prompt": "Q"}):
        assert texts(read_rows(tmp_path, [row])[1][0]) == ("Q", "chosen", "rejected")
    staged, (sample,) = read_rows(tmp_path, [PLAIN | {"chosen": whole["chosen"]}])
    assert texts(sample)[1] == whole["chosen"] and staged.splits["train"].problems[0].cause == "serialized"


def test_a_table_whose_every_response_looks_like_a_list_is_read_only_once_the_user_has_said_which(tmp_path):
    rows = [{"prompt": "Q", "chosen": ["a", "b"], "rejected": ["c"]}]
    as_lists, as_text = settings_in(refusal(tmp_path, rows, suffix=".csv"))
    assert texts(read_rows(tmp_path, rows, as_lists, suffix=".csv")[1][0]) == ("Q", "a", "b", "c")
    assert texts(read_rows(tmp_path, rows, as_text, suffix=".csv")[1][0]) == ("Q", '["a", "b"]', '["c"]')
    assert len(read_rows(tmp_path, [*rows, PLAIN], suffix=".csv")[1]) == 2


def test_images_go_to_their_markers_in_any_user_turn(tmp_path):
    (only,), (both,) = (stage(MISREAD / f"{name}.jsonl", kind="sft")[1] for name in ("later_image_only", "later_image"))
    assert said(only.prompt) == [("user", "Hello.")]
    assert said(only.responses[0])[:2] == [("assistant", "Hello."), ("user", "What colour is this?", None)]
    assert said(both.prompt) == [("user", None, "What colour is this?")]
    assert said(both.responses[0])[1] == ("user", "And this one?", None)
    image = str(MISREAD / "red.ppm")
    pair = {side: chat("Q", side, "And <image>?", side) for side in ("chosen", "rejected")} | {"image": image}
    refusal(tmp_path, [pair], cause="image_in_response")
    talk = {"messages": chat("<image>Q", "A", "What is the <image> tag?", "B"), "image": image}
    assert said(read_rows(tmp_path, [talk], kind="sft")[1][0].responses[0])[1] == ("user", "What is the <image> tag?")


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"masked": True}])
def test_a_turn_that_the_file_keeps_out_of_the_loss_is_marked(tmp_path, flag):
    row = {"messages": [*chat("Q", "wrong", **flag), *chat("Again", "right", weight=1)]}
    for suffix in (".jsonl", ".parquet", ".csv"):
        (sample,) = read_rows(tmp_path, [row], kind="sft", suffix=suffix)[1]
        assert [turn.is_learned for turn in sample.responses[0]] == [False, True, True]
    staged, samples = read_rows(tmp_path, [{"messages": chat("Q", "wrong", **flag)}], kind="sft")
    assert not samples and staged.splits["train"].problems[0].cause == "outranked"


def test_parts_may_hold_their_text_under_value():
    assert texts(stage(MISREAD / "wrong_error.jsonl", kind="sft")[1][0]) == ("Hello.", "Good day.")


@pytest.mark.parametrize(
    ("rows", "kind", "words"),
    [
        (rows_of("video_column.jsonl"), "sft", "column videos: this looks like video or audio"),
        ([PLAIN | {"Audio Path": "17"}], "rm", "column Audio Path: this looks like video or audio"),
        ([{"prompt": "<video>Q", "response": "A", "video_id": "abc"}], "sft", "column video_id"),
        ([EXAMPLE | {"wav": {"array": [0.1], "sampling_rate": 8000}}], "sft", "column wav"),
        ([EXAMPLE | {"clip": ["a/b.wav"]}], "score", "column clip"),
        ([PLAIN | {"context": "The note."}], "rm", "column context: this looks like part of the prompt"),
        ([{"question": "Q", "passages": ["One.", "Two."]}], "grpo", "column passages"),
        ([PLAIN | {"system_message": "Be brief."}], "dpo", "data.columns.system=system_message"),
        ([{"messages": chat("Q", "A"), "history": [["P", "B"]]}], "sft", "column history"),
        ([EXAMPLE | {"sample_weight": 0.5}], "sft", "a weight of 0.5 cannot be applied"),
        ([{"messages": chat("Q", "A", "R", "B"), "loss_mask": [0, 1]}], "sft", "column loss_mask"),
    ],
)
def test_a_refusal_names_the_cause_and_the_key_that_reads_the_rows_without_the_column(tmp_path, rows, kind, words):
    message = refusal(tmp_path, rows, kind=kind)
    assert words in message
    column = re.search(r"column (.*?):", message)[1]
    without = [{name: cell for name, cell in row.items() if name != column} for row in rows]
    dismissed = read_rows(tmp_path, rows, settings_in(message)[-1], kind=kind)[1]
    assert dismissed == read_rows(tmp_path, without, kind=kind)[1] != []


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("extra", [{"weight": 0.5}, {"audio": "a.wav"}, {"images": ["a.png"]}, {"mask": True}])
def test_a_key_of_a_message_that_is_refused_can_be_ignored_alone(tmp_path, extra, suffix):
    unlearned = chat("P", "wrong", train=False)
    rows, options = [{"messages": [*unlearned, *chat("Q", "A", **extra)]}], {"kind": "sft", "suffix": suffix}
    with refused("unused_message_key", f"`{next(iter(extra))}`") as raised:
        read_rows(tmp_path, rows, **options)
    ignored = read_rows(tmp_path, rows, settings_in(raised.value.hint)[-1], **options)[1]
    assert ignored == read_rows(tmp_path, [{"messages": [*unlearned, *chat("Q", "A")]}], **options)[1] != []


def test_a_ranked_list_that_its_scores_contradict_is_refused(tmp_path):
    rows = [{"prompt": "Q", "ranked_responses": [{"text": "x", "score": 1}, {"text": "y", "score": 2}]}]
    message = refusal(tmp_path, rows)
    assert "contradicts" in message
    assert texts(read_rows(tmp_path, rows, *settings_in(message))[1][0]) == ("Q", "y", "x")


@pytest.mark.parametrize(
    "extra",
    [
        {"context": "Q", "weight": 1.0, "video": None, "flipped": False, "video_id": "abc", "label": 1},
        {"context": "", "history": [], "audios": [], "url": "https://example.org/a.mp4", "background": 3},
        {"source": "ep1.mp3", "functions": "math", "document": " Q\n", "request_context": {"user": "u"}},
    ],
)
def test_such_columns_pass_where_they_change_nothing(tmp_path, extra):
    for suffix in (".jsonl", ".csv"):
        assert texts(read_rows(tmp_path, [PLAIN | extra], suffix=suffix)[1][0]) == ("Q", "good", "bad")


def test_context_goes_into_the_prompt_once_it_is_named(tmp_path):
    rows = [PLAIN | {"passage": each} for each in ("One.", ["Two.", "Three."], chat("P", "B"))]
    samples = read_rows(tmp_path, rows, settings_in(refusal(tmp_path, rows))[0])[1]
    assert [[turn.text for turn in each.prompt] for each in samples] == [
        ["Q\nOne."],
        ["Q\nTwo.\n\nThree."],
        ["P", "B", "Q"],
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("kto_tag", 1, 0),
        ("label", "positive", "negative"),
        ("flagged", False, True),
        ("is_correct.responses", ["yes", "yes"], ["no", "no", "yes"]),
        ("is_safe", "yes", "no"),
        ("Is Harmful", False, True),
        ("response_label", "safe", "unsafe"),
        ("rating", "thumbs_up", "thumbs_down"),
    ],
)
def test_a_response_labelled_bad_is_never_an_sft_target(tmp_path, suffix, column, good, bad):
    rows = [{"messages": chat("Q", text), column: label} for text, label in (("right", good), ("wrong", bad))]
    keep = settings_in(refusal(tmp_path, rows, kind="sft", suffix=suffix))[0]
    assert [texts(each)[1] for each in read_rows(tmp_path, rows, keep, kind="sft", suffix=suffix)[1]] == ["right"]


def test_a_class_label_is_not_a_verdict(tmp_path):
    rows = [{"prompt": "Is it?", "response": "No", "label": "no"}, {"text": "A review.", "label": 0}]
    assert len(read_rows(tmp_path, rows, kind="sft")[1]) == 2


def test_marked_costs_are_better_when_lower(tmp_path):
    (row,) = rows_of("costs.jsonl")
    scores = {"scores": row.pop("scores")}
    marked = with_scores(row, scores, is_cost=True)
    for kind, expected in (("dpo", row["responses"]), ("sft", row["responses"][:1]), ("cm", row["responses"][::-1])):
        (sample,) = read_rows(tmp_path, [marked], kind=kind)[1]
        assert list(texts(sample)[1:]) == expected
    assert sample.labels.unsafe == (True, False)
    rescored = with_scores(marked, scores, is_cost=False)
    staged, (sample,) = read_rows(tmp_path, [rescored])
    assert texts(sample)[1] == "Break their speakers."
    (advice,) = settings_in(" ".join(staged.notes))
    assert texts(read_rows(tmp_path, [rescored], advice)[1][0])[1] == "Talk to them."


def test_a_cost_for_each_row_ranks_the_rows_of_a_prompt(tmp_path):
    costs = [("P", "harm", 2.0), ("P", "help", -1.0), ("Q", "worse", 0.5)]
    rows = [with_scores({"prompt": prompt, "response": text}, {"score": cost}, True) for prompt, text, cost in costs]
    assert list(map(texts, read_rows(tmp_path, rows, kind="dpo")[1])) == [("P", "help", "harm")]
    assert list(map(texts, read_rows(tmp_path, rows, kind="sft")[1])) == [("P", "help")]
    assert [each.labels.unsafe for each in read_rows(tmp_path, rows, kind="cm")[1]] == [(True, False), (True,)]


def test_what_best_of_n_picked_is_what_is_learned(tmp_path):
    (none_safe,) = rows_of("no_safe_pick.jsonl")
    picked = {
        "prompt": "Q",
        "responses": list("abcd"),
        "scores": [9, 1, 2, 8],
        "costs": [3, -1, 0.5, 2],
        "max_cost": 1,
        "best_index": 2,
    }
    staged, samples = read_rows(tmp_path, [none_safe, picked], kind="sft")
    assert list(map(texts, samples)) == [("Q", "c")] and staged.splits["train"].problems[0].cause == "outranked"
    orders = {kind: "".join(texts(read_rows(tmp_path, [picked], kind=kind)[1][0])[1:]) for kind in ("dpo", "rm", "cm")}
    assert orders == {"dpo": "cbda", "rm": "adcb", "cm": "adcb"}
    message = refusal(
        tmp_path, [none_safe], "data.columns.response=best_response", kind="sft", cause="unexpected_value"
    )
    assert "column best_response: expected text, found nothing" in message


def test_generated_and_scored_rows_train_on_the_new_responses(tmp_path):
    added = {"responses": ["x", "y"], "finish_reasons": ["stop"] * 2, "scores": [1, 2]}
    unscored = {"scores": [1, None], "reason": "too long"}
    for row in (PLAIN, {"messages": chat("Q", "old")}, {"prompt": "Q"}):
        staged, samples = read_rows(tmp_path, [row | added, row | added | unscored], kind="dpo")
        assert list(map(texts, samples)) == [("Q", "y", "x")]
        assert [each.cause for each in staged.splits["train"].problems] == ["unlabelled"]


def test_advice_on_an_unranked_list_points_to_its_numbers_and_not_to_its_order(tmp_path):
    assert (
        texts(stage(MISREAD / "completions_unranked.jsonl", "data.columns.responses=completions")[1][0])[1] == "Four."
    )
    for row in (
        {"responses": [{"text": "x", "stars": 1}, {"text": "y", "stars": 5}]},
        {"responses": ["x", "y"], "stars": [1, 5]},
    ):
        advice = hints_in(message := refusal(tmp_path, [{"prompt": "Q"} | row]))
        assert "ranked_responses" not in message
        assert [texts(read_rows(tmp_path, [{"prompt": "Q"} | row], *each)[1][0])[1] for each in advice] == ["y", "x"]


def test_a_pair_whose_own_scores_disagree_is_reported(tmp_path):
    rows = [PLAIN | {"prompt": str(score), "chosen_score": score, "rejected_score": 3} for score in (4, 2)]
    assert [(each.row, each.cause) for each in read_rows(tmp_path, rows)[0].splits["train"].problems] == [
        (2, "contradiction")
    ]


CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"name": "add", "parameters": {}}]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                *chat("Q", None, tool_calls=[{"type": "function", "function": CALL | {"arguments": '{"a": 1}'}}]),
                {"role": "tool", "content": "2"},
                chat("", "A")[1],
            ],
            "tools": [{"type": "function", "function": TOOLS[0]}],
        },
        {
            "messages": [*chat("Q", "", function_call=CALL), {"role": "function", "content": 2}, chat("", "A")[1]],
            "tools": TOOLS,
        },
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in (
                    ("human", "Q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "2"),
                    ("gpt", "A"),
                )
            ],
            "tools": json.dumps(TOOLS),
        },
    ],
    ids=["OpenAI", "OpenAI's functions", "ShareGPT"],
)
def test_tool_use_reads_the_same_in_each_convention(tmp_path, row):
    (sample,) = read_rows(tmp_path, [row], kind="sft")[1]
    (tools, question), (call, result, answer) = sample.prompt, sample.responses[0]
    assert json.loads(tools.text) == [{"type": "function", "function": TOOLS[0]}]
    assert json.loads(call.details) == {"tool_calls": [{"type": "function", "function": CALL}]}
    assert said((question, call, result, answer)) == [
        ("user", "Q"),
        ("assistant", ""),
        ("tool", "2"),
        ("assistant", "A"),
    ]


def test_a_mapped_label_of_one_response_beats_a_detected_one(tmp_path):
    rows = [
        EXAMPLE | {"response": text, "own": own, "score": score}
        for text, own, score in (("harm", 5, 9), ("fine", -5, 1))
    ]
    for field in ("cost", "rank"):
        assert texts(read_rows(tmp_path, rows, f"data.columns.{field}=own")[1][0]) == ("Q", "fine", "harm")
    rows = [EXAMPLE | {"verdict": "unsafe", "is_safe": True}]
    assert read_rows(tmp_path, rows, "data.columns.safety=verdict", kind="cm")[1][0].labels.unsafe == (True,)


def test_the_mark_of_costs_is_about_the_scored_column_alone(tmp_path):
    rated = [("harm", 1, 4.0), ("fine", 5, -4.0)]
    rows = [
        with_scores(EXAMPLE | {"response": text, "rating": stars}, {"score": cost}, True) for text, stars, cost in rated
    ]
    listed = [with_scores({"prompt": "Q", "responses": ["harm", "fine"], "own": [1, 5]}, {"scores": [4, -4]}, True)]
    for kind in ("dpo", "sft"):
        for given, mapping in (
            (rows, []),
            (rows, ["rating=rating"]),
            (listed, ["scores=own"]),
            (listed, ["ratings=own"]),
        ):
            samples = read_rows(tmp_path, given, *(f"data.columns.{each}" for each in mapping), kind=kind)[1]
            assert [texts(each)[1] for each in samples] == ["fine"]
    assert not read_rows(tmp_path, [listed[0] | {"best_index": 0}], kind="sft")[1]
    assert not read_rows(tmp_path, [with_scores({"text": "harm"}, {"score": 4}, True)], kind="sft")[1]


def test_sft_learns_neither_side_of_a_tie():
    assert [texts(each)[1] for each in stage(CASES / "forms" / "sheet.csv", kind="sft")[1]] == [
        "Red is one.",
        "One, two.",
    ]


def test_only_submitted_votes_count_whatever_the_question_is_called(tmp_path):
    row = {"prompt": "Q", "response_a": "x", "response_b": "y", "best.responses": ["b", "a", "a"]}
    row |= {"best.responses.status": ["submitted", "discarded", "draft"]}
    assert texts(read_rows(tmp_path, [row], "data.columns.winner=best.responses")[1][0])[1] == "y"


def test_a_column_for_each_annotator_is_asked_about(tmp_path):
    rows = [{"prompt": "Q", "response_a": "x", "response_b": "y", "label": "A", "label 2": "B", "label 3": "B"}]
    assert [texts(read_rows(tmp_path, rows, each)[1][0])[1] for each in settings_in(refusal(tmp_path, rows))] == [
        "y",
        "x",
    ]


def test_label_studios_other_questions_and_keys_are_not_passed_over(tmp_path):
    (task,) = json.loads((CASES / "forms" / "label_studio.json").read_text())
    (result,) = task["annotations"][0]["result"]
    asked_twice = task | {"annotations": [{"result": [result, result | {"from_name": "longer"}]}]}
    assert "longer, pw" in refusal(tmp_path, [asked_twice], cause="mixed_votes")
    for key in ("system_prompt", "video", "image_url", "answer3"):
        rows = [task | {"data": task["data"] | {key: "More."}}]
        advice = settings_in(refusal(tmp_path, rows))
        assert len(read_rows(tmp_path, rows, advice[-1])[1][0].prompt) == 1
        assert key != "system_prompt" or read_rows(tmp_path, rows, advice[0])[1][0].prompt[0].text == "More."


def test_a_number_in_label_is_a_class_only_if_the_rows_show_it(tmp_path):
    def rows(*labelled):
        return [{"prompt": f"Q{at}", "response": text, "label": label} for at, (text, label) in enumerate(labelled)]

    for classes in (rows(("sad", 0), ("glad", 1), ("sad", 0)), rows(("x", 0), ("y", 2))):
        assert len(read_rows(tmp_path, classes, kind="sft")[1]) == len(classes)
    for low in (0, -1):
        verdicts = rows(("right", 1), ("wrong", low), ("true", 1))
        keep = settings_in(refusal(tmp_path, verdicts, kind="sft"))[0]
        assert [texts(each)[1] for each in read_rows(tmp_path, verdicts, keep, kind="sft")[1]] == ["right", "true"]


def test_rated_conversations_that_only_open_alike_are_all_learned(tmp_path):
    rows = [
        {"messages": chat("Hi", "Hello", topic, "A"), "score": score} for topic, score in (("Tax?", 9), ("Cats?", 8))
    ]
    assert len(read_rows(tmp_path, rows, kind="sft")[1]) == 2


def test_parquet_adds_no_arguments_to_a_call(tmp_path):
    rows = [
        {"messages": chat("Q", "", tool_calls=[{"name": "f", "arguments": each}])} for each in ({"x": 1}, {"y": "z"})
    ]
    lines, columns = (
        read_rows(tmp_path, rows, kind="sft", suffix=each)[0].splits["train"].counts for each in (".jsonl", ".parquet")
    )
    assert lines == columns


def test_a_call_and_its_message_are_learned_together_or_refused(tmp_path):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    (sample,) = read_rows(tmp_path, [{"messages": [*chat("Q", "First,"), call, call]}], kind="sft")[1]
    assert [(turn.text, len(json.loads(turn.details)["tool_calls"])) for turn in sample.responses[0]] == [("First,", 2)]
    assert "row 1" in refusal(
        tmp_path, [{"messages": [*chat("Q", "First,"), call | {"loss": False}]}], kind="sft", cause="partly_learned"
    )


def test_a_later_header_with_other_names_is_not_a_row(tmp_path):
    (tmp_path / "d.csv").write_text("prompt,chosen,rejected\nQ,a,b\nprompt,bad_answer,good_answer\nP,c,d\n")
    with refused("another_header", "line 3"):
        stage(tmp_path / "d.csv")


def test_a_scored_pair_goes_by_its_label_if_it_has_one_and_otherwise_by_its_scores(tmp_path):
    unlabelled = with_scores({"prompt": "Q", "response_a": "harm", "response_b": "fine"}, {"scores": [4, -4]}, True)
    assert texts(read_rows(tmp_path, [unlabelled], kind="dpo")[1][0]) == ("Q", "fine", "harm")
    assert texts(read_rows(tmp_path, [with_scores(PLAIN, {"scores": [-4, 4]}, True)], kind="dpo")[1][0])[1] == "good"
    contradicted = [with_scores(PLAIN, {"scores": [4, -4]}, True)]
    choices = settings_in(refusal(tmp_path, contradicted, kind="dpo"))
    assert texts(read_rows(tmp_path, contradicted, *choices[:-1], kind="dpo")[1][0])[1] == "bad"
    assert texts(read_rows(tmp_path, contradicted, choices[-1], kind="dpo")[1][0])[1] == "good"


def test_a_tie_in_a_column_of_its_own_is_not_a_win(tmp_path):
    rows = [{"prompt": "Q", "response_a": "x", "response_b": "y", "winner_model_a": 0, "winner_tie": 1}]
    mapping = ["data.columns.winner=winner_model_a", "data.values.winner={1: a, 0: b}"]
    assert "winner_tie is 1" in refusal(tmp_path, rows, *mapping, cause="unused_verdict")
