"""Works out the number and lengths of a run's rows: from the data's pin, from their bytes, or from their tokens."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Literal

from core.architectures.shape import Shape
from core.data.examples import Examples
from core.data.prefixes import shared_prefix_length
from core.data.reader import SampleReader
from core.data.rows import Sample, read_samples
from core.protocol.rehearsal import RowSize
from core.recipe.schema import REINFORCED
from core.recipe.sources import is_local, separate_split
from harness.console.reporter import Reporter
from harness.data.staging import gather_data
from harness.data.tokenization import Prepared
from harness.data.usable_rows import refuse_unusable_data
from harness.estimates.needs import Workload
from harness.host.cache import Cache
from harness.host.pins import find_manifest
from harness.launch.request import Request

BYTES_PER_TOKEN = 4
TEMPLATE_TOKENS = 10
NO_RESPONSE = (1,)
"""The suffixes of a row that is only a prompt."""
LONGEST_PROMPT_FACTOR = 10


@dataclass(frozen=True)
class DataSize:
    basis: Literal["pin", "bytes", "tokens"]
    rows: int
    """Unless the basis is tokens, this includes rows that training will drop as too long."""
    workload: Workload
    row: Callable[[int], RowSize]
    """Returns the size of the row at an index. A pin records only averages, so there every row has the mean size."""
    lengths: Sequence[int] = ()
    costs: Sequence[int] = ()


def size_from_pin(request: Request, shape: Shape) -> DataSize | None:
    settings = request.recipe.data
    if settings.mix or settings.where or settings.weight != 1:  # the pin's counts are not the run's
        return None
    location, split = separate_split(settings.train)
    manifest = None if is_local(location) else find_manifest("data", settings.pin, location, settings.revision)
    if not manifest or not (rows := manifest.facts.get("rows", {}).get(split or "train")):
        return None
    facts = manifest.facts
    rows -= 0 if settings.eval else math.ceil(rows * settings.eval_fraction)
    responses = (facts["mean_response_tokens"],) * (1 if request.kind == "sft" else 2)
    responses = NO_RESPONSE if request.kind in REINFORCED else responses
    # A pin does not know its images' sizes. Rows whose image takes over half their length are assumed to be rare.
    image_tokens = min(shape.image_tokens, settings.max_length // 2) if shape.pixels_per_token else shape.image_tokens
    prefix = image_tokens + facts["mean_prompt_tokens"]
    mean = RowSize(prefix=prefix, suffixes=responses, predicted=responses, image_tokens=image_tokens)
    # The pin's longest sequence was measured with LLaVA's 576 tokens for an image.
    sequence = min(settings.max_length, facts["longest_sequence"] + max(0, image_tokens - 576))
    if (
        request.kind in REINFORCED
    ):  # the pin does not know the longest prompt, and the longest sequence is mostly response
        sequence = min(settings.max_length, image_tokens + LONGEST_PROMPT_FACTOR * facts["mean_prompt_tokens"])
    longest = sequence + sum(responses[1:]) if shape.shares_prefix else sequence * len(responses)
    mean = _as_computed(mean, shape)
    workload = Workload(longest, mean.tokens, _repeated_share([mean]))
    return DataSize("pin", min(rows, settings.limit_train or rows), workload, lambda _: mean)


def size_from_bytes(request: Request, shape: Shape, reporter: Reporter) -> DataSize:
    max_length = request.recipe.data.max_length
    with TemporaryDirectory(prefix="scorewright-") as scratch, Cache(Path(scratch), reporter) as cache:
        data = gather_data(
            SampleReader(request.kind, request.recipe, shape.image_tokens > 0), Path(scratch), cache, reporter
        )
        refuse_unusable_data(data.staged, None, request.recipe)
        samples = read_samples(data.folder / "train.jsonl")
        guessed = [size for sample in samples for size in [_guess_size(sample, shape)] * sample.copies]
    if too_long := sum(row.prefix + max(row.suffixes) > max_length for row in guessed):
        reporter.note(f"warning: about {too_long:,} of {len(guessed):,} rows look longer than data.max_length.")
    rows = [_as_computed(_capped(row, max_length), shape) for row in guessed]
    lengths = [row.tokens for row in rows]
    workload = Workload(max(lengths), fmean(lengths), _repeated_share(rows))
    return DataSize("bytes", len(rows), workload, rows.__getitem__, lengths, lengths)


def size_from_tokens(prepared: Prepared, shape: Shape) -> DataSize:
    examples, image_token = Examples(prepared.folder / "train.arrow"), prepared.preparation.image_token_id

    def row(index: int) -> RowSize:
        example = examples[index]
        prefix, first = shared_prefix_length(example.sequences), example.sequences[0]
        size = RowSize(
            prefix=prefix,
            suffixes=tuple(len(sequence) - prefix for sequence in example.sequences),
            predicted=example.labels.target_tokens,
            image_tokens=0 if image_token is None else first.count(image_token),
        )
        return _as_computed(size, shape)

    workload = Workload.of_preparation(prepared.preparation)
    return DataSize("tokens", len(examples), workload, row, examples.packed_lengths, examples.costs)


def _as_computed(row: RowSize, shape: Shape) -> RowSize:
    return row if shape.shares_prefix else row.unshared()


def _repeated_share(rows: list[RowSize]) -> float:
    return sum(row.prefix * (len(row.suffixes) - 1) for row in rows) / sum(row.tokens for row in rows)


def _guess_size(sample: Sample, shape: Shape) -> RowSize:
    texts = [
        "".join(turn.text + turn.details for turn in turns) for turns in (sample.prompt, *(sample.responses or [()]))
    ]
    shared = os.path.commonprefix(texts[1:])  # noqa: RUF071 - they are texts, not paths
    common, prompt, *responses = (round(len(text.encode()) / BYTES_PER_TOKEN) for text in (shared, *texts))
    images = sum(
        min(shape.image_tokens, math.ceil(width * height / shape.pixels_per_token))
        if shape.pixels_per_token
        else shape.image_tokens
        for width, height in sample.image_sizes
    )
    return RowSize(
        prefix=images + TEMPLATE_TOKENS * max(1, len(sample.prompt)) + prompt + common,
        suffixes=tuple(max(1, each - common) for each in responses),
        predicted=tuple(max(1, each) for each in responses),
        image_tokens=images,
    )


def _capped(row: RowSize, max_length: int) -> RowSize:
    """Scales a row that looks too long down to `max_length`. It is not dropped, because the guess can be too high."""
    longest = row.prefix + max(row.suffixes)
    return row if longest <= max_length else row.scaled_to(row.tokens * max_length // longest)
