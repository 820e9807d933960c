"""Excel workbooks."""

import datetime
import io
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

from core.tables import workbooks
from core.tables.sheets import NoValue
from tests.support.data import PLAIN, stage, texts
from tests.support.errors import refused
from tests.support.records import read
from tests.support.saving import save, workbook

TABLE = [list(PLAIN), list(PLAIN.values())]
SHEET = "xl/worksheets/sheet1.xml"
XLS = Path(__file__).parents[2] / "stored" / "pairs.xls"
"""Written by xlwt: a sheet of notes with an error in D2, and a sheet of pairs with A2:A3 merged and an error in D3."""


def edited(content, change):
    """A workbook with its first sheet's XML changed, to what other programs write."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name).decode()) if name == SHEET else old.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".xlsx", ".xlsm"])
def test_a_sheet_gives_the_rows_and_digest_of_json_lines(tmp_path, suffix):
    rows = [{"prompt": [{"role": "user", "content": "007"}], "responses": ["a", "b"], "scores": [0.5, 2]}]
    clean, other = (stage(save(tmp_path / f"d{each}", rows)) for each in (".jsonl", suffix))
    assert other[0].splits["train"].counts == clean[0].splits["train"].counts
    assert texts(other[1][0]) == ("007", "b", "a")


def test_cells_are_read_as_an_export_would_give_them(tmp_path):
    cells = {"prompt": 1.0, "a": 0, "b": -2.5, "c": True, "d": False, "e": None, "f": "007", "g": 10**15}
    rows = [[], [None, "My data"], [], [None, *cells], [], [None, *cells.values()]]
    found = read(tmp_path / "d.xlsx", workbook({"S": rows}))
    assert found == [dict(zip(cells, ["1", "0", "-2.5", "TRUE", "FALSE", "", "007", "1" + "0" * 15], strict=True))]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (datetime.date(2026, 1, 2), datetime.date(2026, 1, 2)),
        (datetime.time(3, 4), datetime.time(3, 4)),
        ("#N/A", NoValue("an Excel error in C3")),
        ("=1+1", NoValue("an uncomputed formula in C3")),
    ],
)
def test_a_cell_that_is_not_text_breaks_its_row_only_if_it_is_used(tmp_path, cell, value):
    path = tmp_path / "d.xlsx"
    assert read(path, workbook({"S": [*TABLE, [None, None, cell]]}))[1]["rejected"] == value
    path.write_bytes(workbook({"S": [[*PLAIN, "seen"], [*PLAIN.values(), cell]]}))
    assert texts(stage(path)[1][0]) == ("Q", "good", "bad")


@pytest.mark.parametrize(("saved", "text"), [("><f>A1</f><v>2</v>", "2"), (' t="str"><f>A1</f><v></v>', "")])
def test_a_formula_is_read_as_its_saved_result(tmp_path, saved, text):
    content = workbook({"S": [TABLE[0], ["Q", "good", "=A1"]]})
    content = edited(content, lambda xml: re.sub(r"><f>A1</f><v ?(/>|></v>)", saved, xml))
    assert read(tmp_path / "d.xlsx", content) == [PLAIN | {"rejected": text}]


def test_merged_cells_are_filled_and_a_later_header_is_followed(tmp_path):
    rows = [["Title"], *TABLE, [None, "a", "b"], [], ["Rejected", "Prompt", "Chosen"], ["bad", "Q", "good"]]
    notes, content = [], workbook({"S": rows}, merged=["A1:C1", "A3:A5"])
    found = read(tmp_path / "d.xlsx", content, warn=notes.append)
    assert found == [PLAIN, PLAIN | {"chosen": "a", "rejected": "b"}, PLAIN]
    assert [note.partition(":")[0] for note in notes] == ["d.xlsx, sheet S, sheet row 6"]


def test_a_sheet_is_chosen_only_if_there_is_no_doubt(tmp_path):
    path, notes = tmp_path / "d.xlsx", []
    assert read(path, workbook({"Empty": [], "A": TABLE}), warn=notes.append) == [PLAIN] and not notes
    assert read(path, workbook({"Notes": [["Read me"]], "A": TABLE}), warn=notes.append) == [PLAIN]
    assert len(notes) == 1 and "these are not read: Notes" in notes[0]
    with refused("several_sheets", "A, B"):
        read(path, workbook({"A": TABLE, "Empty": [], "B": TABLE + TABLE[1:]}))
    assert read(path, sheet="B") == [PLAIN] * 2 and read(path, sheet="Empty") == []
    with refused("no_such_sheet", "sheet C") as raised:
        read(path, sheet="C")
    assert "A, Empty, B" in raised.value.hint
    assert read(save(tmp_path / "d.csv", [PLAIN]), sheet="C") == [PLAIN]


def test_a_cell_as_long_as_excel_allows_is_reported(tmp_path):
    notes = []
    read(save(tmp_path / "d.xlsx", [{"prompt": "x" * length} for length in (32_766, 32_767)]), warn=notes.append)
    assert notes == ["d.xlsx, sheet Sheet1, cell A3: it has 32,767 characters, so Excel probably cut it short."]


def test_the_old_binary_format_is_read_alike():
    assert read(XLS) == [
        {"prompt": "Q1", "chosen": "1", "rejected": "TRUE", "note": ""},
        {"prompt": "Q1", "chosen": "猫", "rejected": "0.5", "note": NoValue("an Excel error in D3")},
    ]


@pytest.mark.parametrize(
    "row",
    [
        '<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>',
        f"<row r='1048576'>{'<c/>' * 16383}<c><v>1</v></c></row>",
    ],
    ids=["addressed", "counted"],
)
def test_a_far_cell_is_refused_before_the_sheet_is_loaded(tmp_path, row):
    content = edited(workbook({"S": TABLE}), lambda xml: xml.replace("</sheetData>", f"{row}</sheetData>"))
    with refused("too_many_cells", "XFD1048576", "20,000,000"):
        read(tmp_path / "d.xlsx", content)


def test_a_far_cell_that_is_only_formatted_does_not_count(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook({"S": TABLE})))
    book.active["XFD5000"].number_format = "0.0"
    book.save(tmp_path / "d.xlsx")
    assert read(tmp_path / "d.xlsx") == [PLAIN]


def test_the_unzipped_size_and_the_memory_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 1 << 20)
    with refused("unzips_too_large", "1 MiB"):
        read(tmp_path / "d.xlsx", edited(workbook({"S": TABLE}), lambda xml: xml + " " * (1 << 20)))
    # Moves a cell to the sheet's last row and column, so that it takes 512 MiB.
    far = XLS.read_bytes().replace(b"\x05\x02\x08\0\2\0\3\0", b"\x05\x02\x08\0\xff\xff\xff\0")
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_MEMORY", 256 << 20)
    with refused("workbook_limits"):
        read(tmp_path / "d.xls", far)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"prompt,chosen,rejected\n", "damaged_file"),
        (XLS.read_bytes()[:2000], "damaged_file"),
        (edited(workbook({"S": TABLE}), lambda xml: xml[: xml.index("</sheetData>")]), "damaged_file"),
        (workbooks.COMPOUND_MAGIC + "EncryptedPackage".encode("utf-16-le"), "password"),
    ],
    ids=["text", "cut xls", "cut sheet", "password"],
)
def test_a_workbook_that_cannot_be_opened_names_the_cause(tmp_path, content, cause):
    with refused(cause):
        read(tmp_path / "d.xlsx", content)
