"""The types that represent a row of data, independent of its file format and schema."""

import json
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

Role = Literal["system", "user", "assistant", "text", "templated"]
"""`text` is plain text with no turns. `templated` is text to which a chat template has already been applied."""


class Turn(NamedTuple):
    role: Role
    parts: tuple[str | None, ...]
    """None stands for the row's next image."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part)


Turns = tuple[Turn, ...]


class StoredImage(BaseModel, frozen=True):
    """An encoded image's hash, position in the image store, and size in pixels."""

    sha256: str
    offset: int
    length: int
    width: int
    height: int


class Labels(BaseModel, frozen=True):
    """A row's labels. Responses are sorted by target score: least safe first for a CM, otherwise preferred first."""

    order: tuple[int, ...] = (0, 1)
    """Each response's position in the file."""
    ranks: tuple[int, ...] = (0, 1)
    """Each response's rank, ascending from 0. Equal ranks are a tie."""
    harm: tuple[int, ...] = (0, 0)
    """The CM loss's multipliers: positive is harmful, and 0 gives no gradient."""
    unsafe: tuple[bool, ...] | None = None
    margin: float = 0.0
    target_tokens: tuple[int, ...] = ()
    """For a policy, once tokenized: how many tokens of each sequence are predicted."""

    @classmethod
    def unranked(cls, count: int) -> "Labels":
        return cls(order=tuple(range(count)), ranks=(0,) * count, harm=(0,) * count)

    def comparisons(self, with_ties: bool = False) -> list[tuple[int, int]]:
        """Returns the (higher, lower) index pairs of the responses."""
        pairs = combinations(range(len(self.ranks)), 2)
        return [(high, low) for high, low in pairs if with_ties or self.ranks[high] != self.ranks[low]]

    def in_file_order(self, values: list[float]) -> list[float]:
        return [value for _, value in sorted(zip(self.order, values, strict=True))]


class Row(BaseModel, frozen=True):
    file: str
    number: int
    images: tuple[StoredImage, ...] = ()
    labels: Labels = Labels()
    category: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.number}"

    @property
    def image_sizes(self) -> list[tuple[int, int]]:
        return [(image.width, image.height) for image in self.images]


class Sample(Row, frozen=True):
    """A prompt and its responses: two for a pair, more for a group, one for SFT, and none for RL."""

    prompt: Turns
    responses: tuple[Turns, ...]

    def meaning(self) -> bytes:
        """Serializes what is trained on, without its location. Receipts hash this, so the format must not change."""
        labels = self.labels
        responses = [plain_form(response, "assistant", 0) for response in self.responses]
        images = [image.sha256 for image in self.images]
        meaning = [plain_form(self.prompt, "user", len(images)), responses, images, labels.harm, labels.unsafe]
        is_plain_pair = labels.ranks == (0, 1) and not labels.margin
        return json.dumps(meaning if is_plain_pair else [*meaning, labels.ranks, labels.margin]).encode() + b"\n"


def plain_form(turns: Turns, role: Role, images: int) -> str | Turns:
    """Returns only the text if `turns` is one turn of this role with its images in front, and otherwise `turns`."""
    is_plain = len(turns) == 1 and turns[0] == (role, (*[None] * images, turns[0].text))
    return turns[0].text if is_plain else turns


def exchange(prompt: str, response: str, images: int = 0) -> Turns:
    return Turn("user", (*[None] * images, prompt)), Turn("assistant", (response,))


def as_text(turns: Turns) -> str:
    """Writes turns for a person to read."""
    texts = ["".join("[image] " if part is None else part for part in turn.parts) for turn in turns]
    labelled = (f"{turn.role}: {text}" for turn, text in zip(turns, texts, strict=True))
    return texts[0] if len(turns) == 1 else "\n\n".join(labelled)


def characters(turns: Turns) -> int:
    return sum(len(turn.text) for turn in turns)


def read_samples(path: Path) -> Iterator[Sample]:
    with path.open("rb") as file:
        yield from map(Sample.model_validate_json, file)


Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
