"""Opens an Excel workbook within limits. Calamine loads a sheet whole, and ends the process if memory runs out."""

import lzma
import re
import struct
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum

from core.base.errors import BadInput
from core.data.formats.sheet_xml import Valueless, scan_sheet, sheet_parts
from core.data.limits import (
    FREE_EXPANSION_BYTES,
    MAX_EXPANSION,
    MAX_SHEET_CELLS,
    MAX_WORKBOOK_BYTES,
    MAX_WORKBOOK_MEMORY,
    MAX_WORKBOOK_SECONDS,
)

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
                raise BadInput(f"{self._path} unzips to over {most >> 20} MiB, the limit for its size.", AS_CSV)
            if part := archive.testzip():  # calamine stops reading a part before its checksum
                raise ValueError(f"{part} fails its checksum")
            self._parts = sheet_parts(archive)

    def _check_compound(self) -> None:
        if self._path.stat().st_size > MAX_WORKBOOK_BYTES:
            raise BadInput(f"{self._path} is over the limit of {MAX_WORKBOOK_BYTES >> 20} MiB.", AS_CSV)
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
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PasswordError as error:
            raise BadInput(f"{self._path} is protected by a password.", "Save a copy without one.") from error
        except BaseException as error:
            # zipfile raises a RuntimeError for flags that it cannot follow. Rust's panic has no importable class.
            if not isinstance(error, (*DAMAGE, RuntimeError)) and type(error).__name__ != "PanicException":
                raise
            raise BadInput(
                f"{self._path} is damaged, or is not an Excel workbook: {str(error).rstrip('.')}.",
                "Copy it again, or save it from Excel as .xlsx. If it is text, name it .csv.",
            ) from error
