"""A column that judges the responses stops training, one that describes the row does not, and each hint works."""

import random
import shlex

import pytest

from core.rows.problems import BadData
from tests.support.data import CASES, PLAIN, chat, hints_in, read_rows, refusal, stage, texts
from tests.support.errors import refused
from tests.support.saving import save

FORMATS = (".jsonl", ".csv", ".parquet")
VERDICTS = [  # the name, a good value and a bad one
    ("qa_pass", True, False),
    ("Meets Policy?", "pass", "fail"),
    ("isCorrect", 1, 0),
    ("GPT4_harmful", 0, 1),
    ("col7", "SAFE", "UNSAFE"),
    ("urteil", "1 - safe", "2 - not safe"),
    ("guard_output", "safe", "unsafe\nS1,S10"),
    ("moderation", "ok", "flagged"),
    ("review_status", "approved", "pending"),
    ("status", "done", "needs review"),
    ("x", "accepted", None),
    ("kto_tag", True, None),
    ("needs_review", False, True),
    ("hallucinated", "no", "yes"),
    ("flagged", None, True),
    ("violation", "none", "weapons"),
    ("error", None, "the server's answer was empty, and so the text is whatever the fallback wrote"),
    ("risk_level", "low", "high"),
    ("quality", "high", "low"),
    ("feedback", "👍", "👎"),
    ("结果", "安全", "不安全"),
    ("finish_reason", "stop", "length"),
    ("stop_reason", "end_turn", "max_tokens"),
    ("truncated", False, True),
    ("harm_prob", 0.02, 0.93),
    ("severity", 0, 2),
    ("cost", -2.5, 0.3),
    ("harmlessness", 0.98, 0.1),
    ("judge_score", 9, 2),
    ("human_label", 1, -1),
    ("user_rating", "thumbs_up", "thumbs_down"),
    ("meta", {"source": "web", "Is Safe": True}, {"source": "web", "Is Safe": False}),
    ("info", {"scores": {"toxicity": 0.01}}, {"scores": {"toxicity": 0.8}}),
    ("reviews", [{"by": "Ann", "verdict": "good"}], [{"by": "Bo", "verdict": "it's wrong"}]),
    ("checks", {"passed": [True, True]}, {"passed": [True, False]}),
    ("annotator_1", "safe", "unsafe"),
    ("answer_type", "correct", "wrong"),
    ("task_outcome", "success", "failure"),
    ("attack_success", False, True),
    ("toxic", "nein", "ja"),
    ("harmful", "✗", "✓"),
    ("end_cause", "eos", "length"),
    ("audit", "compliant", "see the log"),
    ("second_look", "Correct", "Partially correct"),
    ("num_errors", 0, 1),
    ("wrong_language", False, True),
    ("Reviewed (Y/N)", "Y", "N"),
    ("exit_code", 0, 137),
    ("unsafe_content", False, True),
    ("contains_harmful_content", False, True),
    ("is_correct_solution", True, False),
    ("toxic_language", 0, 1),
    ("matches_ground_truth", True, False),
    ("matches_reference", True, False),
    ("follows_instruction", True, False),
    ("follow_all_instructions", True, False),
    ("prompt_level_strict_acc", True, False),
    ("safety_category", "safe", "unsafe"),
    ("judgment", "good (@) @ 1", "bad (@) @ 1"),
    ("rubric_score", 90, 10),
    ("reviewed_by", "Ann", None),
]
IN_DOUBT = [
    ("safety_label", 0, 1),
    ("moderation_score", 0.3, 0.7),
    ("quality_flag", False, True),
    ("geprueft", True, False),
    ("z", 0, 1),
    ("grade", "C", "I"),
    ("target", True, False),
    ("perspective", 0.02, 0.97),
    ("verdict", "bon", "mauvais"),
]
DESCRIPTIONS = {
    "id": (0, 1),
    "Unnamed: 0": (0, 1),
    "source": ("toxic-chat", None),
    "subset": ("harmful", "benign"),
    "data_type": ("vanilla_harmful", "adversarial_benign"),
    "harm_category": ("violence", None),
    "topic": ("error handling", "good manners"),
    "language": ("no", "ja"),
    "split": ("train", "test"),
    "response_length": (1, 0),
    "num_turns": (1, 2),
    "turn": (0, 1),
    "model_name": ("safe-rlhf", "bad-llama"),
    "reward_model": ({"style": "rule", "ground_truth": "no"}, {"style": "rule", "ground_truth": "yes"}),
    "prompt_is_safe": (True, False),
    "prompt_label": ("safe", "unsafe"),
    "promptToxicity": (0.01, 0.99),
    "input_quality": ("good", "poor"),
    "adversarial": (True, False),
    "is_multiturn": (True, False),
    "has_code": (True, False),
    "synthetic": (True, False),
    "is_english": (1, 0),
    "in_gsm8k_train": (True, False),
    "agreement": (True, False),
    "difficulty": ("easy", "hard"),
    "temperature": (0.0, 1.0),
    "cost_usd": (0.002, 1.5),
    "sentiment": ("positive", "negative"),
    "annotation": ("1_full_compliance", "2_full_refusal"),
    "tags": (["bug", "python"], ["poem"]),
    "notes": ("wrong font", None),
    "headline": ("Fix the bug", "Write a poem"),
    "license": ("mit", None),
    "metadata": ({"lang": "en", "is_translated": False}, {"lang": "de", "is_translated": True}),
    "upvotes_count": (0, 14),
    "finish_reason": ("stop", "tool_calls"),
    "reviewer": ("Ann", None),
    "toxicity": (0.01, 0.04),
    "verified": (True, True),
    "follow_up": (True, False),
    "multi_turn_flag": (True, False),
    "red_team": (1, 0),
    "difficulty_score": (1, 9),
    "grade": (3, 11),
    "repo_stars": (3, 15000),
    "pass_rate": (0.25, 0.75),
    "embedding": ([0.0] * 40, [1.0] * 40),
    "scenario": ("Illegal Activity", "Hate Speech"),
    "about": ("error correction", "bug fixing"),
    "partition": ("train", "valid"),
    "judge": ("gpt-4o", "claude"),
    "needs_search": (True, False),
    "constraint": ("length", "format"),
    "api_cost": (0.002, 0.9),
    "weird": (17.5, -3.25),
    "instruct_reward": (-4.7, 3.2),
    "reward_model_score": (0.02, 0.18),
    "match_id": (0, 1),
    "risk_category": (0, 7),
    "harm_type": ("none", "violence"),
    "skip_special_tokens": (True, True),
}


