"""Reads a file's records, below any layout."""

from core.rows.problems import RowProblem
from core.tables.files import DataFile

KNOWN = {"prompt", "chosen", "rejected", "response", "question", "answer", "category", "text", "input", "output"}


def read(path, content=None, **options):
    """A file's records, after writing `content` to it. A row's problem is raised."""
    if content is not None:
        path.unlink(missing_ok=True)  # overwriting a file waits for the disk
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    records = [record for _, record in DataFile(path.name, path).records(KNOWN, **options)]
    if problem := next((record for record in records if isinstance(record, RowProblem)), None):
        raise problem
    return records
