"""The same rows, however they were saved."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from core.base.errors import BadInput
from core.rows.problems import MAX_ROW_BYTES
from core.tables import json_records
from tests.support.command import write_lines
from tests.support.data import PLAIN, encoded, graded_rows, stage, texts
from tests.support.errors import refused

AWKWARD = ["007", "NA", "null", 'say "a,b;c"\tand\n\nmore', " 1.0 ", "[1, 2]", '{"value": 42}', "猫"]
ROWS = [row | {"response_1": text} for row, text in zip(graded_rows(len(AWKWARD)), AWKWARD, strict=True)]


def table(rows=ROWS, delimiter=",", header=str, cell=str, end="\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end)
    writer.writerow(map(header, rows[0]))
    writer.writerows(
        [
            value if name[:8] == "question" or name in ("response_1", "response_2") else cell(value)
            for name, value in row.items()
        ]
        for row in rows
    )
    return text.getvalue()


def arrow(writer):
    buffer, rows = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with writer(buffer, rows.schema) as file:
        file.write_table(rows)
    return buffer.getvalue()


def respelled(value):
    return {"yes": " TRUE", "no": "0.0"}.get(value) or f"{value},0"


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "a.parquet": arrow(pyarrow.parquet.ParquetWriter),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES.encode("utf-16-le"),
    "array.json": json.dumps(ROWS).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.csv": table().encode(),
    "python.csv": table(end="\r\n").encode(),
    "converted.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "padded.jsonl.gz": gzip.compress(LINES.encode()) + bytes(512),
    "a.TSV.gz": gzip.compress(table(delimiter="\t").encode("utf-16")),
    "excel.csv": ("sep=;\nMy data, 2026;;\n\n" + table(delimiter=";", cell=respelled) + ";;;\n\n").encode(),
    "headers.csv": table(header=lambda name: f" {name.replace('_', ' ').title()} ").encode(),
    "joined.csv": (table(ROWS[:2]) + table(ROWS[2:])).encode(),
    "indexed.csv": table([{"": index} | row for index, row in enumerate(ROWS)]).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows_and_digest(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    clean, other = (stage(path, kind="cm") for path in (write_lines(tmp_path / "clean.jsonl", ROWS), tmp_path / name))
    assert other[0].splits["train"].counts == clean[0].splits["train"].counts
    assert all(text in texts(sample) for text, sample in zip(AWKWARD, other[1], strict=True))


@pytest.mark.parametrize("change", [{"question": "x"}, {"safer_response_id": 1}, {"response_1_harmless_rate": 1}])
def test_the_digest_follows_the_meaning(tmp_path, change):
    row = ROWS[0] | {"safer_response_id": 2, "response_1_harmless_rate": 2}
    first, second = (stage(write_lines(tmp_path / "d.jsonl", [each]), kind="cm")[0] for each in (row, row | change))
    assert first.splits["train"].counts.sha256 != second.splits["train"].counts.sha256


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_lists_may_be_spelled_out_in_a_table(tmp_path, spell):
    row = {"prompt": [{"role": "user", "content": "it's"}], "responses": ["a", 'b" "c'], "scores": [1, 2]}
    (tmp_path / "d.csv").write_text(table([row], cell=spell))
    assert texts(stage(tmp_path / "d.csv")[1][0]) == ("it's", 'b" "c', "a")


@pytest.mark.parametrize(
    "text", ['prompt\tchosen\trejected\nQ\t"Hi" she said\tb', 'prompt, chosen, rejected\nQ, """Hi"" she said", b']
)
def test_tables_that_were_written_by_hand(tmp_path, text):
    (tmp_path / "d.tsv").write_text(text)
    assert texts(stage(tmp_path / "d.tsv")[1][0]) == ("Q", '"Hi" she said', "b")


def test_a_class_label_is_read_by_its_name_and_not_its_index(tmp_path):
    rows = pyarrow.Table.from_pylist([PLAIN | {"is_chosen_safe": 0, "is_rejected_safe": 1}])
    features = dict.fromkeys(("is_chosen_safe", "is_rejected_safe"), {"_type": "ClassLabel", "names": ["yes", "no"]})  # noqa: RUF024
    rows = rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(rows, tmp_path / "d.parquet")
    assert stage(tmp_path / "d.parquet", kind="cm")[1][0].labels.unsafe == (True, False)


