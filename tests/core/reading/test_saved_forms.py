"""A file gives the clean rows in whichever form it was saved, or the message names the cause."""

import base64
import json

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support.data import CASES, chat, encoded, hints_in, read_rows, refusal, stage, texts
from tests.support.errors import refused

FILES = CASES / "files"
ROWS = [{"prompt": f"Question {at}", "response": f"Answer {at}"} for at in range(3)]
CLEAN = [tuple(row.values()) for row in ROWS]
TABLE = "prompt,response\n" + "".join(f"{prompt},{response}\n" for prompt, response in CLEAN)
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


def read(path, text, kind="sft"):
    path.write_text(text)
    staged, samples, _, _ = stage(path, kind=kind)
    return list(map(texts, samples)), " ".join(staged.notes)


@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [
        ("total_row_sft.csv", "sft", [("q1", "a"), ("q2", "b"), ("q3", "c")]),
        ("fenced_prompts.csv", "grpo", [("Name a colour",), ("Name a river, please",), ("Tell me a joke",)]),
        ("keyed_json.json", "rm", [("Name a river.", "The Nile.", "The Alps.")]),
        ("input_beside_prompt.jsonl", "sft", [(f"Translate this\nBonjour {at}", f"Hello {at}") for at in range(4)]),
    ],
)
def test_the_files(name, kind, rows):
    assert list(map(texts, stage(FILES / name, kind=kind)[1])) == rows


@pytest.mark.parametrize(
    "footer", ["Total,3", "TOTAL:,", "Grand total,=COUNTA(B2:B4)", ",Total", "Anzahl,3", "合计,3", "(3 rows)", "```"]
)
def test_a_footer_is_skipped_and_its_line_is_named(tmp_path, footer):
    rows, notes = read(tmp_path / "d.csv", f"{TABLE}{footer}\n")
    assert rows == CLEAN and "line 5" in notes


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(("at", "name", "figure"), [(2, "Subtotal", 2), (2, "Sum", 12), (3, "Average", 1.5)])
def test_what_may_be_a_total_or_a_row_is_refused_by_its_line(tmp_path, suffix, at, name, figure):
    rows, options = [*ROWS[:at], {"prompt": name, "response": figure}, *ROWS[at:]], {"kind": "sft", "suffix": suffix}
    message = refusal(tmp_path, rows, **options)
    assert f" {at + 2}, '{name}' may be a total or a row" in message
    assert list(map(texts, read_rows(tmp_path, rows, *hints_in(message)[0], **options)[1])) == CLEAN


def test_several_footers_are_skipped(tmp_path):
    rows, notes = read(tmp_path / "d.csv", f"{TABLE}Total,3\nAverage,\n(3 rows)\n")
    assert rows == CLEAN and all(f"line {each}" in notes for each in (5, 6, 7))


@pytest.mark.parametrize(
    "more",
    [
        [("Total", "The sum of all parts.")],
        [("What is 1 + 2?", "3")],
        [("three", "3")],
        [("Sky colour", "blue"), ("Spider eyes", "4")],
        [("Triangle sides", "3"), ("Another", "row")],
        [("2 + 2", "4"), ("Sum", "5")],
        [("```", "That opens a fence.")],
    ],
)
def test_rows_that_only_look_like_footers_are_kept(tmp_path, more):
    assert read(tmp_path / "d.csv", TABLE + "".join(f"{a},{b}\n" for a, b in more))[0] == CLEAN + more


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", f"Here you are:\n\n```csv\n{TABLE}```\nAnything else, just ask.\n"),
        ("d.csv", "| prompt | response |\n|---|---|\n" + "".join(f"|{a}|{b}|\n" for a, b in CLEAN)),
        ("d.jsonl", f"```jsonl\n{LINES}```\n"),
        ("d.json", f"```json\n{json.dumps(ROWS, indent=1)}\n```"),
    ],
)
def test_what_was_copied_from_markdown(tmp_path, name, text):
    assert read(tmp_path / name, text)[0] == CLEAN