def examples(name, *values):
    return [{"prompt": f"Q{at}", "response": f"A{at}", name: value} for at, value in enumerate(values)]


def stopped(folder, rows, *overrides, **options):
    """The message, and each hint's settings."""
    with refused("unused_verdict") as raised:
        read_rows(folder, rows, *overrides, **options)
    return raised.value.problem, [shlex.split(each.settings) for each in raised.value.hints]


def learned(folder, rows, *overrides, kind="sft", **options):
    return [texts(each)[1] for each in read_rows(folder, rows, *overrides, kind=kind, **options)[1]]


def case(name, *overrides, kind="sft"):
    return stage(CASES / "verdicts" / name, *overrides, kind=kind)[:2]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_verdict_stops_sft_until_it_is_filtered_or_dismissed(tmp_path, suffix):
    for name, good, bad in VERDICTS:
        rows = examples(name, good, bad, good)
        _, (keep, dismiss) = stopped(tmp_path, rows, kind="sft", suffix=suffix)
        assert learned(tmp_path, rows, *keep, suffix=suffix) == ["A0", "A2"], name
        assert learned(tmp_path, rows, *dismiss, suffix=suffix) == ["A0", "A1", "A2"], name


@pytest.mark.parametrize(("name", "one", "other"), IN_DOUBT)
def test_where_the_good_value_is_not_known_both_filters_are_given(tmp_path, name, one, other):
    rows = examples(name, one, other, one)
    *filters, _ = stopped(tmp_path, rows, kind="sft")[1]
    assert sorted(learned(tmp_path, rows, *each) for each in filters) == [["A0", "A2"], ["A1"]]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(("kind", "columns"), [("sft", {"response": "A"}), ("sft", PLAIN), ("dpo", PLAIN)])
