"""How much data a run has, from its pin where that says, and otherwise by reading it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from harness.cache import Cache
from harness.gathering import gather_data
from harness.inputs.pins import find_manifest
from harness.preparing import refuse_unusable_data
from harness.reporting import Reporter
from harness.request import Request
from trainer.data.reading import SampleReader
from trainer.data.rows import Sample, read_samples
from trainer.recipe.sources import is_local, separate_split

BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS = 10


@dataclass(frozen=True)
class DataSize:
    rows: int
    """Before any are dropped for their length, which takes the tokenizer."""
    mean_row_tokens: int
    longest_row_tokens: int


def size_of_data(request: Request, image_tokens: int, reporter: Reporter) -> DataSize:
    settings = request.recipe.data
    location, split = separate_split(settings.train)
    manifest = None if is_local(location) else find_manifest("data", settings.pin, location, settings.revision)
    if manifest and (rows := manifest.facts.get("rows", {}).get(split or "train")):
        facts = manifest.facts
        rows -= 0 if settings.eval else math.ceil(rows * settings.eval_fraction)
        second = 0 if request.kind == "sft" else facts["mean_response_tokens"]
        mean = image_tokens + facts["mean_prompt_tokens"] + facts["mean_response_tokens"] + second
        longest = min(settings.max_length, facts["longest_sequence"]) + second
        return DataSize(min(rows, settings.limit_train or rows), mean, longest)

    with TemporaryDirectory(prefix="scorewright-") as scratch, Cache(Path(scratch), reporter) as cache:
        data = gather_data(SampleReader(request.kind, request.recipe, image_tokens > 0), Path(scratch), cache, reporter)
        refuse_unusable_data(data.staged, None, request.recipe)
        lengths = [_tokens(sample, image_tokens) for sample in read_samples(data.folder / "train.jsonl")]
    if too_long := sum(longer > settings.max_length for _, longer in lengths):
        reporter.note(f"warning: about {too_long:,} of {len(lengths):,} rows look longer than data.max_length.")
    packed = [tokens for tokens, _ in lengths]
    longest = max(tokens * min(1, settings.max_length / longer) for tokens, longer in lengths)
    return DataSize(len(packed), round(fmean(packed)), round(longest))


def _tokens(sample: Sample, image_tokens: int) -> tuple[int, int]:
    """In the packed row, and in its longest sequence."""
    texts = ["".join(turn.text for turn in turns) for turns in (sample.prompt, *sample.responses)]
    shared = os.path.commonprefix(texts[1:])  # noqa: RUF071 - they are texts, not paths
    common, prompt, *responses = (len(text.encode()) / BYTES_PER_TOKEN for text in (shared, *texts))
    start = len(sample.images) * image_tokens + TEMPLATE_TOKENS * max(1, len(sample.prompt)) + prompt
    return round(start + sum(responses) - common * (len(responses) - 1)), round(start + max(responses))
