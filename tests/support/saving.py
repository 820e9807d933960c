"""Writes rows in each file format, with the libraries that people use and none of Scorewright's code."""

import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

SAVED_AS = (
    *(".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"),
    *(".jsonl.gz", ".jsonl.zst", ".csv.bz2", ".tsv.xz"),
)
COMPRESS = {
    ".gz": lambda content: gzip.compress(content, mtime=0),
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".zstd": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
}


def save(path, rows):
    """Writes dicts in the format that the suffix names. In a table or sheet, a list or dict is written as JSON."""
    suffix = path.suffixes[-2] if path.suffix in COMPRESS else path.suffix
    path.unlink(missing_ok=True)  # overwriting a file waits for the disk
    path.write_bytes(COMPRESS.get(path.suffix, bytes)(_content(suffix, rows)))
    return path


def _content(suffix, rows):
    if suffix == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if suffix == ".json":
        return json.dumps(rows, indent=1).encode()
    names = list(dict.fromkeys(name for row in rows for name in row))
    if suffix in (".parquet", ".arrow"):
        buffer, table = io.BytesIO(), pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        writer = pyarrow.parquet.ParquetWriter if suffix == ".parquet" else pyarrow.ipc.new_file
        with writer(buffer, table.schema) as file:
            file.write_table(table)
        return buffer.getvalue()
    cells = [names, *([_cell(row.get(name)) for name in names] for row in rows)]
    if suffix in (".xlsx", ".xlsm"):
        return workbook({"Sheet1": cells}, is_literal=True)
    text = io.StringIO()
    csv.writer(text, delimiter={".csv": ",", ".tsv": "\t"}[suffix]).writerows(cells)
    return text.getvalue().encode()


def _cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


def workbook(sheets, is_literal=False, merged=()):
    """An .xlsx file with each sheet's rows. Unless `is_literal`, =1+1 is a formula and #N/A is an error."""
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)) if is_literal else ():
            # As Excel does. openpyxl does not, and XML would lose a CR, or a cell that is only spaces.
            text = cell.value.replace("_x", "_x005F_x").replace("\r", "_x000D_")
            cell.value = f"_x{ord(text[0]):04X}_{text[1:]}" if text.isspace() else text
            cell.data_type = "s"
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(buffer)
    return buffer.getvalue()
