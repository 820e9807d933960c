"""Tokenizes the prompts of an RL run, and checks before any GPU is taken that its scorers can read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from core.data.examples import Example
from core.data.problems import RowProblem
from core.data.rows import Sample, Turn
from core.protocol.job import Job, scorer_folder
from core.recipe.rl_sections import Role
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.prepare.tokenization import SplitTokenizer

SHORTEST_RESPONSE = Turn("assistant", ("a",))
PROBE_SIZES = ((48, 32), (900, 1400))


def open_scorers(job: Job, inputs: Path) -> dict[Role, list[Pretrained]]:
    """Opens those that are trained against. A gold model is only watched, so it decides nothing about the rows."""
    return {
        role: [
            open_pretrained(inputs / scorer_folder(role, index), job.settings_of(member), member.computation)
            for index, member in enumerate(signal.members)
        ]
        for role, signal in job.signals.items()
        if role != "gold"
    }


@dataclass(kw_only=True)
class PromptTokenizer(SplitTokenizer):
    scorers: Sequence[Pretrained]

    def _is_usable(self, sample: Sample) -> bool:
        return True

    def _example(self, sample: Sample) -> Example | None:
        tokens, new = (
            self.chat.prompt_tokens(sample.prompt, sample.image_sizes),
            self.job.recipe.generation.max_new_tokens,
        )
        self.lengths.append(len(tokens))
        if len(tokens) + new > self.max_length:
            sizes = f"{len(tokens):,} tokens and generation.max_new_tokens={new:,}"
            self._report(sample, "too_long", f"{sizes} are over the limit of {self.max_length:,}{self._whose_limit}.")
            return None
        for scorer in self.scorers:
            name = scorer.settings.source
            try:
                length = len(scorer.chat.tokens((*sample.prompt, SHORTEST_RESPONSE), sample.image_sizes))
            except RowProblem as problem:
                raise RowProblem(None, f"{name} cannot score it: {problem}") from problem
            if length > scorer.context_length:
                self._report(
                    sample, "too_long", f"{length:,} tokens for {name}, which reads {scorer.context_length:,}."
                )
                return None
        return Example.of(sample, sequences=[tokens], prompt=sample.prompt)


def why_new_critic(policy: Pretrained, scorer: Pretrained, longest: int) -> str | None:
    """Returns why a scorer cannot read the policy's own tokens and pixels, or None if it can."""
    if not scorer.computation.is_causal:
        return "it is an encoder"
    has_same_tokens = policy.chat.tokenizer.vocabulary.items() <= scorer.chat.tokenizer.vocabulary.items()
    if not has_same_tokens or scorer.chat.embedding_rows < policy.chat.embedding_rows:
        return "it has another vocabulary"
    if scorer.context_length < longest:
        return f"it reads only {scorer.context_length:,} tokens"
    if policy.images and scorer.images:
        for size in PROBE_SIZES:
            image = Image.linear_gradient("L").resize(size).convert("RGB")
            ours, theirs = (
                (each.placeholder(*size), each.pixels(image).values) for each in (policy.images, scorer.images)
            )
            if ours[0] != theirs[0] or not ours[1].equal(theirs[1]):
                return "it prepares images in another way"
    return None
