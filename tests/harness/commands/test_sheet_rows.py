import json

import openpyxl

from tests.support.calling import call


def test_a_problem_in_a_workbook_gives_the_row_that_the_sheet_shows(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "Labels, week 2"
    rows = {3: ("prompt", "chosen", "rejected"), 4: ("Q", "a", "b"), 5: ("", "a", "b"), 9: ("R", "same", "same")}
    for number, cells in rows.items():
        for column, cell in enumerate(cells, start=1):
            book.active.cell(number, column, cell)
    book.save(tmp_path / "a.xlsx")
    done = call("check", tmp_path / "a.xlsx", "--json", expect=[2])
    found = [(each["cause"], each["row"], each["sheet_row"]) for each in json.loads(done.stdout)["problems"]]
    assert found == [("broken", 2, 5), ("identical", 3, 9)] and "the prompt is empty. (sheet row 5)" in done.stderr
