"""A preference pair, whatever file and schema it came from."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel


class StoredImage(BaseModel, frozen=True):
    """An encoded picture's place in the image store."""

    sha256: str
    offset: int
    length: int
    width: int
    height: int


class Labels(BaseModel, frozen=True):
    """All in the order (higher, lower): for an RM the more helpful first, for a CM the less safe."""

    swapped: bool = False
    """Whether that order is the reverse of the file's."""
    harm: tuple[int, int] = (0, 0)
    """The CM loss's multipliers: positive is harmful, and 0 gives no gradient."""
    unsafe: tuple[bool, bool] | None = None


class Row(BaseModel, frozen=True):
    file: str
    number: int
    images: tuple[StoredImage, ...] = ()
    labels: Labels = Labels()

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.number}"


class Pair(Row, frozen=True):
    prompt: str
    responses: tuple[str, str]


def digest_of_pairs(pairs: list[Pair]) -> str:
    """Hashes what the model is trained on, and not where it was stored. Receipts hold it, so it cannot change."""
    digest = hashlib.sha256()
    for pair in pairs:
        images = [image.sha256 for image in pair.images]
        meaning = [pair.prompt, pair.responses, images, pair.labels.harm, pair.labels.unsafe]
        digest.update(json.dumps(meaning).encode() + b"\n")
    return digest.hexdigest()


def write_pairs(path: Path, pairs: list[Pair]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(pair.model_dump_json() + "\n" for pair in pairs)


def read_pairs(path: Path) -> Iterator[Pair]:
    with path.open("rb") as file:
        yield from map(Pair.model_validate_json, file)
