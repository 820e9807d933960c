"""Opens an Excel workbook within limits. Calamine loads a sheet whole, and ends the process if memory runs out."""

import lzma
import posixpath
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase, digits
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import ParseError
from xml.parsers import expat
from xml.parsers.expat import ExpatError
from zipfile import ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum

from core.base.errors import BadInput
from core.rows.problems import (
    FREE_EXPANSION_BYTES,
    MAX_EXPANSION,
    MAX_SHEET_CELLS,
    MAX_WORKBOOK_BYTES,
    MAX_WORKBOOK_MEMORY,
    MAX_WORKBOOK_SECONDS,
)

# Scans the XML of an .xlsx sheet for what calamine does not tell: its extent, errors, and uncomputed formulas.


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


AS_CSV = "Save the sheet as CSV UTF-8, which has no such limit."
COMPOUND_MAGIC = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
"""Starts an .xls file, and an .xlsx file that has a password."""
ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
XLS_SHEET = re.compile(rb"\x09\x08[\x08\x10]\x00\x00[\x05\x06]\x10\x00")
XLS_ERROR = re.compile(rb"\x05\x02\x08\0(...\0)...\x01|\x06\0..(...\0)..\x02\0.\0\0\0\xff\xff", re.DOTALL)
"""The row and column of a BOOLERR record that holds an error, or of a FORMULA record whose result is one."""
DAMAGE = (
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    ExpatError,
    ParseError,
    EOFError,
    LookupError,
    ValueError,
)
TRIAL = """
import contextlib, resource, sys, python_calamine
memory, seconds, path, *sheets = sys.argv[1:]
for limit, most in (resource.RLIMIT_AS, int(memory)), (resource.RLIMIT_CPU, int(seconds)), (resource.RLIMIT_CORE, 0):
    with contextlib.suppress(ValueError):  # the host's own limit is lower
        resource.setrlimit(limit, (most, most))
with contextlib.suppress(python_calamine.CalamineError), open(path, "rb") as file:
    workbook = python_calamine.CalamineWorkbook.from_filelike(file)
    for sheet in sheets:
        workbook.get_sheet_by_name(sheet)
"""


class Workbook:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reading(), path.open("rb") as file:
            self._is_zip = file.read(8) != COMPOUND_MAGIC
            self._check_zip() if self._is_zip else self._check_compound()
            file.seek(0)
            self._book = CalamineWorkbook.from_filelike(file)
        self.sheets = [each.name for each in self._book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]

    def load(self, name: str) -> tuple[CalamineSheet, Valueless]:
        """Returns a sheet, and the cells that calamine gives as empty though they are not."""
        with self._reading():
            valueless = self._scan_zip(name) if self._is_zip else self._scan_compound(name)
            return self._book.get_sheet_by_name(name), valueless

    def _check_zip(self) -> None:
        with zipfile.ZipFile(self._path) as archive:
            most = min(MAX_WORKBOOK_BYTES, FREE_EXPANSION_BYTES + MAX_EXPANSION * self._path.stat().st_size)
            if sum(each.file_size for each in archive.infolist()) > most:
                raise BadInput(
                    f"{self._path} unzips to over {most >> 20} MiB, the limit for its size.",
                    AS_CSV,
                    cause="unzips_too_large",
                )
            if part := archive.testzip():  # calamine stops reading a part before its checksum
                raise ValueError(f"{part} fails its checksum")
            self._parts = sheet_parts(archive)

    def _check_compound(self) -> None:
        if self._path.stat().st_size > MAX_WORKBOOK_BYTES:
            raise BadInput(
                f"{self._path} is over the limit of {MAX_WORKBOOK_BYTES >> 20} MiB.", AS_CSV, cause="file_too_large"
            )
        content = self._path.read_bytes()
        if ENCRYPTED in content:
            raise PasswordError
        self._try_apart()
        self._errors = [XLS_ERROR.findall(sheet) for sheet in XLS_SHEET.split(content)[1:]]

    def _scan_zip(self, name: str) -> Valueless:
        with zipfile.ZipFile(self._path) as archive, archive.open(self._parts[name]) as part:
            scan = scan_sheet(part)
            shared = sum(it.file_size for it in archive.infolist() if "sharedstrings" in it.filename.lower())
        if scan.cells > MAX_SHEET_CELLS:
            raise BadInput(
                f"{self._path}: the sheet {name} reaches {scan.corner}, over the limit of {MAX_SHEET_CELLS:,} cells.",
                f"Delete any stray cell far below or to the right of the table. {AS_CSV}",
                cause="too_many_cells",
            )
        if scan.cells * shared > MAX_WORKBOOK_MEMORY // 2:  # each cell gets its own copy of a shared text
            self._try_apart(name)
        return scan.valueless

    def _scan_compound(self, name: str) -> Valueless:
        index = self.sheets.index(name)
        cells = (struct.unpack("<HH", b"".join(groups)) for sheet in self._errors[index:][:1] for groups in sheet)
        return dict.fromkeys(cells, "an Excel error")

    def _try_apart(self, *sheets: str) -> None:
        """Loads the workbook in another process first, where what it needs cannot be told beforehand."""
        limits = map(str, (MAX_WORKBOOK_MEMORY, MAX_WORKBOOK_SECONDS))
        command = [sys.executable, "-P", "-c", TRIAL, *limits, str(self._path), *sheets]
        if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode:
            raise BadInput(
                f"{self._path} is damaged, or takes over {MAX_WORKBOOK_MEMORY >> 30} GiB of memory "
                f"or {MAX_WORKBOOK_SECONDS} seconds to load.",
                f"Copy it again. {AS_CSV}",
                cause="workbook_limits",
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PasswordError as error:
            raise BadInput(
                f"{self._path} is protected by a password.", "Save a copy without one.", cause="password"
            ) from error
        except BaseException as error:
            # zipfile raises a RuntimeError for flags that it cannot follow. Rust's panic has no importable class.
            if not isinstance(error, (*DAMAGE, RuntimeError)) and type(error).__name__ != "PanicException":
                raise
            raise BadInput(
                f"{self._path} is damaged, or is not an Excel workbook: {str(error).rstrip('.')}.",
                "Copy it again, or save it from Excel as .xlsx. If it is text, name it .csv.",
                cause="damaged_file",
            ) from error
