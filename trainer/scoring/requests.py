"""Parses the bodies of HTTP requests into samples. It never opens a path or a URL."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from core.data.cells import Cells
from core.data.files import DataFile
from core.data.formats.json_records import json_record
from core.data.image_store import ImageStoreWriter
from core.data.images import decode_image
from core.data.limits import MAX_IMAGES
from core.data.problems import RowProblem
from core.data.reader import SampleReader
from core.data.rows import Labels, Sample, StoredImage, Turn
from core.recipe.schema import Recipe

MAX_SEQUENCES = 4096
REQUEST = DataFile("the request", Path("request.json"))


class Refused(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


@dataclass
class Parsed:
    samples: list[Sample] = field(default_factory=list)
    is_list: list[bool] = field(default_factory=list)
    """For each sample, whether it asked for `scores` or for one `score`."""
    has_rows: bool = False
    images: io.BytesIO = field(default_factory=io.BytesIO)

    def load(self, image: StoredImage) -> Image:
        return decode_image(bytes(self.images.getbuffer()[image.offset : image.offset + image.length]))


def read_body(body: bytes) -> dict[str, Any]:
    record = json_record(body.decode(errors="surrogateescape"), "Send one JSON object.")
    if isinstance(record, RowProblem):
        raise Refused(400, f"the body: {record.at('', 0).message}")
    return record


def parse_score(body: dict[str, Any], recipe: Recipe, is_multimodal: bool) -> Parsed:
    """Parses a /v1/score body: one row, or a list under `rows`, in the layouts that `scorewright score` accepts."""
    parsed = Parsed(has_rows="rows" in body)
    rows = _listed(body, "rows") if parsed.has_rows else [body]
    reader, images = SampleReader("score", recipe, is_multimodal), ImageStoreWriter(parsed.images, opens_paths=False)
    for number, row in enumerate(rows, start=1):
        record = row if isinstance(row, dict) else RowProblem(None, "expected a JSON object.")
        reading = reader.read_record(REQUEST, number, record, images)
        if reading.sample is None or reading.builder is None:
            raise Refused(422, str(reading.problems[0]))
        parsed.samples.append(reading.sample)
        parsed.is_list.append(reading.builder.binding.has_several_responses)
    if sum(len(sample.images) for sample in parsed.samples) > MAX_IMAGES:
        raise Refused(413, f"a request may hold at most {MAX_IMAGES} images.")
    if sum(len(sample.responses) for sample in parsed.samples) > MAX_SEQUENCES:
        raise Refused(413, f"a request may hold at most {MAX_SEQUENCES:,} responses.")
    return parsed


def parse_get_reward(body: dict[str, Any], before_response: str) -> Parsed:
    """Parses a /get_reward body: OpenRLHF's templated `query`, or align-anything's `prompts` and `responses`."""
    if unread := body.keys() & {"image", "images"}:
        raise Refused(422, f"this route does not accept `{min(unread)}`. Send the rows to /v1/score.")
    if "query" in body:
        conversations = [((), Turn("templated", (text,))) for text in _texts(body, "query")]
    elif "responses" in body:
        prompts, responses = _texts(body, "prompts"), _texts(body, "responses")
        if len(prompts) != len(responses):
            raise Refused(422, f"there are {len(prompts)} prompts and {len(responses)} responses.")
        conversations = [_exchange(*pair, before_response) for pair in zip(prompts, responses, strict=True)]  # type: ignore[misc]
    else:
        raise Refused(422, "expected `query`, or `prompts` and `responses`.")
    labels = Labels.unranked(1)
    return Parsed(
        [
            Sample(file=REQUEST.name, number=number, prompt=prompt, responses=((response,),), labels=labels)
            for number, (prompt, response) in enumerate(conversations, start=1)
        ]
    )


def _exchange(prompt: str, response: str, before_response: str) -> tuple[tuple[Turn, ...], Turn]:
    """Returns the prompt and response as turns. A prompt that ends with the assistant header is already templated."""
    if (opening := before_response.rstrip()) and prompt.rstrip().endswith(opening):
        space = "" if response[:1] == " " == before_response[-1] else before_response.removeprefix(opening)
        return (), Turn("templated", (prompt.rstrip() + space + response,))
    return (Turn("user", (prompt,)),), Turn("assistant", (response,))


def _listed(body: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(items := body.get(key), list):
        raise Refused(422, f"`{key}` must be a list.")
    if len(items) > MAX_SEQUENCES:
        raise Refused(413, f"a request may hold at most {MAX_SEQUENCES:,} rows.")
    return items


def _texts(body: dict[str, Any], key: str) -> list[str]:
    cells, texts = Cells(body, {}), []
    for number, item in enumerate(_listed(body, key), start=1):
        try:
            texts.append(cells.text(key, item))
        except RowProblem as problem:
            raise Refused(422, str(problem.at(REQUEST.name, number))) from problem
    return texts
