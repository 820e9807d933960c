"""What `--out` writes, as csv, pyarrow and Scorewright's own reader see it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from datetime import UTC, datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from core.layouts.catalog import known_names
from core.tables.files import DataFile
from core.tables.headers import NOTES
from harness.inference.row_output import RowFormat
from tests.support.calling import call
from tests.support.data import chat, encoded, read_rows, stage, texts
from tests.support.errors import assert_refused
from tests.support.models import noise_image

FORMULAS = ["=1+1", "+A1", "- a list", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1", "-1+1", '=HYPERLINK("a";"b")']
PIECES = [
    *FORMULAS,
    *("'", "'=1", '"', '""', ",", ";", "|", "\t", "\n", "\r\n", "\r", " ", "\0", "\ufeff", "\udc80", "\u2028", "é猫"),
    *("007", "-3", "null", "{}", "prompt", "chosen", "response", "score", NOTES, "a,b\nc,d", json.dumps(chat("Q"))),
]
TABLES = [".csv", ".tsv", ".parquet"]


def written(path, rows):
    with path.open("wb") as file, RowFormat.of(path).writer(file, path.parent) as write:
        for row in rows:
            write(row)
    return path


def read_back(path, **options):
    warnings = []
    rows = [row for _, row in DataFile(path.name, path).records(known_names(), warn=warnings.append, **options)]
    assert warnings == []
    return rows


def cells_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",", strict=True))


def any_text(generator):
    return "".join(generator.choices(PIECES, k=generator.choice([0, 1, 1, 1, 2, 4])))


def any_value(generator, depth=0):
    kind = generator.randrange(6 if depth > 1 else 8)
    if kind < 3:
        return any_text(generator)
    if kind < 6:
        return generator.choice([None, True, False, 0, -7, 2**60, 2**70, -0.25, 1e-30, generator.gauss(0, 1)])
    items = [any_value(generator, depth + 1) for _ in range(generator.randrange(3))]
    return items if kind == 6 else {generator.choice(["a", "b", any_text(generator)]): each for each in items}


def runs_as_formula(cell):
    try:
        float(cell)
    except ValueError:
        return cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@", "\uff1d"))
    return False


@pytest.mark.parametrize("suffix", TABLES)
def test_any_rows_read_back_as_they_were_and_no_cell_is_a_formula(tmp_path, suffix):
    for seed in range(150):
        generator = random.Random(seed)
        names = ["prompt", *(any_text(generator) for _ in range(generator.randrange(4)))]
        rows = [
            {name: any_value(generator) for name in names if generator.random() < 0.9} | {"scores": [-1.5, None]}
            for _ in range(generator.randint(1, 4))
        ]
        path = written(tmp_path / f"out{suffix}", rows)
        assert read_back(path) == rows, seed
        if suffix != ".parquet":
            cells = cells_of(path)
            assert len(cells) == len(rows) + 1 and not any(runs_as_formula(cell) for row in cells for cell in row), seed


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_flat_text_reads_back_whether_or_not_it_needs_notes(tmp_path, suffix):
    plain = 0
    for seed in range(400):
        generator = random.Random(seed)
        names = generator.sample(["prompt", "response", "id", "my, notes", "a;b"], generator.randint(2, 3))
        rows = [{name: any_text(generator) for name in names} for _ in range(generator.randint(1, 2))]
        path = written(tmp_path / f"out{suffix}", rows)
        assert read_back(path) == rows, seed
        plain += NOTES not in cells_of(path)[0]
    assert 20 < plain < 380  # both kinds of file were tried


def test_only_a_formula_is_changed_and_an_ordinary_table_gets_no_notes(tmp_path):
    rows = [{"id": "007", "prompt": 'It\'s, "so"\r\nthen', "response": "'=1", "rank": "-3", "score": -1.5e-7}]
    assert cells_of(written(tmp_path / "a.csv", rows)) == [list(rows[0]), list(map(str, rows[0].values()))]
    assert read_back(tmp_path / "a.csv")[0]["response"] == "'=1"
    assert cells_of(written(tmp_path / "b.csv", [{"=x": "- one", "scores": [-1.0], "score": None}])) == [
        ['"=x"', "scores", "score", NOTES],
        ["'- one", "[-1.0]", "", json.dumps({"escaped": ['"=x"'], "json": ["scores", "score"]})],
    ]


def test_a_table_that_was_edited_in_a_spreadsheet_keeps_the_edits(tmp_path):
    rows = [{"prompt": "=1", "score": None}, {"prompt": "@a", "score": 1.5, "more": "x"}]
    header, first, second = cells_of(written(tmp_path / "a.csv", rows))
    first[1:3], second[0] = ["2", "filled"], "retyped"
    book = openpyxl.Workbook()
    for row in (header, second, first, ["'new", "3", "", ""], ["Q", "4", "", "{oops"]):
        book.active.append(row[::-1])
    book.save(tmp_path / "a.xlsx")
    *found, damaged = read_back(tmp_path / "a.xlsx")
    assert found == [
        {"prompt": "retyped", "score": 1.5, "more": "x"},
        {"prompt": "=1", "score": 2, "more": "filled"},
        {"prompt": "'new", "score": "3", "more": ""},
    ]
    assert damaged.column == NOTES


def test_a_respelled_header_still_has_its_notes_and_a_renamed_column_gives_a_warning(tmp_path):
    path, warnings = written(tmp_path / "a.csv", [{"prompt": "=1", "response": "-a"}]), []
    path.write_text(path.read_text().replace(f"prompt,response,{NOTES}", "Prompt,answer,Scorewright Cells"))
    assert list(DataFile("a", path).records(warn=warnings.append)) == [(1, {"Prompt": "=1", "answer": "'-a"})]
    assert "a column response, which is gone" in warnings[0]


def test_parquet_keeps_types_and_image_bytes(tmp_path):
    image = {"bytes": encoded(noise_image(8, 8, 0)), "path": "a.png"}
    row = {"prompt": chat("Q"), "image": image, "responses": ["a", "b"], "at": datetime(2025, 1, 2, tzinfo=UTC)}
    rows = [row | {"id": 1, "scores": [None, None]}] * 20 + [row | {"id": 2.5, "scores": [-1.0, 2], "image": None}]
    table = pyarrow.parquet.read_table(written(tmp_path / "a.parquet", rows))
    assert table.to_pylist() == rows
    assert table.schema.field("scores").type.value_type == pyarrow.float64()
    assert pyarrow.parquet.read_table(written(tmp_path / "none.parquet", [])).num_rows == 0


@pytest.mark.parametrize("suffix", TABLES)
def test_a_table_trains_as_json_lines_do(tmp_path, suffix):
    image, answered = {"bytes": encoded(noise_image(8, 8, 0)), "path": None}, {"finish_reasons": ["stop"] * 2}
    rows = [
        {"prompt": "=Q", "image": image, "responses": ["- a", "'- a"], "scores": [-1.0, 1.0], **answered},
        {"prompt": chat("Q", "A", "-"), "responses": ["", "@"], "scores": [1.0, 0.0], "score_kind": "cost", **answered},
        {"prompt": "Long", "responses": None, "finish_reasons": None, "scores": None, "reason": "too long"},
        {"prompt": "Say JSON", "chosen": json.dumps(chat("Q", "A")), "rejected": "+no"},
    ]
    ours, lines = (stage(written(tmp_path / f"a{each}", rows), kind="dpo")[1] for each in (suffix, ".jsonl"))
    assert len(ours) == 3 and [each.meaning() for each in ours] == [each.meaning() for each in lines]


@pytest.mark.parametrize(
    ("name", "unpack"),
    [
        ("a.jsonl.gz", gzip.decompress),
        ("a.JSONL.BZ2", bz2.decompress),
        ("a.json.gz", gzip.decompress),
        ("a.csv.xz", lzma.decompress),
        ("a.tsv.zst", lambda packed: pyarrow.CompressedInputStream(io.BytesIO(packed), "zstd").read()),
    ],
)
def test_a_compressed_file_unpacks_to_the_plain_one(tmp_path, name, unpack):
    rows, path = [{"prompt": "é", "scores": [1.0]}], tmp_path / name
    assert unpack(written(path, rows).read_bytes()) == written(path.with_suffix(""), rows).read_bytes()
    assert read_back(path) == rows
    assert not name.endswith(".gz") or path.read_bytes()[3:8] == bytes(5)  # no name and no time


@pytest.mark.parametrize("name", ["scores", "a.txt", "lr-0.5", "a.ndjson"])
def test_other_names_keep_json_lines(tmp_path, name):
    rows = [{"prompt": "é\udc80", "image": b"\x01", "score": float("nan")}] * 2
    line = '{"prompt": "é\\udc80", "image": "data:application/octet-stream;base64,AQ==", "score": null}\n'
    assert written(tmp_path / name, rows).read_text(encoding="utf-8") == line * 2


@pytest.mark.parametrize("count", [0, 1, 40])
def test_a_json_file_is_one_array(tmp_path, count):
    generator = random.Random(count)
    rows = [{"prompt": any_text(generator), any_text(generator): any_value(generator)} for _ in range(count)]
    path = written(tmp_path / "a.JSON", rows)
    assert json.loads(path.read_bytes()) == rows == read_back(path)


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(
    "own",
    [
        lambda index, count: {f"key {index}": index},
        lambda index, count: {f"key {index // 2}": "=1", "details": {f"inner {index}": 1}},
        lambda index, count: {f"key {each}": each for each in range(count if index == 0 else 0)},
        lambda index, count: {"details": {f"inner {each}": each for each in range(count)} if index == 0 else None},
        lambda index, count: {"k" * 50 * count: 1} if index == 0 else {},
    ],
    ids=["each row", "each two rows", "one wide row", "one wide object", "one long name"],
)
def test_a_table_grows_with_its_values_however_rare_their_names(tmp_path, suffix, own):
    def cells(path):
        if suffix != ".parquet":
            return path.stat().st_size
        found = pyarrow.parquet.read_metadata(path)
        return found.num_rows * sum(len(found.schema.column(each).path) for each in range(found.num_columns))

    sizes = []
    for count in (300, 900):
        rows = [{"prompt": "Q", **own(index, count), "score": 0.5} for index in range(count)]
        rows[-1]["reason"] = "too long"
        path = written(tmp_path / f"{count}{suffix}", rows)
        assert read_back(path) == rows
        names = pyarrow.parquet.read_schema(path).names if suffix == ".parquet" else cells_of(path)[0]
        assert {"prompt", "score", "reason"} <= set(names)
        sizes.append(cells(path))
    assert sizes[1] < 3.5 * sizes[0]


@pytest.mark.parametrize("suffix", TABLES)
def test_values_of_any_kind_read_back_from_the_notes_and_a_wide_table_keeps_its_columns(tmp_path, suffix):
    generator, wide = random.Random(0), {f"c{each}": "x" for each in range(100)}
    rows = [wide | {any_text(generator) + str(index): any_value(generator)} for index in range(200)] + [{"reason": "r"}]
    path = written(tmp_path / f"a{suffix}", rows)
    assert read_back(path) == rows
    assert wide.keys() <= set(pyarrow.parquet.read_schema(path).names if suffix == ".parquet" else cells_of(path)[0])


def test_a_pin_is_not_written_under_another_formats_name(tmp_path):
    data = written(tmp_path / "d.jsonl", [{"prompt": "Q"}])
    for name in ("pin.csv", "pin.json.gz", "pin.jsonl"):
        assert "name a .json file" in call("pin", data, "--out", tmp_path / name, expect=[2]).stderr
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize("command", ["score", "generate", "best-of-n"])
def test_a_name_that_cannot_be_honoured_is_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command's handlers would outlive it
    start = (command, "no-model", "--data", "no-data", "--out")
    for name in ("a.xlsx", "a.HTML", "a.parquet.gz", "a.tar.gz"):
        assert_refused(call(*start, name, "--json", expect=[2]), "wrong_suffix")
    assert_refused(call(*start, "-", "--json", expect=[2]), "outputs_clash")
    if command == "score":
        assert_refused(
            call(*start, "a.csv", "--column", "Response", "--json", expect=[2]), "column_name_taken", "Response"
        )
    assert list(tmp_path.iterdir()) == []


def test_scores_under_another_name_train_with_their_own_mark_and_reason(tmp_path):
    row = {"prompt": "Q", "responses": ["x", "y"], "scores": [1, 2], "new": [1, 2]}
    marked = row | {"new_score_kind": "cost"}
    unscored = marked | {"new": [1, None], "new_reason": "too long"}
    assert texts(read_rows(tmp_path, [marked], kind="dpo")[1][0]) == ("Q", "y", "x")
    assert texts(read_rows(tmp_path, [row | {"score_kind": "cost"}], "data.columns.scores=new")[1][0]) == (
        "Q",
        "y",
        "x",
    )
    staged, samples = read_rows(tmp_path, [marked, unscored], "data.columns.scores=new", kind="dpo")
    assert list(map(texts, samples)) == [("Q", "x", "y")]
    assert [each.cause for each in staged.splits["train"].problems] == ["unlabelled"]
    singles = [
        {"prompt": "Q", "response": text, "reward": len(text), "reward_score_kind": "cost"} for text in ("x", "yy")
    ]
    assert texts(read_rows(tmp_path, singles, kind="dpo")[1][0]) == ("Q", "x", "yy")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv.gz", ".parquet", ".json"])
def test_memory_does_not_grow_with_the_rows(tmp_path, suffix):
    count, pool = 25_000, pyarrow.proxy_memory_pool(before := pyarrow.default_memory_pool())
    rows = ({"id": index, "responses": [f"- {index}" * 800], "scores": [index / 7]} for index in range(count))
    pyarrow.set_memory_pool(pool)
    tracemalloc.start()
    try:
        path = written(tmp_path / f"a{suffix}", rows)  # 140 MB of text
        assert tracemalloc.get_traced_memory()[1] < 20e6 and pool.max_memory() < 100e6
    finally:
        tracemalloc.stop()
        pyarrow.set_memory_pool(before)
    assert [row["id"] for _, row in DataFile("a", path).records()] == list(range(count))