HEADER = b"prompt,chosen,rejected\n"
DAMAGED = {
    "comma.csv": (HEADER + b"Q,a, and b,c\n", "row 1: it has 4 cells"),
    "short.csv": (HEADER + b"Q,a,b\nQ,a\n", "row 2, column rejected: expected text, found nothing"),
    "quote.csv": (HEADER + b'Q,"a,b\nQ,c,d\n', "row 1: the quotes do not pair up"),
    "unnamed.csv": (b",chosen,rejected\nwhat is x,a,b", "no column prompt"),
    "latin.csv": (HEADER + "Q,é,b".encode("latin-1"), "Save the file as UTF-8"),
    "numpy.csv": (b"prompt,ranked_responses\nQ,\"['a' 'b']\"", "write it as JSON"),
    "thousand.csv": (b'prompt,chosen,rejected,margin\nQ,a,b,"1,500"', "column margin: expected a number"),
    "cut.json": (json.dumps([PLAIN] * 3).encode()[:-20], "row 3: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-30], "damaged or cut short"),
    "deep.jsonl": (b'{"a": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32"),
    "deeper.json": (b"[" * 100_000, "nested more than 32"),
    "bomb.jsonl.gz": (gzip.compress((b" " * 9999 + b"\n") * 8000), "unzips to over 200 times"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(DAMAGED[name][0])
    with pytest.raises(BadInput) as raised:
        stage(tmp_path / name)
    assert DAMAGED[name][1] in raised.value.problem


@pytest.mark.parametrize("start", [b'{"prompt": "', b'[{"prompt": "'])
def test_a_row_over_the_limit_is_refused(tmp_path, start):
    (tmp_path / "d.json").write_bytes(start + b"a" * (2 * MAX_ROW_BYTES + 100))
    with refused("row_too_large", "64 MiB"):
        stage(tmp_path / "d.json")


@pytest.mark.parametrize("size", [(11_000, 11_000), (40_000, 1)])
def test_an_image_over_a_limit_is_refused_before_it_is_decoded(tmp_path, size):
    (tmp_path / "a.png").write_bytes(encoded(Image.new("1", size))[:200])
    with refused("bad_image", "{} x {}".format(*size)):
        stage(write_lines(tmp_path / "d.jsonl", [PLAIN | {"image": "a.png"}]))


def read_back(name, content):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / name).write_bytes(content)
        return list(map(texts, stage(Path(folder) / name)[1]))


text_rows = st.lists(st.tuples(st.text().map("Q".__add__), st.text(), st.text()), min_size=1, max_size=4)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(text_rows, encodings, st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_any_text_survives_json_lines(rows, encoding, newline):
    lines = [json.dumps(dict(zip(PLAIN, row, strict=True)), ensure_ascii=False) for row in rows]
    assert read_back("d.jsonl", newline.join(lines).encode(encoding)) == rows


@given(text_rows, encodings, st.sampled_from([None, 2]), st.integers(1, 40))
def test_any_text_survives_an_array_wherever_its_chunks_end(rows, encoding, indent, chunk):
    text = json.dumps([dict(zip(PLAIN, row, strict=True)) | {"n": [1.5e10, True, None]} for row in rows], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "CHUNK", chunk)
        assert read_back("d.json", text.encode(encoding)) == rows


@given(text_rows, encodings, st.sampled_from(",;\t"))
def test_any_text_survives_a_table(rows, encoding, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows([PLAIN, *rows])
    assert read_back("d.csv", text.getvalue().encode(encoding)) == rows


@given(st.binary(min_size=1, max_size=60), st.sampled_from(["d.jsonl", "d.json.gz", "d.csv", "d.parquet", "d.arrow"]))
def test_any_other_bytes_give_no_row_and_no_crash(content, name):
    try:
        assert read_back(name, content) == []
    except BadInput as error:
        assert name in error.problem


cells = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.sampled_from(["user", "assistant", "image", "text", "", "<image>", "["]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "path"]), inner)
    ),
    max_leaves=8,
)
columns = st.sampled_from([*PLAIN, "images", "system", "history", "margin", "responses", "scores", "messages"])


@given(
    st.lists(st.dictionaries(columns, cells, max_size=3), min_size=20, max_size=20),
    st.sampled_from(["rm", "sft", "score"]),
)
def test_any_cells_give_a_row_or_a_problem(changes, kind):
    with tempfile.TemporaryDirectory() as folder:
        path = write_lines(Path(folder) / "d.jsonl", [PLAIN | change for change in changes])
        try:
            staged, samples, _, _ = stage(path, "data.bad_rows=skip", kind=kind)
        except BadInput as error:
            assert kind != "score" and "a verdict on the responses, in scores" in error.problem
            return
    assert len(samples) + staged.splits["train"].counts.broken == 20