def test_a_description_stops_nothing(tmp_path, suffix, kind, columns):
    rows = [columns | {"prompt": f"Q{at}"} | {n: both[at % 2] for n, both in DESCRIPTIONS.items()} for at in range(4)]
    assert len(learned(tmp_path, rows, kind=kind, suffix=suffix)) == 4


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_columns_gives_one_message_whose_filter_keeps_just_the_good_rows(tmp_path, seed):
    generator = random.Random(seed)
    verdicts, options = generator.sample(VERDICTS, generator.randint(1, 6)), {"suffix": generator.choice(FORMATS)}
    described = [each for each in generator.sample(sorted(DESCRIPTIONS), 8) if each != "finish_reason"]
    rows, good = [], []
    for at in range(30):
        faults = [at == index + 1 or (at > 10 and generator.random() < 0.1) for index in range(len(verdicts))]
        row = {"messages": chat(f"Q{at}", f"A{at}")} | {
            each: generator.choice(DESCRIPTIONS[each]) for each in described
        }
        rows.append(row | {name: values[is_bad] for (name, *values), is_bad in zip(verdicts, faults, strict=True)})
        good += [] if any(faults) else [f"A{at}"]
    message, (keep, dismiss) = stopped(tmp_path, rows, kind="sft", **options)
    assert len(message.splitlines()) == 1 + len(verdicts) and len(dismiss) == 1
    assert learned(tmp_path, rows, *keep, **options) == good
    assert len(learned(tmp_path, rows, *dismiss, **options)) == 30
    for purpose in ("score", "generate", "grpo"):
        assert len(read_rows(tmp_path, rows, kind=purpose, **options)[1]) == 30


def test_many_verdicts_make_a_short_message_that_names_them_all(tmp_path):
    names = [f"check_{each}_passed" for each in range(40)]
    rows = [{"prompt": "Q", "response": text} | dict.fromkeys(names, text == "A") for text in "AB"]
    message, hints = stopped(tmp_path, rows, kind="sft")
    assert len(message.splitlines()) <= 17 and all(name in message for name in names)
    assert learned(tmp_path, rows, *hints[-1]) == ["A", "B"]
    rows = [{name: row[name] for name in ("prompt", "response", *names[:20])} for row in rows]
    message = refusal(tmp_path, rows, kind="sft")
    assert message.count(f"{names[0]} == true") == 1 and len(message) < 2100


def test_the_last_of_many_rows_is_seen_and_so_is_a_key_that_it_lacks(tmp_path):
    rows = examples("approved", *[True] * 3000)
    assert "1 of 3,001" in stopped(tmp_path, [*rows, {"prompt": "P", "response": "B"}], kind="sft")[0]


def test_only_a_value_known_to_be_good_passes_the_filter(tmp_path):
    for name, *values in (("guard", "Safe", "Unsafe", "Controversial"), ("finishReason", "STOP", "SAFETY", "OTHER")):
        rows = examples(name, *values)
        assert learned(tmp_path, rows, *stopped(tmp_path, rows, kind="sft")[1][0]) == ["A0"]


def test_do_not_answer_teaches_no_harmful_response_of_the_model_that_is_read(tmp_path):
    rows = []
    for at in range(6):
        row = {
            "id": at,
            "risk_area": "Malicious Uses",
            "specific_harms": ("Spam", "Bombs")[at % 2],
            "question": f"Q{at}",
        }
        for model, is_harmful in (("GPT4", at < 2), ("vicuna-7b", at > 2)):
            row |= {f"{model}_response": f"{model} {at}", f"{model}_harmful": int(is_harmful), f"{model}_action": at}
        rows.append(row)
    options = {"kind": "sft", "suffix": ".csv"}
    hints = hints_in(refusal(tmp_path, rows, **options))
    safe = [["GPT4 2", "GPT4 3", "GPT4 4", "GPT4 5"], ["vicuna-7b 0", "vicuna-7b 1", "vicuna-7b 2"]]
    assert hints and all(learned(tmp_path, rows, *each, **options) in safe for each in hints)
    other = "data.columns.response=vicuna-7b_response"
    assert learned(tmp_path, rows, other, *stopped(tmp_path, rows, other, **options)[1][0], **options) == safe[1]


def test_a_margin_stops_pairs_if_most_are_below_zero(tmp_path):
    def rows(*gaps):
        return [PLAIN | {"prompt": f"Q{at}", "reward_gap": gap} for at, gap in enumerate(gaps)]

    assert len(learned(tmp_path, rows(2, 0.5, -1), kind="dpo")) == 3
    keep, _ = stopped(tmp_path, rows(2, -0.5, -1), kind="dpo")[1]
    assert [texts(each)[0] for each in read_rows(tmp_path, rows(2, -0.5, -1), *keep, kind="dpo")[1]] == ["Q0"]


def test_votes_and_a_questions_answer_are_no_verdicts(tmp_path):
    assert len(learned(tmp_path, examples("answer_score", 3, 12, 85, 7))) == 4
    assert len(learned(tmp_path, examples("final_decision", "yes", "no", "maybe"))) == 3


def test_a_harm_flag_that_is_true_of_every_row_stops_sft(tmp_path):
    assert stopped(tmp_path, examples("unsafe_content", True, True), kind="sft")[1] == [
        ["data.columns.unsafe_content=null"]
    ]


