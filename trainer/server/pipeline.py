"""Takes a request from its body to its scores in steps of bounded size, so that large requests take turns."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from PIL.Image import Image

from core.protocol.job import Serving
from core.protocol.scores import Scored
from core.rows.balancing import fill_in_order
from core.rows.problems import RowProblem
from core.rows.sample import Sample, StoredImage, Turn, Turns, characters
from trainer.encoding.chat import cut, truncated
from trainer.encoding.tokenizer import WINDOW_CHARACTERS
from trainer.models.row_scorer import RowScorer, Tokenized
from trainer.server.admission import Refused
from trainer.server.requests import Parsed
from trainer.server.workers import Part, Share, Workers, parts_of

# Tokenizes a request's row for one model, under the server's rule for rows that are too long.


def tokenize_to_fit(
    member: RowScorer, sample: Sample, places: Sequence[str], load: Callable[[StoredImage], Image], truncates: bool
) -> tuple[Tokenized, list[bool]]:
    """Returns the row, and whether each response was truncated. Refuses a row with a response that cannot be scored."""
    row = member.tokenize(sample, load)
    is_cut = [tokens > member.max_length for tokens in row.unscored.tokens]
    if any(is_cut) and truncates:
        pairs = zip(sample.responses, is_cut, strict=True)
        responses = tuple(_shortened(member, sample, each) if is_long else each for each, is_long in pairs)
        row = member.tokenize(sample.model_copy(update={"responses": responses}), load)
    for place, tokens, reason in zip(places, row.unscored.tokens, row.unscored.reasons, strict=True):
        if tokens > member.max_length:
            advice = (
                "Truncating the response does not make it fit." if truncates else "`serve --too-long truncate` cuts it."
            )
            raise Refused("too_long", f"{place}: {reason} {advice}")
    for place, reason in zip(places, row.unscored.reasons, strict=True):
        if reason:
            raise Refused("bad_row", f"{place}: {reason}")
    return row, is_cut


def _shortened(member: RowScorer, sample: Sample, response: Turns) -> Turns:
    """Truncates as training does. Templated text has its prompt as its first part, which is never cut."""
    is_templated = response[0].role == "templated"

    def whole(turns: Turns) -> Turns:
        return (Turn("templated", (response[0].parts[0], turns[0].text)),) if is_templated else turns

    def fits(turns: Turns) -> bool:
        try:
            tokens = member.pretrained.chat.scored_tokens(sample.prompt, whole(turns), sample.image_sizes)
        except RowProblem:
            return False
        return len(tokens) <= member.max_length

    own = (Turn("templated", response[0].parts[1:]),) if is_templated else response
    # The search would start from the middle of a huge text, so first find a short start of it that is too long.
    size = WINDOW_CHARACTERS
    while size < len(own[-1].text) and fits(cut(own, size)):
        size *= 2
    return whole(truncated(cut(own, size), fits))


Result = TypeVar("Result")

# A step's size is in characters. The rest of the work is counted as the characters that take about as long.
STEP_SIZE, SMALL_STEP_SIZE = 1 << 16, 1 << 14
RESPONSE_SIZE, IMAGE_SIZE, PIXELS_PER_CHARACTER = 256, 1024, 256
SMALL_BODY_BYTES, SMALL_BODY_COMMAS = 1 << 20, 1024
MAX_PIXEL_BYTES = 256 << 20
MAX_THREADS = 8


class Slice(NamedTuple):
    """Consecutive responses of one of a request's rows."""

    row: int
    start: int
    sample: Sample
    size: int


@dataclass
class RowResult:
    by_member: list[Scored]
    is_truncated: list[bool] = field(default_factory=list)


@dataclass
class _Request:
    parsed: Parsed
    share: Share = field(default_factory=Share)
    pixel_bytes: dict[int, int] = field(default_factory=dict)
    done: dict[tuple[int, int], RowResult] = field(default_factory=dict)
    """By each slice's row and start."""


class _Lane:
    """Threads that parse and tokenize, and a limit on the steps whose tokens and pixels are in memory."""

    def __init__(self, threads: int, steps: int) -> None:
        self._threads, self.turn = ThreadPoolExecutor(threads), asyncio.Semaphore(steps)

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._threads.submit(work))


