"""Tokenises the staged rows, and drops and counts those that cannot be used. It takes no GPU."""

import platform
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import TemplateError

from trainer.backbones.family import Family, open_family
from trainer.backbones.tiny import build_tiny_llava
from trainer.compat import tame_deepspeed
from trainer.data.examples import Example, packed_length, write_examples
from trainer.data.pairs import Pair, read_pairs
from trainer.errors import BadInput, listing
from trainer.hashing import sha256_of_listing
from trainer.job import SPLITS, Job, Preparation, Split, TokenCounts
from trainer.recipe.schema import DataSection
from trainer.run_folder import RunFolder
from trainer.versions import installed_versions

MOST_DROPPED_UNASKED = 0.1


def prepare(job: Job, run: RunFolder, inputs: Path, lock: Path) -> None:
    tame_deepspeed("cpu")
    model = inputs / "model"
    if job.builds_model:
        model = run.built_model
        build_tiny_llava(model)
    family = open_family(model, job.recipe.model)
    max_length = min(job.recipe.data.max_length, family.context_length)
    run.tokens.mkdir()
    counts = {}
    for split in SPLITS:
        tokenising = Tokenising(family, job.recipe.data, max_length)
        write_examples(run.tokens / f"{split}.arrow", tokenising.examples(inputs / "data" / f"{split}.jsonl"))
        counts[split] = tokenising.checked_counts(split)
    packages = sha256_of_listing(installed_versions(lock))
    Preparation(python=platform.python_version(), packages_sha256=packages, max_length=max_length, splits=counts).write(
        run.preparation
    )


@dataclass
class Tokenising:
    family: Family
    settings: DataSection
    max_length: int
    counts: TokenCounts = field(default_factory=TokenCounts)
    dropped: Counter[str] = field(default_factory=Counter)
    too_long: list[str] = field(default_factory=list)

    def examples(self, staged: Path) -> Iterator[Example]:
        for pair in read_pairs(staged):
            if sequences := self._usable_sequences(pair):
                length = packed_length(sequences)
                self.counts.used += 1
                self.counts.tokens_computed += length
                self.counts.tokens_in_full_sequences += sum(map(len, sequences))
                self.counts.longest_row = max(self.counts.longest_row, length)
                yield Example(
                    file=pair.file, number=pair.number, images=pair.images, labels=pair.labels, sequences=sequences
                )

    def checked_counts(self, split: Split) -> TokenCounts:
        total = self.counts.used + self.dropped.total()
        limit = f"the limit of {self.max_length:,} tokens"
        if self.max_length < self.settings.max_length:
            limit += " (the model's context)"
        choices = "Raise data.max_length, or set data.too_long to drop or truncate."
        if self.too_long and self.settings.too_long == "error":
            raise BadInput(f"these rows are over {limit}:\n{listing(self.too_long)}", choices)
        reasons = f"{self.dropped['too_long']:,} over {limit}, {self.dropped['identical']:,} with identical responses"
        if self.counts.used == 0 and (total or split == "train"):
            raise BadInput(f"data.{split} has no usable rows: {reasons}.", "Check the data and data.max_length.")
        if self.settings.too_long is None and self.dropped.total() > MOST_DROPPED_UNASKED * total:
            raise BadInput(
                f"{self.dropped.total():,} of the {total:,} {split} rows would be dropped: {reasons}.",
                choices if self.too_long else "Set data.too_long=drop to accept the loss.",
            )
        return self.counts.model_copy(update={"dropped": dict(self.dropped)})

    def _usable_sequences(self, pair: Pair) -> list[list[int]] | None:
        sequences = [self._tokens(pair, response) for response in pair.responses]
        longest = max(map(len, sequences))
        is_cut = longest > self.max_length and self.settings.too_long == "truncate"
        if is_cut:
            sequences = [self._truncated(pair, response) for response in pair.responses]
        if max(map(len, sequences)) > self.max_length:
            self.too_long.append(f"{pair.place}: {longest:,} tokens.")
            self.dropped["too_long"] += 1
        elif sequences[0] == sequences[1]:
            self.dropped["identical"] += 1
        else:
            self.counts.truncated += is_cut
            return sequences
        return None

    def _truncated(self, pair: Pair, response: str) -> list[int]:
        """Cuts the response's text, so that the picture, the prompt and the closing tokens all stay."""
        if len(whole := self._tokens(pair, response)) <= self.max_length:
            return whole
        fits, too_many = 0, len(response)
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            if len(self._tokens(pair, response[:middle])) <= self.max_length:
                fits = middle
            else:
                too_many = middle
        return self._tokens(pair, response[:fits])

    def _tokens(self, pair: Pair, response: str) -> list[int]:
        try:
            return self.family.tokens(pair.prompt, response, [(image.width, image.height) for image in pair.images])
        except TemplateError as error:
            raise BadInput(f"{pair.place}: the model's chat template fails on it: {error}") from error