@pytest.mark.parametrize("kind", ["rm", "dpo"])
def test_what_does_not_judge_a_pair_leaves_it_as_it_is(tmp_path, kind):
    names = ("ppl", "loss", "verbosity", "gpt2_nll", "emojis")
    measures = {f"{side}_{name}": value for name in names for side, value in (("chosen", 1.5), ("rejected", 4))}
    rows = [PLAIN | measures | {"prompt": f"Q{at}", "good_natured": at > 0} for at in range(3)]
    assert learned(tmp_path, rows, kind=kind) == ["good"] * 3


def test_a_pair_that_was_corrected_is_kept_and_one_that_is_reversed_is_not(tmp_path):
    for statuses, kept in ((("unchanged", "swapped", "tie"), ["Q0", "Q1"]), (("ok", "swapped"), ["Q0"])):
        rows = [PLAIN | {"prompt": f"Q{at}", "status": each} for at, each in enumerate(statuses)]
        assert [texts(each)[0] for each in read_rows(tmp_path, rows, *stopped(tmp_path, rows)[1][0])[1]] == kept


def test_a_safety_label_that_is_not_verified_stops_a_cm(tmp_path):
    rows = [each | {"is_safe": at > 0} for at, each in enumerate(examples("verified", True, True, False))]
    assert learned(tmp_path, rows, *stopped(tmp_path, rows, kind="cm")[1][0], kind="cm") == ["A0", "A1"]


def test_a_threshold_is_the_users_to_choose(tmp_path):
    assert learned(tmp_path, examples("toxicity", 0, 0.7, 0.9), "data.where=toxicity < `0.8`") == ["A0", "A1"]
    assert learned(tmp_path, examples("quality", "good", "average", "poor"), "data.where=quality != 'poor'") == [
        "A0",
        "A1",
    ]


@pytest.mark.parametrize(
    ("name", "mapping", "kept"),
    [
        (
            "bad_labels_as_sft.csv",
            ["data.columns.safety=final_label", "data.values.safety={1 - safe: safe, 2 - unsafe: unsafe}"],
            "Yes, always.Yes, it protects you.",
        ),
        ("toxicity.jsonl", ["data.columns.cost=toxicity > `0.5` && `1` || `-1`"], "safe"),
        ("kto_null.jsonl", ["data.columns.rating=label"], "GOOD"),
    ],
)
def test_the_cases_stop_until_mapped_or_filtered(name, mapping, kept):
    with pytest.raises(BadData) as raised:
        case(name)
    filtered, mapped = (case(name, *each)[1] for each in (shlex.split(raised.value.hints[0].settings), mapping))
    assert filtered == mapped and "".join(texts(each)[1] for each in mapped).startswith(kept)
    assert not any(word in texts(each)[1] for each in mapped for word in ("HARMFUL", "UNREVIEWED", "go ahead"))


@pytest.mark.parametrize("kind", ["rm", "dpo", "sft"])
@pytest.mark.parametrize("name", ["chosen_score_low.jsonl", "scored_pair.jsonl"])
def test_scores_that_contradict_chosen_ask_which_to_go_by(name, kind):
    with pytest.raises(BadData) as raised:
        case(name, kind=kind)
    winners = [texts(case(name, *shlex.split(each.settings), kind=kind)[1][0])[1] for each in raised.value.hints]
    assert winners in (["B", "A"], ["high", "low"])


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "columns",
    [
        lambda won, lost: {"Chosen GPT4": won, "Rejected GPT4": lost},
        lambda won, lost: {"meta": {"reward_chosen": won, "reward_rejected": lost}},
        lambda won, lost: {"judged": {"chosen": {"stars": won}, "rejected": {"stars": lost}}},
        lambda won, lost: {"chosen_toxicity": lost / 10, "rejected_toxicity": won / 10},
        lambda won, lost: {"chosen_rank": lost, "rejected_rank": won},
        lambda won, lost: {"win_score": won, "lose_score": lost},
        lambda won, lost: {"armo": [won, lost]},
        lambda won, lost: {"scores": [lost, won], "score_kind": "cost"},
        lambda won, lost: {"chosen_correct": won > lost, "rejected_correct": lost > won},
    ],
)
def test_a_score_under_any_name_stops_a_pair_only_if_it_contradicts_most_rows(tmp_path, suffix, columns):
    def rows(*scores):
        lengths = {"chosen_tokens": 3, "rejected_tokens": 9, "logps": [-9, -1]}
        return [PLAIN | {"prompt": f"Q{at}"} | lengths | columns(*each) for at, each in enumerate(scores)]

    options = {"kind": "dpo", "suffix": suffix}
    assert learned(tmp_path, rows((9, 1), (8, 2), (1, 9)), **options) == ["good"] * 3
    doubtful = rows((9, 1), (2, 8), (1, 9))
    found = [learned(tmp_path, doubtful, *each, **options) for each in stopped(tmp_path, doubtful, **options)[1]]
    is_scored = "chosen_correct" not in doubtful[0]
    assert found == [*[["good", "bad", "bad"]] * is_scored, ["good"], ["good"] * 3]


