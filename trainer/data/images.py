"""Pictures stay encoded, in one file on disk, until the update that needs them."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

from PIL import ExifTags, Image, UnidentifiedImageError

from trainer.data.pairs import StoredImage

STORE_NAME = "images.bin"
# Pillow would also open EPS, by running Ghostscript on it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. Pillow's exif_transpose also rewrites the other tags, and fails on any sloppy one."""


class ImageProblem(Exception):
    pass


@contextmanager
def _opened(encoded: bytes) -> Iterator[tuple[Image.Image, int]]:
    """The picture and its orientation. Pillow's decoders raise errors of almost any class."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=FORMATS)
        # Pillow turns a TIFF by itself.
        orientation = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
        yield image, orientation if orientation in UPRIGHT else 1
    except UnidentifiedImageError as error:
        raise ImageProblem(f"not a picture in one of these formats: {', '.join(FORMATS)}.") from error
    except MemoryError:
        raise
    except Exception as error:
        raise ImageProblem(f"the picture cannot be decoded: {error}.") from error


def decode_image(encoded: bytes) -> Image.Image:
    """The picture as a person sees it: upright, on white where transparent, in 8-bit RGB."""
    with _opened(encoded) as (image, orientation):
        if image.mode.startswith("I"):
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return image.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else image


def load_image(store: Path, image: StoredImage) -> Image.Image:
    with store.open("rb") as file:
        return decode_image(os.pread(file.fileno(), image.length, image.offset))


class ImageStoreWriter:
    """Appends each distinct picture once."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._stored: dict[str, StoredImage] = {}
        self._by_path: dict[Path, StoredImage] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._file.close()

    def add(self, cell: object, folder: Path) -> StoredImage | None:
        """Takes bytes, a hub struct of `bytes` and `path`, or a path relative to `folder`."""
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            if not isinstance(cell.get("bytes"), bytes | None):
                raise ImageProblem("expected the picture's own bytes under `bytes`. In JSON, give a path.")
            cell = cell.get("bytes") or cell.get("path")
        if cell is None or cell == "":
            return None
        if isinstance(cell, bytes):
            return self._add_bytes(cell)
        if not isinstance(cell, str):
            raise ImageProblem(f"expected one picture, as a path or as bytes, and found a {type(cell).__name__}.")
        if "://" in cell or cell.startswith("data:"):
            raise ImageProblem("URLs are never opened. Save the picture, and give its path.")
        path = folder / cell
        if path not in self._by_path:
            self._by_path[path] = self._add_bytes(_read_picture_file(path))
        return self._by_path[path]

    def _add_bytes(self, encoded: bytes) -> StoredImage:
        digest = hashlib.sha256(encoded).hexdigest()
        if digest not in self._stored:
            width, height = _upright_size(encoded)
            self._stored[digest] = StoredImage(
                sha256=digest, offset=self._file.tell(), length=len(encoded), width=width, height=height
            )
            self._file.write(encoded)
        return self._stored[digest]


def _read_picture_file(path: Path) -> bytes:
    try:
        if path.is_file():
            return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageProblem(f"{path} cannot be read: {error}.") from error
    raise ImageProblem(f"there is no file {path}. Paths are relative to the data file.")


def _upright_size(encoded: bytes) -> tuple[int, int]:
    with _opened(encoded) as (image, orientation):
        return (image.height, image.width) if orientation >= 5 else image.size
