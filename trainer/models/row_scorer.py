"""A loaded scorer, which tokenizes and packs rows the same way as training does."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from core.base.errors import RunFailed
from core.protocol.job import Member, RankJob, Scoring
from core.protocol.scores import Scored
from core.recipe.schema import Recipe
from core.rows.balancing import fill_in_order, packed_length, shared_prefix_length, split_responses
from core.rows.images import ImageProblem
from core.rows.problems import RowProblem
from core.rows.sample import Sample, StoredImage, Turns, exchange
from core.stored.export import METADATA_FILE, ExportMetadata
from trainer.batching.packing import Pack, pack_rows
from trainer.batching.pixels import ImagePixels
from trainer.encoding.reading import tokens_read
from trainer.encoding.tokenizer import FarTooLong
from trainer.models.factory import frozen_scorer
from trainer.models.networks import Network
from trainer.models.pretrained import open_pretrained
from trainer.models.probes import check_probes, framed_as_trained
from trainer.runtime.ranks import Ranks


@dataclass(frozen=True)
class Tokenized:
    place: str
    sequences: dict[int, list[int]]
    """The token ids of each response that can be scored, by the response's index."""
    pixels: list[ImagePixels]
    unscored: Scored
    """The row's result before scoring: token counts, and the reasons why any response cannot be scored."""


