"""Scans the XML of an .xlsx sheet for what calamine does not tell: its extent, errors, and uncomputed formulas."""

import posixpath
from functools import lru_cache
from string import ascii_uppercase, digits
from typing import IO
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from core.data.limits import MAX_SHEET_CELLS

Valueless = dict[tuple[int, int], str]
"""What a cell holds instead of a value, by its row and column from 0."""


def address(row: int, column: int) -> str:
    letters = ""
    while column >= 0:
        letters, column = ascii_uppercase[column % 26] + letters, column // 26 - 1
    return f"{letters}{row + 1}"


@lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    if not 0 < len(letters) <= 3:
        raise ValueError("a cell has no valid address")
    return sum((ascii_uppercase.index(each) + 1) * 26**place for place, each in enumerate(letters.upper()[::-1])) - 1


def sheet_parts(archive: ZipFile) -> dict[str, str]:
    """Returns the name in the archive of each sheet's XML."""
    stored = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    links = ElementTree.fromstring(archive.read(stored["xl/_rels/workbook.xml.rels"]))
    targets = {link.get("Id"): posixpath.join("/xl", link.get("Target", "").removeprefix("xl/")) for link in links}
    sheets = ElementTree.fromstring(archive.read(stored["xl/workbook.xml"])).iterfind("{*}sheets/{*}sheet")
    ids = {sheet.attrib["name"]: link for sheet in sheets for key, link in sheet.items() if key.endswith("}id")}
    return {name: stored.get(targets.get(link, "").lstrip("/").lower(), "") for name, link in ids.items()}


class SheetScan:
    def __init__(self) -> None:
        self.valueless: Valueless = {}
        self._height = self._width = 0
        self._row = self._column = -1
        self._type = ""
        self._awaits_result = False
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self._start

    @property
    def cells(self) -> int:
        return self._height * self._width

    @property
    def corner(self) -> str:
        return address(self._height - 1, self._width - 1)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self._type, self._awaits_result = attributes.get("t", ""), False
            self.parser.CharacterDataHandler = None
            if reference := attributes.get("r"):
                letters = reference.rstrip(digits)
                self._row, self._column = int(reference[len(letters) :]) - 1, _column(letters)
            else:
                self._column += 1
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 2)) - 1, -1
        elif tag in ("v", "is", "f") and self._column >= 0:  # a cell that is only formatted takes no room
            self._height, self._width = max(self._height, self._row + 1), max(self._width, self._column + 1)
            if self._type == "e":
                self.valueless[self._row, self._column] = "an Excel error"
            elif tag == "f":
                self.valueless[self._row, self._column], self._awaits_result = "an uncomputed formula", True
            elif self._awaits_result and (tag == "is" or self._type == "str"):  # a text result may be empty
                self.valueless.pop((self._row, self._column), None)
            elif self._awaits_result:
                self.parser.CharacterDataHandler = self._computed
        elif tag in ("extLst", "conditionalFormatting", "dataValidations"):  # these have formulas that are in no cell
            self._column = -1

    def _computed(self, result: str) -> None:
        if result.strip():
            self.valueless.pop((self._row, self._column), None)


def scan_sheet(part: IO[bytes]) -> SheetScan:
    """Scans to the end of the sheet, or until it is over the limit."""
    scan = SheetScan()
    while scan.cells <= MAX_SHEET_CELLS and (block := part.read(1 << 16)):
        scan.parser.Parse(block)
    return scan