class Pipeline:
    """Large bodies and steps have a lane of their own, so small ones never queue behind them."""

    def __init__(self, serving: Serving, members: Sequence[RowScorer], workers: Workers) -> None:
        self._members, self._workers, self._truncates = members, workers, serving.too_long == "truncate"
        for member in members:
            member.pretrained.chat.tokenizer.limit = member.max_length
        # One step for each replica to score, and one more that is being tokenized meanwhile.
        self._steps_at_once = serving.replicas + 1
        threads, steps = min(MAX_THREADS, self._steps_at_once), serving.max_waiting * serving.replicas
        self._small, self._large = _Lane(threads, steps), _Lane(threads, min(steps, 2 * self._steps_at_once))

    async def parse(self, body: bytes, parse: Callable[[bytes], Parsed]) -> Parsed:
        is_small = len(body) <= SMALL_BODY_BYTES and body.count(b",") <= SMALL_BODY_COMMAS  # commas bound the rows
        return await (self._small if is_small else self._large).run(lambda: parse(body))

    async def score(self, parsed: Parsed) -> list[RowResult]:
        """Returns each row's scores. If it is cancelled or a row is refused, the remaining steps are not computed."""
        request = _Request(parsed)
        slices = [each for row, sample in enumerate(parsed.samples) for each in _slices(row, sample)]
        steps = [[slices[at] for at in step] for step in fill_in_order([each.size for each in slices], STEP_SIZE)]
        remaining = iter(steps)
        tasks = [asyncio.create_task(self._take_steps(request, remaining)) for _ in steps[: self._steps_at_once]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        rows: list[RowResult] = []
        for each in slices:
            found = request.done[each.row, each.start]
            if not each.start:
                rows.append(found)
                continue
            rows[-1].is_truncated += found.is_truncated
            for whole, more in zip(rows[-1].by_member, found.by_member, strict=True):
                whole.scores += more.scores
                whole.reasons += more.reasons
                whole.tokens += more.tokens
        return rows

    async def _take_steps(self, request: _Request, steps: Iterator[list[Slice]]) -> None:
        for step in steps:
            lane = self._small if sum(each.size for each in step) <= SMALL_STEP_SIZE else self._large
            async with lane.turn:
                await self._take_step(request, step, lane)

    async def _take_step(self, request: _Request, step: list[Slice], lane: _Lane) -> None:
        rows, parts, is_truncated = await lane.run(lambda: self._tokenize(request.parsed, step))
        for each, by_member in zip(step, rows, strict=True):
            if by_member[0].pixels:
                request.pixel_bytes[each.row] = sum(image.values.nbytes for image in by_member[0].pixels)
        if sum(request.pixel_bytes.values()) > MAX_PIXEL_BYTES:
            raise Refused("too_large", f"the decoded images exceed {MAX_PIXEL_BYTES >> 20} MiB. Send fewer.")
        scored = await asyncio.wrap_future(self._workers.submit(rows, parts, request.share))
        for each, found, flags in zip(step, scored, is_truncated, strict=True):
            request.done[each.row, each.start] = RowResult(found, flags)

    def _tokenize(
        self, parsed: Parsed, step: list[Slice]
    ) -> tuple[list[list[Tokenized]], list[Part], list[list[bool]]]:
        rows, is_truncated = [], []
        for each in step:
            places = _places(parsed, each)
            fitted = [
                tokenize_to_fit(member, each.sample, places, parsed.load, self._truncates) for member in self._members
            ]
            rows.append([row for row, _ in fitted])
            is_truncated.append([any(flags) for flags in zip(*(flags for _, flags in fitted), strict=True)])
        return rows, parts_of(rows, self._members[0]), is_truncated


def _places(parsed: Parsed, part: Slice) -> list[str]:
    """Names each response of a slice, for an error."""
    if len(parsed.samples[part.row].responses) == 1:
        return [part.sample.place]
    return [f"{part.sample.place}, response {part.start + at + 1}" for at in range(len(part.sample.responses))]


def _slices(row: int, sample: Sample) -> Iterator[Slice]:
    """Yields the row whole, unless its responses are too much for one step."""
    # The prompt is tokenized again for each response, but the images are decoded once.
    prompt = RESPONSE_SIZE + characters(sample.prompt) + IMAGE_SIZE * len(sample.images)
    pixels = sum(width * height for width, height in sample.image_sizes) // PIXELS_PER_CHARACTER
    sizes = [prompt + characters(response) for response in sample.responses]
    # A prompt that fills a step is still shared by several responses, as computing it is the larger cost.
    for group in fill_in_order(sizes, max(STEP_SIZE, 16 * prompt)):
        own = sample.model_copy(update={"responses": sample.responses[group[0] : group[-1] + 1]})
        yield Slice(row, group[0], own, pixels + sum(sizes[at] for at in group))
