"""Finds the row that a spreadsheet program shows for a record. Our own numbers skip the header and blank rows."""

from bisect import bisect_right

from pydantic import BaseModel

from core.data.problems import Problem


class SheetRows(BaseModel):
    offsets: dict[str, list[tuple[int, int]]] = {}
    """By file: each record at which the offset to the sheet's row changes, with the new offset."""

    def add(self, file: str, number: int, sheet_row: int) -> None:
        if number == 1:  # two files may have one name, and a problem does not say which of them it is in
            self.offsets[file] = [] if file in self.offsets else [(number, sheet_row - number)]
        elif (known := self.offsets[file]) and sheet_row - number != known[-1][1]:
            known.append((number, sheet_row - number))

    def located(self, problem: Problem) -> Problem:
        if not (known := self.offsets.get(problem.file)):
            return problem
        _, offset = known[bisect_right(known, problem.row, key=lambda each: each[0]) - 1]
        return problem.model_copy(update={"sheet_row": problem.row + offset})
