"""The image store: one file that holds each distinct image of the rows once, still encoded."""

import base64
import hashlib
import reprlib
from contextlib import suppress
from typing import IO

from core.rows.images import ImageProblem, upright_size
from core.rows.problems import MAX_IMAGE_BYTES
from core.rows.sample import StoredImage
from core.tables.files import DataFile


class ImageStoreWriter:
    """Writes the image store, appending each distinct image once."""

    def __init__(self, file: IO[bytes], opens_paths: bool = True) -> None:
        self._file, self._opens_paths = file, opens_paths
        self.stored: dict[str, StoredImage] = {}
        self.named: dict[tuple[DataFile, str], str | None] = {}
        """The hash of each image file that a data file refers to, or None if it could not be read."""

    def add(self, cell: object, beside: DataFile) -> StoredImage:
        """Stores an image given as bytes, a data URI, a {bytes, path} struct, or a path relative to the data file."""
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            if not isinstance(cell.get("bytes"), bytes | None):
                raise ImageProblem("expected binary image data under `bytes`. In JSON, give a path or data URI.")
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return self._add_bytes(cell)
        if not isinstance(cell, str):
            raise ImageProblem(f"expected an image, as a path, bytes or a data URI, and found {reprlib.repr(cell)}.")
        cell = cell.strip()
        if cell[:5].lower() == "data:":
            return self._add_bytes(_bytes_of_data_uri(cell))
        if not self._opens_paths:
            raise ImageProblem("paths and URLs are never opened. Send the image as data:image/png;base64,...")
        if cell.encode(errors="replace").decode() != cell:
            raise ImageProblem("the path is not Unicode text. Save the file as UTF-8.")
        if "://" in cell:
            raise ImageProblem("URLs are never opened. Save the image, and give its path.")
        return self._add_file(beside, cell)

    def _add_file(self, data_file: DataFile, relative_path: str) -> StoredImage:
        if (known := self.named.setdefault((data_file, relative_path), None)) in self.stored:
            return self.stored[known]
        encoded = read_image_file(data_file, relative_path)
        digest = self.named[data_file, relative_path] = hashlib.sha256(encoded).hexdigest()
        return self._add_bytes(encoded, digest)

    def _add_bytes(self, encoded: bytes, digest: str | None = None) -> StoredImage:
        digest = digest or hashlib.sha256(encoded).hexdigest()
        if digest not in self.stored:
            width, height = upright_size(encoded)
            self.stored[digest] = StoredImage(
                sha256=digest, offset=self._file.tell(), length=len(encoded), width=width, height=height
            )
            self._file.write(encoded)
        return self.stored[digest]


def _bytes_of_data_uri(uri: str) -> bytes:
    kind, _, content = uri.partition(",")
    with suppress(ValueError):
        if kind.lower().endswith(";base64"):
            return base64.b64decode(content.replace("-", "+").replace("_", "/") + "==")
    raise ImageProblem("expected a data URI of the form data:image/png;base64,...")


def read_image_file(data_file: DataFile, relative_path: str) -> bytes:
    try:
        path = data_file.beside(relative_path)
        if not path.is_file():
            raise ImageProblem(f"there is no file {path}. Paths are relative to the data file.")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise ImageProblem(f"{path} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ImageProblem(f"the file {reprlib.repr(relative_path)} cannot be read: {cause}.") from error