def test_a_list_of_prompts_needs_no_quotes_around_its_commas(tmp_path):
    assert read(tmp_path / "d.csv", "prompt\nRed, or blue?\nWhy?\n", "grpo")[0] == [("Red, or blue?",), ("Why?",)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "whole",
    [
        {f"task {at}": row for at, row in enumerate(ROWS)},
        {name: {str(at): row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]},
        {name: [row[name] for row in ROWS] for name in ROWS[0]},
        {"columns": list(ROWS[0]), "index": [0, 1, 2], "data": CLEAN},
        {"schema": {"fields": [{"name": "prompt"}]}, "data": ROWS},
        {"version": 2, "source": "us", "examples": ROWS},
    ],
    ids=["by id", "pandas", "lists", "pandas split", "pandas table", "wrapped"],
)
def test_one_object_may_hold_all_the_rows(tmp_path, whole, indent):
    assert read(tmp_path / "d.json", json.dumps(whole, indent=indent))[0] == CLEAN


def test_one_object_may_be_one_row_and_two_splits_are_not_joined(tmp_path):
    for whole in ({"messages": chat("Q", "A")}, ROWS[0] | {"notes": [{"text": "x", "score": 1}]}):
        assert len(read(tmp_path / "d.json", json.dumps(whole))[0]) == 1
    messages = dict(zip(("prompt", "response"), chat("Q", "A"), strict=True))
    assert read(tmp_path / "d.json", json.dumps(messages))[0] == [("Q", "A")]
    with refused("no_layout", "train, test"):
        read(tmp_path / "d.json", json.dumps({"train": ROWS, "test": ROWS}))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("d.json", f"// exported\n{json.dumps(ROWS)}", "no comments"),
        ("d.jsonl", f"# exported\n{LINES}", "no comments"),
        ("d.json", repr(ROWS), "double quotes"),
        ("d.jsonl", LINES.replace('"}', '", "seen": True}'), "lower case"),
        ("d.jsonl", LINES.replace("}", ",}"), "stray comma"),
        ("d.jsonl", LINES.replace("}", "},"), "stray comma"),
    ],
)
def test_a_slip_in_json_is_named(tmp_path, name, text, cause):
    with refused("not_json", "row 1", cause):
        read(tmp_path / name, text)


def test_a_layout_file_may_swap_the_sides(tmp_path):
    (layout := tmp_path / "l.yaml").write_text("columns: {response_a: response_b, response_b: response_a, winner: won}")
    rows = [{"prompt": "Q", "response_a": "x", "response_b": "y", "won": "a"}]
    assert list(map(texts, read_rows(tmp_path, rows, f"data.layout={layout}")[1])) == [("Q", "y", "x")]
    layout.write_text(layout.read_text().replace("won", "wno"))
    assert "column wno" in refusal(tmp_path, rows, f"data.layout={layout}", cause="missing_column")


def rated(*ratings):
    return "prompt;response;rating\n" + "".join(f"Q;A{at};{each}\n" for at, each in enumerate(ratings))


def test_a_point_that_may_mark_thousands_is_named(tmp_path):
    with refused("ambiguous_number", "row 1, column rating: 1.000", "row 2", "2,5"):
        stage(FILES / "decimal_comma.csv")
    for ratings in (("0,5", "12.345"), ("950", "1.200")):
        with refused("ambiguous_number", "column rating"):
            read(tmp_path / "d.csv", rated(*ratings), "rm")
    with refused("unexpected_value", "column rating", "thousands or decimals"):
        read(tmp_path / "d.csv", rated("1,200", "3"), "rm")
    for rating in ("1,200.5", "1 200,5", "(3)", "3-", "4 stars"):
        with refused("unexpected_value", "row 2, column rating", "-1500.5"):
            read(tmp_path / "d.csv", rated("1", rating), "rm")
    for ratings in (("1.000", "2.500"), ("1.125", "4"), ("1,5", "2.25"), ("0", "1.500")):
        assert read(tmp_path / "d.csv", rated(*ratings), "rm")[0] == [("Q", "A1", "A0")]


