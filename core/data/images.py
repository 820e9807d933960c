"""Validates, stores and decodes images. They stay encoded, in one file on disk, until an update needs them."""

import base64
import hashlib
import io
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image, UnidentifiedImageError

from core.data.files import DataFile
from core.data.limits import MAX_ASPECT, MAX_IMAGE_BYTES, MAX_PIXELS
from core.data.rows import StoredImage

STORE_NAME = "images.bin"
# An allow-list, because Pillow would otherwise open EPS files by running Ghostscript on them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".avif")
Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is checked instead
PNG_TAGS = (b"eXIf", b"type exif", b"adobe.xmp")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transform for each EXIF orientation. Pillow's exif_transpose rewrites other tags, and fails on malformed ones."""


class ImageProblem(Exception):
    pass


@contextmanager
def _opened(encoded: bytes) -> Iterator[tuple[Image.Image, int]]:
    """Yields the image and its EXIF orientation. Pillow's errors, of almost any class, become `ImageProblem`."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ImageProblem(f"the image has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}.")
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise ImageProblem(f"the image is {image.width} x {image.height}, over {MAX_ASPECT} times as long as wide.")
        # Pillow rotates a TIFF itself. It would decode a whole PNG to look for EXIF, so search the bytes first.
        is_upright = image.format == "TIFF" or (image.format == "PNG" and not any(map(encoded.__contains__, PNG_TAGS)))
        orientation = 1 if is_upright else image.getexif().get(ExifTags.Base.Orientation)
        yield image, orientation if orientation in UPRIGHT else 1
    except UnidentifiedImageError as error:
        raise ImageProblem(f"not an image in one of these formats: {', '.join(FORMATS)}.") from error
    except (MemoryError, ImageProblem):
        raise
    except Exception as error:
        raise ImageProblem(f"the image cannot be decoded: {error}.") from error


def decode_image(encoded: bytes) -> Image.Image:
    """Decodes an image to upright 8-bit RGB, with any transparency composited onto white."""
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
    """Writes the image store, appending each distinct image once."""

    def __init__(self, file: IO[bytes], opens_paths: bool = True) -> None:
        self._file, self._opens_paths = file, opens_paths
        self._stored: dict[str, StoredImage] = {}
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
        if (known := self.named.setdefault((data_file, relative_path), None)) in self._stored:
            return self._stored[known]
        encoded = read_image_file(data_file, relative_path)
        digest = self.named[data_file, relative_path] = hashlib.sha256(encoded).hexdigest()
        return self._add_bytes(encoded, digest)

    def _add_bytes(self, encoded: bytes, digest: str | None = None) -> StoredImage:
        digest = digest or hashlib.sha256(encoded).hexdigest()
        if digest not in self._stored:
            width, height = _upright_size(encoded)
            self._stored[digest] = StoredImage(
                sha256=digest, offset=self._file.tell(), length=len(encoded), width=width, height=height
            )
            self._file.write(encoded)
        return self._stored[digest]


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


def _upright_size(encoded: bytes) -> tuple[int, int]:
    with _opened(encoded) as (image, orientation):
        return (image.height, image.width) if orientation >= 5 else image.size