class RowScorer:
    """A subclass may run another network, and give further outputs beside the score."""

    network: Any

    def __init__(
        self,
        job: RankJob,
        scoring: Scoring,
        members: Mapping[str, Member],
        folder: Path,
        device: torch.device,
        note: Callable[[str], None],
        sharded_over: Ranks | None = None,
    ) -> None:
        """`members` are those that the model scores for, by name."""
        member, precision = next(iter(members.values())), job.recipe.train.precision
        name, settings = member.name, job.settings_of(member)
        self._members, self._first, self._others = members, member, list[str]()
        self._name, self._device, self._bits = name, device, scoring.bits
        with job.guard(folder.parent, folder.name):
            self.pretrained = as_exported = open_pretrained(folder, settings, member.computation)
            if settings.template_date or settings.template_args:  # the probes have the export's own
                as_exported = open_pretrained(
                    folder, settings.model_copy(update={"template_date": None, "template_args": {}}), member.computation
                )
            self.network = self._load(job.recipe, sharded_over)
            has_probes = member.form == "scorer" and (folder / METADATA_FILE).exists()
            metadata = ExportMetadata.read(folder / METADATA_FILE) if has_probes else None
        self._max_tokens, self._shares_prefix = job.recipe.compute.max_tokens, self.pretrained.computation.shares_prefix
        self._shares_across_rows = self._shares_prefix and job.recipe.compute.share_across_rows
        self.max_length = min(scoring.max_length or self.pretrained.context_length, self.pretrained.context_length)
        with suppress(RowProblem):  # refuses a tokenizer that does not fit the model, before any row arrives
            self.pretrained.chat.tokens(exchange("a", "b"))
        if date := self.pretrained.chat.date:
            note(f"The chat template of {name} writes the date, as {date}. model.template_date changes it.")
        if metadata:
            self.pretrained, as_exported = (
                framed_as_trained(each, metadata) for each in (self.pretrained, as_exported)
            )
        if metadata and settings.max_image_tokens:  # the cap may change the probe's image
            metadata.probes = [probe for probe in metadata.probes if not probe.has_image]
        if metadata and scoring.checks_probes:
            check_probes(as_exported, self.network, metadata, name, None if scoring.bits else precision)

    def _load(self, recipe: Recipe, sharded_over: Ranks | None) -> Network:
        """Also names any further outputs, in `_others`."""
        return frozen_scorer(self.pretrained, recipe, self._bits, self._device, sharded_over)

    def _outputs(self, pack: Pack) -> torch.Tensor:
        """Returns (sequences, outputs). The first output is the score, and the others become extras."""
        scores: torch.Tensor = self.network(pack).scores
        return scores[:, None]

    def tokens(self, sample: Sample, response: Turns) -> list[int]:
        return tokens_read(self._first, self.pretrained.chat, sample, response)

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def by_member(self, scored: Scored) -> dict[str, Scored]:
        return dict.fromkeys(self._members, scored)

    def pixels(self, sample: Sample, load: Callable[[StoredImage], Image]) -> list[ImagePixels]:
        """Processes one image at a time, so that only one is ever in memory at full size."""
        images = () if self._first.reads_response_alone else sample.images
        return [each for image in images for each in self.pretrained.pixels([load(image)])]

    def tokenize(self, sample: Sample, get_pixels: Callable[[], list[ImagePixels]]) -> Tokenized:
        count = len(sample.responses)
        sequences, unscored = {}, Scored.blank(count)
        unscored.extras = {name: [None] * count for name in self._others}
        for index, response in enumerate(sample.responses):
            try:
                tokens = self.tokens(sample, response)
                unscored.tokens[index] = len(tokens)
                if len(tokens) > self.max_length:
                    raise RowProblem(
                        None,
                        f"too long: {len(tokens):,} tokens, over the limit of {self.max_length:,}.",
                        fault="too_long",
                    )
                sequences[index] = tokens
            except FarTooLong as problem:
                unscored.tokens[index], unscored.reasons[index] = problem.at_least, str(problem)
            except RowProblem as problem:
                unscored.reasons[index] = str(problem)
        try:
            pixels = get_pixels() if sequences else []
        except ImageProblem as problem:
            return Tokenized(sample.place, {}, [], unscored.model_copy(update={"reasons": [str(problem)] * count}))
        return Tokenized(sample.place, sequences, pixels, unscored)

    @torch.no_grad()
    def score(self, rows: Sequence[Tokenized], on_progress: Callable[[], None] = lambda: None) -> list[Scored]:
        results = [row.unscored.model_copy(deep=True) for row in rows]
        pieces = [(index, part) for index, row in enumerate(rows) for part in self.parts(row.sequences)]
        sequences = [[rows[index].sequences[position] for position in part] for index, part in pieces]
        # 8-bit matmuls pick outlier features over a whole pack, so rows are scored alone to keep them independent.
        for batch in fill_in_order(
            [packed_length(each, self._shares_prefix) for each in sequences], 0 if self._bits == 8 else self._max_tokens
        ):
            own = [pieces[piece] for piece in batch]
            scores = self._scores([sequences[piece] for piece in batch], [rows[index].pixels for index, _ in own])
            places = [(index, position) for index, part in own for position in part]
            if faulty := [at for at, each in zip(places, scores, strict=True) if not math.isfinite(sum(each))]:
                raise self._failure(rows, faulty)
            for (index, position), outputs in zip(places, scores, strict=True):
                result = results[index]
                for column, value in zip([result.scores, *result.extras.values()], outputs, strict=True):
                    column[position] = value
            on_progress()
        return results

    def _scores(self, sequences: list[list[list[int]]], images: list[list[ImagePixels]]) -> list[list[float]]:
        pack = pack_rows(sequences, self.pretrained.chat.image_token_id, images, across_rows=self._shares_across_rows)
        return list(self.network.holder.run(lambda: self._outputs(pack.to(self._device))).tolist())

    def _failure(self, rows: Sequence[Tokenized], places: list[tuple[int, int]]) -> RunFailed:
        """Names the first row whose score is not finite by itself, since a NaN can spread to others in its pack."""
        suspects = ((rows[index], rows[index].sequences[position]) for index, position in places)
        guilty = (row for row, tokens in suspects if not math.isfinite(sum(self._scores([[tokens]], [row.pixels])[0])))
        return RunFailed(
            f"{self._name} gave a score that is not finite, for {next(guilty, rows[places[0][0]]).place}.",
            "Its weights may hold NaN or infinity, or it overflows in this precision. Fetch it again, or try fp32.",
            cause="score_not_finite",
        )

    def parts(self, sequences: dict[int, list[int]]) -> Iterator[list[int]]:
        """Splits a row's responses into groups that fit a micro-batch. Each group recomputes the shared prefix."""
        if sequences:
            positions, prefix = list(sequences), shared_prefix_length(list(sequences.values())) * self._shares_prefix
            suffixes = [len(each) - prefix for each in sequences.values()]
            for part in split_responses(prefix, suffixes, self._max_tokens):
                yield [positions[index] for index in part]
