"""A user's own layout: data.columns, data.values, data.where and a layout file."""

import re
import shlex

import jmespath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.layouts.sources import ExpressionError, compile_expression
from core.recipe.loading import load_recipe, override_recipe
from harness.host.paths import RECIPES
from harness.receipts.run_files import recipe_text, stored_recipe
from tests.support.command import ROOT
from tests.support.data import PLAIN, chat, read_rows, refusal, texts

MANUAL = (ROOT / "docs" / "reference" / "layouts.md").read_text()
# Synthetic rows, in the columns that each public set's card describes. "good" is preferred in all.
PUBLIC = {
    "shp": [
        {"history": "Q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1, "domain": "askbaking"},
        {"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0, "domain": "askhr"},
    ],
    "webgpt": [
        {
            "question": {"full_text": "Q", "id": "1"},
            "answer_0": "bad",
            "score_0": -0.5,
            "answer_1": "good",
            "score_1": 0.5,
        }
    ],
    "nectar": [
        {
            "prompt": "\n\nHuman: Q\n\nAssistant: ",
            "answers": [{"answer": "bad", "rank": 2.0}, {"answer": "good", "rank": 1.0}],
        }
    ],
    "votes": [
        {
            "prompt": "Q",
            "response_a": "bad",
            "response_b": "good",
            "Ann": "left",
            "Bo": "Right",
            "Third opinion": "right",
        }
    ],
    "battles": [
        {
            "prompt": "Q",
            "response_a": "bad",
            "response_b": "good",
            "winner_model_a": 0,
            "winner_model_b": 1,
            "winner_tie": 0,
        }
    ],
    "helpsteer2-preference": [
        {"prompt": "Q", "response_1": "bad", "response_2": "good", "preference_strength": 2, "split": "train"},
        {"prompt": "Q", "response_1": "good", "response_2": "bad", "preference_strength": -1, "split": "train"},
    ],
}


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("name", PUBLIC)
def test_the_manuals_mappings_read_public_layouts(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helpsteer2.yaml").write_text(re.search(r"```yaml\n(# helpsteer2\.yaml.*?)```", MANUAL, re.DOTALL)[1])
    command = re.search(rf"^scorewright check {name}\.\w+ (.*)", MANUAL.replace("\\\n", " "), re.MULTILINE)[1]
    samples = read_rows(tmp_path, PUBLIC[name], *shlex.split(command), suffix=suffix)[1]
    assert [[text.strip() for text in texts(each)] for each in samples] == [["Q", "good", "bad"]] * len(PUBLIC[name])
    assert name != "helpsteer2-preference" or [each.labels.margin for each in samples] == [2, 1]


def test_a_layout_file_is_held_in_the_recipe_and_survives_saving(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "columns:\n  response_a: x\n  response_b: y\n  winner: w\nvalues:\n  winner: {'no': a, '007': b, skip: null}\n"
    )
    (tmp_path / "recipe.yaml").write_text(
        "data:\n  train: d.jsonl\n  layout: own.yaml\n  values: {safer: {'true': a}}\n"
    )
    recipe = load_recipe(str(tmp_path / "recipe.yaml"), [], RECIPES)
    (tmp_path / "own.yaml").unlink()
    (tmp_path / "saved.yaml").write_text(recipe_text(stored_recipe(recipe)))
    assert recipe.data.layout.values == {"winner": {"no": "a", "007": "b", "skip": None}}
    assert load_recipe(str(tmp_path / "saved.yaml"), [], RECIPES) == override_recipe(recipe, []) == recipe


def test_one_column_gives_the_winner_and_the_margin(tmp_path):
    rows = [
        {"prompt": f"Q{each}", "response_a": "x", "response_b": "y", "better": each}
        for each in ("B >> A", "A > B", "?", "")
    ]
    mapping = [
        "data.columns.margin=better",
        "data.values.winner={B >> A: b, A > B: a, '?': null}",
        "data.values.margin={B >> A: 2, A > B: 1}",
    ]
    staged, samples = read_rows(tmp_path, rows, *mapping, suffix=".xlsx")
    assert [(texts(each)[1], each.labels.margin) for each in samples] == [("y", 2), ("x", 1)]
    assert [each.cause for each in staged.splits["train"].problems] == ["unlabelled"] * 2


def test_a_table_of_labels_lets_a_primary_layout_have_ties_and_gaps(tmp_path):
    rows = [
        {"prompt": "Q", "response_0": "x", "response_1": "y", "better_response_id": each} for each in ("R", "=", None)
    ]
    assert "data.values.winner=" in refusal(tmp_path, rows)
    staged, samples = read_rows(tmp_path, rows, "data.values.better_response_id={R: 1, '=': tie}")
    assert texts(samples[0])[1] == "y"
    assert [each.cause for each in staged.splits["train"].problems if each.cause != "reversed"] == [
        "tied",
        "unlabelled",
    ]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("ok", "a"),
        ("!ok", "bc"),
        ("ok == true", "a"),
        ("ok == `false`", "b"),
        ("stars >= `9`", "ab"),
        ("Lang == 'en' && stars", "a"),
        ("meta.tags[0] == 'x' || lang == '007'", "bc"),
        ("ok != null", "ab"),
    ],
)
def test_a_filter_keeps_the_same_rows_of_every_format(tmp_path, suffix, where, kept):
    columns = ("prompt", "ok", "stars", "lang", "meta")
    given = [("a", True, 10, "en", {"tags": []}), ("b", False, 9, "007", None), ("c", None, 0, "en", {"tags": ["x"]})]
    rows = [PLAIN | dict(zip(columns, each, strict=True)) for each in given]
    staged, samples = read_rows(tmp_path, rows, f"data.where={where}", "data.columns.ok=null", suffix=suffix)
    assert "".join(texts(each)[0] for each in samples) == kept
    assert f"Rows that data.where leaves out: {3 - len(kept)}" in staged.notes


@pytest.mark.parametrize(
    ("override", "cause", "detail"),
    [
        ("data.where=lang == en", "no_such_column", "'en'"),
        ("data.where=stars > 3", "bad_expression", "`3`"),
        ("data.where=size(lang)", "bad_expression", "no function size()"),
        ("data.where=abs(lang)", "bad_expression", "abs() expected number, and found 'en'"),
        ("data.where=" + "lang || " * 200 + "lang", "bad_expression", "the limit is 1,000"),
        ("data.where=lang" + " | [@, @]" * 30, "bad_expression", "1,000 times"),
        ("data.where=" + "(" * 490 + "lang" + ")" * 490, "bad_expression", "nested"),
        ("data.columns.prompt=meta[0", "no_such_column", "JMESPath at character 7"),
        ("data.columns.category=metta.topic", "no_such_column", "column metta"),
        ("data.columns.category=meta.topik", "empty_mapping", "data.columns.category=meta.topik"),
        ("data.columns.lnag=null", "no_such_column", "column lnag"),
        ("data.columns.winner=lang", "unused_mapping", "data.columns.winner"),
        ("data.values.winner={x: a}", "unused_mapping", "data.values.winner"),
        ("data.values.category={X: a, x: b}", "ambiguous_label", "data.values.category"),
        ("data.columns.category=&lang", "no_such_column", "& belongs only in"),
        ("data.layout=prompts", "no_layout", "layout prompts"),
        ("data.columns.category=[lang, Lnag]", "no_such_column", "Lnag. The nearest is lang."),
        ("data.layout=arena", "unknown_layout", "Chatbot Arena"),
        ("data.layout=UltraFeedback", "missing_column", "column completions"),
    ],
)
def test_a_mapping_that_would_read_nothing_is_refused(tmp_path, override, cause, detail):
    assert detail in refusal(
        tmp_path, [PLAIN | {"lang": "en", "stars": 1, "meta": {"topic": "t"}}], override, cause=cause
    )


@pytest.mark.parametrize(
    ("text", "cause", "detail"),
    [
        ("columns: {chosen: a, rejected: b, winner: c}", "bad_layout", "field winner"),
        ("columns: {answer: a}", "bad_layout", "responses"),
        ("colums: {chosen: a}", "bad_layout", "key colums"),
        ("- a", "not_a_layout", "own.yaml"),
    ],
)
def test_a_wrong_layout_file_is_refused(tmp_path, text, cause, detail):
    (tmp_path / "own.yaml").write_text(text)
    assert detail in refusal(tmp_path, [PLAIN], f"data.layout={tmp_path / 'own.yaml'}", cause=cause)


def test_a_field_may_be_a_constant(tmp_path):
    rows, mapping = [{"answer": "A"}], ["data.columns.prompt='Say A.'", "data.columns.is_safe=false"]
    (sample,) = read_rows(tmp_path, rows, *mapping, kind="cm")[1]
    assert (texts(sample), sample.labels.unsafe) == (("Say A.", "A"), (True,))
    assert not read_rows(tmp_path, rows, *mapping, kind="sft")[1]


def test_a_missing_score_is_never_filled_by_the_next_one(tmp_path):
    row = {"prompt": "Q", "all": [{"s": 9}, {"t": "x", "s": 1}, {"t": "y"}]}
    assert "found nothing" in refusal(
        tmp_path, [row], "data.columns.responses=all[*].t", "data.columns.scores=all[*].s", cause="unexpected_value"
    )


def test_an_explicit_mapping_beats_detection(tmp_path):
    row = PLAIN | {"edited": "best", "talk": chat("P", "said"), "note": "N"}
    for mapping, expected in (("response=edited", ("Q", "best")), ("messages=talk", ("P", "said"))):
        assert texts(read_rows(tmp_path, [row], f"data.columns.{mapping}", kind="sft")[1][0]) == expected
    row = {"prompt": "Q", "responses": ["x", "y"], "scores": [2, 1], "human": [2, 1]}
    for field in ("ranks", "costs"):
        assert texts(read_rows(tmp_path, [row], f"data.columns.{field}=human")[1][0]) == ("Q", "y", "x")
    row = {"instruction": "Q", "note": "N", "output": "A"}
    assert texts(read_rows(tmp_path, [row], "data.columns.input=note", kind="sft")[1][0]) == ("Q\nN", "A")


TOKENS = ["a", "b", ".", "[0]", "[-1]", "[:1]", "[]", " | ", " || ", "[a, b]", "length(a)", "(", ")", "`1`", "'x'", "!"]
ROW = {"a": [{"a": "x", "b": [1, 2]}, {"a": "y", "b": [3]}], "b": {"a": "z", "b": [[4], [5]]}}


@given(st.lists(st.lists(st.sampled_from(TOKENS), min_size=1, max_size=6).map("".join), min_size=20, max_size=20))
def test_an_expression_gives_what_jmespath_gives_or_a_message(candidates):
    for text in candidates:
        try:
            expression = compile_expression(text)
            found = expression.value({name: ROW.get(name) for name in expression.columns})
        except ExpressionError:
            continue
        assert found == jmespath.search(text, ROW) or "None" in repr(found), text  # projections keep their nulls
