"""What changes a row's meaning is honoured or refused, and a refusal's advice leads to a right reading."""

import json

import pytest

from core.base.errors import BadInput
from harness.scoring.rows import with_scores
from tests.support.data import CASES, PLAIN, chat, read_rows, refusal, settings_in, stage, texts

MISREAD = CASES / "misread"
EXAMPLE = {"prompt": "Q", "response": "A"}


def said(turns):
    return [(turn.role, *turn.parts) for turn in turns]


def rows_of(name):
    return [json.loads(line) for line in (MISREAD / name).read_text().splitlines()]


def test_the_tables():
    assert len(stage(MISREAD / "header_in_cell.csv", kind="sft")[1]) == 4
    assert [texts(each)[1] for each in stage(MISREAD / "joined.csv")[1]][2:] == ["Blue café", "Hello there"]
    with pytest.raises(BadInput, match="I came, I saw"):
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


def test_images_go_to_their_markers_in_any_user_turn(tmp_path):
    (only,), (both,) = (stage(MISREAD / f"{name}.jsonl", kind="sft")[1] for name in ("later_image_only", "later_image"))
    assert said(only.prompt) == [("user", "Hello."), ("assistant", "Hello."), ("user", "What colour is this?", None)]
    assert said(both.prompt)[::2] == [("user", None, "What colour is this?"), ("user", "And this one?", None)]
    image = str(MISREAD / "red.ppm")
    pair = {side: chat("Q", side, "And <image>?", side) for side in ("chosen", "rejected")} | {"image": image}
    assert "Images are supported only in the prompt" in refusal(tmp_path, [pair])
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
        ([EXAMPLE | {"clip": ["a/b.wav"]}], "score", "column clip"),
        ([PLAIN | {"context": "The note."}], "rm", "column context: this looks like part of the prompt"),
        ([{"question": "Q", "passages": ["One.", "Two."]}], "grpo", "column passages"),
        ([PLAIN | {"system_message": "Be brief."}], "dpo", "data.columns.system=system_message"),
        ([{"messages": chat("Q", "A"), "history": [["P", "B"]]}], "sft", "column history"),
        ([EXAMPLE | {"sample_weight": 0.5}], "sft", "a weight of 0.5 cannot be applied"),
        ([{"messages": chat("Q", "A", "R", "B"), "loss_mask": [0, 1]}], "sft", "column loss_mask"),
        ([PLAIN | {"flipped": True}], "rm", "may reverse the row's preference"),
        ([{"prompt": "Q", "responses": ["x", "y"], "scores": [1, 2], "higher_is_better": False}], "rm", "may reverse"),
        ([PLAIN | {"winner": "rejected"}], "rm", "`chosen` would be read as preferred"),
        ([{"messages": chat("Q", "A", weight=0.5)}], "sft", "`weight` is 0.5, and only 0 and 1 can be honoured"),
        ([{"messages": chat("Q", "A", audio="a.wav")}], "sft", "a message has `audio`"),
        ([{"messages": [*chat("Q", images=["a.png"]), chat("", "A")[1]]}], "sft", "a message has `images`"),
        (
            [{"prompt": "Q", "ranked_responses": [{"text": "x", "score": 1}, {"text": "y", "score": 2}]}],
            "rm",
            "contradicts",
        ),
    ],
)
def test_a_refusal_names_the_cause_and_the_key_that_reads_the_old_way(tmp_path, rows, kind, words):
    message = refusal(tmp_path, rows, kind=kind)
    assert words in message
    old_way, before = (
        read_rows(tmp_path, rows, each, kind=kind)[1] for each in (settings_in(message)[-1], "data.reader=1")
    )
    assert old_way == before != []


@pytest.mark.parametrize(
    "extra",
    [
        {"context": "Q", "weight": 1.0, "video": None, "flipped": False, "video_id": "abc", "label": 1},
        {"context": "", "history": [], "audios": [], "url": "https://example.org/a.mp4", "background": 3},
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
    message = refusal(tmp_path, [none_safe], "data.columns.response=best_response", kind="sft")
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
        advice = settings_in(message := refusal(tmp_path, [{"prompt": "Q"} | row]))
        assert "ranked_responses" not in message
        assert [texts(read_rows(tmp_path, [{"prompt": "Q"} | row], each)[1][0])[1] for each in advice] == ["y", "x"]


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
