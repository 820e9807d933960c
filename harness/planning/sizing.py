"""How much data a run has, from its pin where that says, and otherwise by reading it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from harness.gathering import gather_data
from harness.inputs.pins import find_manifest
from harness.reporting import Reporter
from harness.request import Request
from trainer.data.images import STORE_NAME
from trainer.data.pairs import Pair, read_pairs
from trainer.data.reading import PairReader
from trainer.errors import BadInput
from trainer.recipe.sources import is_local, separate_split

BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS = 10


@dataclass(frozen=True)
class DataSize:
    rows: int
    """Before any are dropped for their length, which takes the tokenizer."""
    mean_row_tokens: int
    longest_row_tokens: int
    staged_bytes: int


def size_of_data(request: Request, image_tokens: int, reporter: Reporter) -> DataSize:
    settings = request.recipe.data
    location, split = separate_split(settings.train)
    manifest = None if is_local(location) else find_manifest("data", settings.pin, location, settings.revision)
    if manifest and (rows := manifest.facts.get("rows", {}).get(split or "train")):
        facts = manifest.facts
        rows -= 0 if settings.eval else math.ceil(rows * settings.eval_fraction)
        mean = image_tokens + facts["mean_prompt_tokens"] + 2 * facts["mean_response_tokens"]
        longest = min(settings.max_length, facts["longest_sequence"]) + facts["mean_response_tokens"]
        return DataSize(min(rows, settings.limit_train or rows), mean, longest, facts["bytes"])

    with TemporaryDirectory(prefix="scorewright-") as scratch:
        staging = Path(scratch) / "data"
        gather_data(PairReader(request.kind, request.recipe, model_sees=image_tokens > 0), staging, reporter)
        lengths = [_tokens(pair, image_tokens) for pair in read_pairs(staging / "train.jsonl")]
        staged_bytes = (staging / STORE_NAME).stat().st_size + 3 * (staging / "train.jsonl").stat().st_size
    if not lengths:
        raise BadInput("data.train has no usable rows.")
    if too_long := sum(longer > settings.max_length for _, longer in lengths):
        reporter.note(f"warning: about {too_long:,} of {len(lengths):,} rows look longer than data.max_length.")
    packed = [tokens for tokens, _ in lengths]
    return DataSize(len(packed), round(fmean(packed)), min(max(packed), 2 * settings.max_length), staged_bytes)


def _tokens(pair: Pair, image_tokens: int) -> tuple[int, int]:
    """In the packed row, and in its longer sequence."""
    shared = os.path.commonprefix(pair.responses)  # noqa: RUF071 - they are texts, not paths
    prompt, first, second, common = (
        len(text.encode()) / BYTES_PER_TOKEN for text in (pair.prompt, *pair.responses, shared)
    )
    start = len(pair.images) * image_tokens + TEMPLATE_TOKENS + prompt
    return round(start + first + second - common), round(start + max(first, second))