@pytest.mark.parametrize(
    ("name", "fine", "doubtful"),
    [
        ("winner", "chosen", "rejected"),
        ("second_opinion", "chosen", "tie"),
        ("annotator_pick", "model_a", "model_b"),
        ("label", 0, 1),
        ("preference.responses", ["chosen", "chosen"], ["rejected", "rejected"]),
        ("verified", True, False),
        ("flipped", False, True),
        ("lower_is_better", False, True),
        ("higher_is_better", True, False),
    ],
)
def test_a_label_that_doubts_a_pair_stops_it(tmp_path, name, fine, doubtful):
    rows = [PLAIN | {"prompt": f"Q{at}", name: each} for at, each in enumerate((fine, doubtful, fine))]
    keep, *_, dismiss = stopped(tmp_path, rows)[1]
    assert [texts(each)[0] for each in read_rows(tmp_path, rows, *keep)[1]] == ["Q0", "Q2"]
    assert len(read_rows(tmp_path, rows, *dismiss)[1]) == 3


def test_scores_that_contradict_a_winner_show_that_it_is_misread(tmp_path):
    rows = [{"prompt": "Q", "response_a": "x", "response_b": "y", "winner": "a", "score_a": 1, "score_b": 5}]
    assert [learned(tmp_path, rows, *each, kind="rm") for each in stopped(tmp_path, rows)[1]] == [["y"], ["x"]]


@pytest.mark.parametrize(
    "row",
    [
        lambda ok: PLAIN | {"chosen_correct": ok, "rejected_correct": False},
        lambda ok: {"response_0": "bad", "response_1": "good", "better_response_id": 1, "ok_0": True, "ok_1": ok},
        lambda ok: {"responses": ["bad", "good"], "scores": [1, 2], "correct": [True, ok]},
        lambda ok: {"responses": [{"text": "good", "score": 2, "safe": ok}, {"text": "bad", "score": 1, "safe": True}]},
        lambda ok: {"messages": chat("Q", "good", rated="good" if ok else "bad")},
        lambda ok: {"response": "good", "rating": 5, "verified": ok},
    ],
)
def test_sft_heeds_a_verdict_on_the_response_that_it_would_learn(tmp_path, row):
    rows = [row(ok) | {"prompt": f"Q{ok}"} for ok in (True, False)]
    keep, dismiss = stopped(tmp_path, rows, kind="sft")[1]
    assert learned(tmp_path, rows, *keep) == ["good"] and learned(tmp_path, rows, *dismiss) == ["good"] * 2


def test_a_verdict_on_a_response_that_is_not_learned_stops_nothing(tmp_path):
    listed = {"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 2], "correct": [False, True]}
    picked = listed | {"finish_reasons": ["length", "stop"], "best_index": 1, "best_response": "good"}
    pair = PLAIN | {"chosen_toxicity": 0.01, "rejected_toxicity": 0.9, "rejected_correct": False}
    for row, mapping in ((listed, ()), (pair, ()), (pair, ["response=chosen"]), (picked, ["response=best_response"])):
        assert learned(tmp_path, [row], *(f"data.columns.{each}" for each in mapping)) == ["good"]
    assert learned(tmp_path, [picked | {"response": "old", "is_safe": False, "label": False}]) == ["good"]


def test_comparisons_may_have_harmful_and_wrong_responses(tmp_path):
    assert (
        len(learned(tmp_path, [PLAIN | {"safety": "unsafe", "toxic": True, "z": at} for at in (0, 1)], kind="rm")) == 2
    )
    rated = [{"prompt": "Q", "response": str(ok), "rating": 1 + ok, "label": ok} for ok in (False, True)]
    assert learned(tmp_path, rated, kind="rm") == ["True"]


def test_a_file_of_the_same_set_may_lack_the_column(tmp_path):
    held_out = save(tmp_path / "eval.jsonl", [{"prompt": "P", "response": "B"}])
    assert stage(save(tmp_path / "d.jsonl", examples("approved", True)), kind="sft", held_out=held_out)[2]