def test_a_column_of_responses_that_was_left_empty_is_named(tmp_path):
    (path := tmp_path / "d.csv").write_text("prompt,response,rating\nQ,,1\nQ,,2\n")
    (problem,) = stage(path)[0].splits["train"].problems[-1:]
    assert "2 rows all have the response ''" in problem.message


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("kind", ["sft", "rm"])
def test_geminis_rows_equal_the_same_messages(tmp_path, kind, suffix):
    (tmp_path / "red.png").write_bytes(picture := encoded(Image.new("RGB", (8, 8), "red")))
    images = [
        {"fileData": {"mimeType": "image/png", "fileUri": "red.png"}},
        {"inline_data": {"mime_type": "image/png", "data": base64.b64encode(picture).decode()}},
    ]
    good, bad = ({"role": "model", "parts": [{"text": text}]} for text in ("Red.", "Blue."))
    theirs, ours = [], []
    for at, image in enumerate(images):
        asked = {"role": "user", "parts": [image, {"text": f"Colour {at}?"}]}
        scored = {
            "contents": [asked],
            "completions": [{"score": 1, "completion": good}, {"score": 0, "completion": bad}],
        }
        row = scored if kind == "rm" else {"contents": [asked, good]}
        theirs.append({"systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]}} | row)
        row = {"chosen": "Red.", "rejected": "Blue."} if kind == "rm" else {"response": "Red."}
        ours.append({"system": "Be brief.", "prompt": f"Colour {at}?", "image": "red.png"} | row)
    found, expected = (read_rows(tmp_path, rows, kind=kind, suffix=suffix)[1] for rows in (theirs, ours))
    assert len(found) == 2 and found == expected


def test_an_input_joins_its_prompt_once(tmp_path):
    passage = "The wren is a small brown bird."
    rows = [
        {"question": "Summarize.", "input": passage},
        {"prompt": f"Summarize: {passage} Be brief.", "input": passage},
        {"prompt": "Add 1 to this.", "input": "1"},
        {"prompt": "Greet me.", "input": ""},
        {"prompt": chat(passage), "input": passage},
        {"input": "Alone."},
    ]
    prompts = [f"Summarize.\n{passage}", rows[1]["prompt"], "Add 1 to this.\n1", "Greet me.", passage, "Alone."]
    assert [texts(each)[0] for each in read_rows(tmp_path, rows, kind="grpo")[1]] == prompts
    rows = [{"prompt": chat("Summarize."), "input": passage}]
    add = hints_in(refusal(tmp_path, rows, kind="grpo"))[0]
    assert texts(read_rows(tmp_path, rows, *add, kind="grpo")[1][0]) == (prompts[0],)


def test_an_input_that_quotes_its_prompt_is_the_prompt(tmp_path):
    question = "Which bird is the smallest?"
    given = [(question, f"Read this: wrens are small. {question}"), ("Why?", "Wrens sing.\nWhy?"), ("Add", "Addition")]
    rows = [{"prompt": prompt, "input": text, "output": "A"} for prompt, text in given]
    prompts = [given[0][1], given[1][1], "Add\nAddition"]
    assert [texts(each)[0] for each in read_rows(tmp_path, rows, kind="sft")[1]] == prompts


EVENTS = pyarrow.list_(pyarrow.struct({"at": pyarrow.timestamp("ns", "UTC"), "took": pyarrow.duration("ns")}))


def retyped(kind):
    return lambda table: table.cast(pyarrow.schema([(name, kind) for name in table.column_names]))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        *((lambda table: table, {"compression": each}) for each in ("none", "gzip", "brotli", "zstd", "lz4")),
        (lambda table: table, {"row_group_size": 1, "version": "1.0", "store_schema": False}),
        (retyped(pyarrow.large_string()), {}),
        (retyped(pyarrow.dictionary(pyarrow.int8(), pyarrow.string())), {}),
        (retyped(pyarrow.binary()), {}),
        (lambda table: table.append_column("__index_level_0__", [[7, 8, 9]]), {}),
        (lambda table: table.append_column("seen", pyarrow.array([1, 2, 3], pyarrow.timestamp("ns"))), {}),
        (lambda table: table.append_column("log", pyarrow.array([[{"at": 1, "took": 2}]] * 3, EVENTS)), {}),
        (lambda table: table.append_column("system", pyarrow.nulls(3)), {}),
        (lambda table: table.rename_columns(["Prompt ", "RESPONSE"]), {}),
    ],
)
def test_parquet_as_other_programs_write_it(tmp_path, change, options):
    pyarrow.parquet.write_table(change(pyarrow.Table.from_pylist(ROWS)), tmp_path / "d.parquet", **options)
    assert list(map(texts, stage(tmp_path / "d.parquet", kind="sft")[1])) == CLEAN
