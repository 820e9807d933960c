"""Tokenizes the staged rows, and lists those that cannot be used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy

from core.data.examples import Example
from core.data.prefixes import packed_length
from core.data.problems import Cause, Problem, RowProblem
from core.data.rows import Sample, Turns, read_samples
from core.protocol.job import Job
from core.protocol.preparation import TokenizedSplit
from core.recipe.schema import POLICIES
from trainer.models.chat import Chat
from trainer.models.truncation import truncated

PERCENTILES = (50, 90, 99, 100)


@dataclass
class SplitTokenizer:
    chat: Chat
    job: Job
    max_length: int
    shares_prefix: bool = True
    found: TokenizedSplit = field(default_factory=TokenizedSplit)
    lengths: list[int] = field(default_factory=list)

    def examples(self, staged: Path) -> Iterator[Example]:
        counts = self.found.counts
        for sample in filter(self._is_usable, read_samples(staged)):
            try:
                example = self._example(sample)
            except RowProblem as problem:
                self.found.problems.append(problem.at(sample.file, sample.number))
                continue
            if example:
                length = packed_length(example.sequences, self.shares_prefix)
                counts.used += example.copies
                counts.tokens_computed += length * example.copies
                counts.tokens_in_full_sequences += sum(map(len, example.sequences)) * example.copies
                if name := example.data_set:
                    self.found.used_by_set[name] = self.found.used_by_set.get(name, 0) + example.copies
                if length > counts.longest_row:
                    counts.longest_row, self.found.longest_place = length, sample.place
                if not self.found.first_row:
                    self.found.first_row, tokens = list(map(self._as_text, example.sequences)), example.sequences[0]
                    spans = example.targets[0] if example.targets else ()
                    self.found.first_learned = [self._as_text(tokens[start:end]) for start, end in spans]
                yield from [example] * example.copies
        if self.lengths:
            lengths = numpy.percentile(self.lengths, PERCENTILES, method="lower").tolist()
            self.found.length_percentiles = dict(zip(PERCENTILES, lengths, strict=True))

    def _is_usable(self, sample: Sample) -> bool:
        """Whether the row passes the harness's checks, which have already reported ties and identical responses."""
        is_ranked = sample.labels.ranks[-1] > 0 or self.job.recipe.loss.ties == "train"
        return self.job.kind == "sft" or sample.is_unpaired or (is_ranked and len(set(sample.responses)) > 1)

    def _example(self, sample: Sample) -> Example | None:
        responses = list(sample.responses)
        sequences = [self._tokens(sample, response) for response in responses]
        longest = max(map(len, sequences))
        self.lengths.append(longest)
        truncates = longest > self.max_length and self.job.recipe.data.too_long == "truncate"
        if truncates:
            responses = [self._truncated(sample, response) for response in responses]
            sequences = [self._tokens(sample, response) for response in responses]
        if max(map(len, sequences)) > self.max_length:
            self._report(
                sample, "too_long", f"{longest:,} tokens, over the limit of {self.max_length:,}{self._whose_limit}."
            )
            return None
        if len(sequences) > 1 and all(each == sequences[0] for each in sequences):
            self._report(
                sample, "identical", f"the responses are identical once {'truncated' if truncates else 'tokenized'}."
            )
            return None
        labels, targets = sample.labels, []
        if not self._is_scored:
            targets = [
                self.chat.targets(sample.prompt, response, sample.image_sizes, tokens)
                for response, tokens in zip(responses, sequences, strict=True)
            ]
            if not all(targets):
                raise RowProblem(None, "a response has no tokens to train on.")
            counts = tuple(sum(end - start for start, end in spans) for spans in targets)
            labels = labels.model_copy(update={"target_tokens": counts})
        self.found.counts.truncated += truncates
        for response in responses:
            if lost := self.chat.dropped_text(sample.prompt, response, sample.image_sizes, self._is_scored):
                self._report(sample, "dropped_text", f"the model's chat template drops {lost}.")
                break
        return Example.of(sample, labels=labels, sequences=sequences, targets=targets)

    @property
    def _is_scored(self) -> bool:
        return self.job.kind not in POLICIES

    @property
    def _whose_limit(self) -> str:
        return " (the model's context length)" if self.max_length < self.job.recipe.data.max_length else ""

    def _report(self, sample: Sample, cause: Cause, message: str) -> None:
        self.found.problems.append(Problem(file=sample.file, row=sample.number, message=message, cause=cause))

    def _truncated(self, sample: Sample, response: Turns) -> Turns:
        """Truncates the response's text to fit, keeping the images, the prompt and the closing tokens."""
        return truncated(response, lambda turns: len(self._tokens(sample, turns)) <= self.max_length)

    def _tokens(self, sample: Sample, response: Turns) -> list[int]:
        if self._is_scored:
            return self.chat.scored_tokens(sample.prompt, response, sample.image_sizes)
        return self.chat.tokens((*sample.prompt, *response), sample.image_sizes)

    def _as_text(self, tokens: list[int]) -> str:
        text, image = self.chat.tokenizer.decode(tokens), self.chat.image_token_id
        if image is None:
            return text
        name = self.chat.tokenizer.decode([image])
        return re.sub(f"({re.escape(name)} ?){{2,}}", lambda run: f"{name}x{run[0].count(name)}", text)
