"""Validates, stores and decodes images. They stay encoded, in one file on disk, until an update needs them.

Reference: layouts > Images

Each of a row's images is given as bytes, a hub struct of `bytes` and `path`, a data URI, or a path relative to the data
file. URLs are never opened. Images are placed at the prompt's image parts if it has any, otherwise at its `<image>`
markers in any user turn, and otherwise before the first user turn. Only the prompt may contain images.

The formats are JPEG, PNG, WebP, GIF, BMP, TIFF, PPM and AVIF. Each image is rotated by its EXIF tag, put onto white if
it is transparent, and converted to 8-bit RGB. Every image is decoded once before training, so corrupt files are found
early. At most 120,000,000 pixels are being checked at a time.
"""

import hashlib
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from PIL import ExifTags, Image, UnidentifiedImageError

from core.base.hashing import changed_error
from core.rows.problems import MAX_ASPECT, MAX_PIXELS
from core.rows.sample import StoredImage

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


class HasSize(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...


SizedImage = TypeVar("SizedImage", bound=HasSize)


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
        image = _as_rgb(image)
        return image.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else image


def load_image(store: Path, image: StoredImage) -> Image.Image:
    with store.open("rb") as file:
        encoded = os.pread(file.fileno(), image.length, image.offset)
    if hashlib.sha256(encoded).hexdigest() != image.sha256:
        raise changed_error(store.resolve())
    return decode_image(encoded)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_decodes(encoded: bytes) -> None:
    """Fails when `decode_image` would, without its copies of the pixels: whether they convert shows in one of them."""
    with _opened(encoded) as (image, _):
        _as_rgb(image.crop((0, 0, 1, 1)))


def undecodable(images: Iterable[SizedImage], read: Callable[[SizedImage], bytes]) -> dict[SizedImage, str]:
    """Returns the problem of each image that has one. Threads decode them, with at most MAX_PIXELS at a time."""

    def problem_with(image: SizedImage) -> str | None:
        try:
            check_decodes(read(image))
        except ImageProblem as problem:
            return str(problem)
        return None

    def finish_oldest() -> int:
        image, result = started.popleft()
        if problem := result.result():
            problems[image] = problem
        return image.width * image.height

    problems: dict[SizedImage, str] = {}
    started: deque[tuple[SizedImage, Future[str | None]]] = deque()
    threads, pixels = min(8, len(os.sched_getaffinity(0))), 0
    with ThreadPoolExecutor(threads) as pool:
        for image in images:
            pixels += image.width * image.height
            while started and (pixels > MAX_PIXELS or len(started) >= 8 * threads):
                pixels -= finish_oldest()
            started.append((image, pool.submit(problem_with, image)))
        while started:
            finish_oldest()
    return problems


def upright_size(encoded: bytes) -> tuple[int, int]:
    with _opened(encoded) as (image, orientation):
        return (image.height, image.width) if orientation >= 5 else image.size
