"""The part of RL that needs no gradient: it samples responses, scores them and measures their log-probabilities."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from core.protocol.calls import Moment
from core.recipe.rl_sections import Part
from trainer.algorithms.probing import Prober
from trainer.algorithms.rl_factory import RlFactory
from trainer.algorithms.rollout import Group, GroupSummary, Pass, passes_of
from trainer.algorithms.rollout_sample import Quoted
from trainer.algorithms.rollout_scorer import Progress
from trainer.batching.batches import Prompt, PromptBatch
from trainer.models.networks import Policy
from trainer.sampling.sampler import Query, stream_names


class Actor:
    def __init__(self, factory: RlFactory) -> None:
        self._recipe, self._device = factory.recipe, factory.device
        self.model = factory.policy()
        self._image_token, self._shares_prefix = factory.image_token, factory.shares_prefix
        self.policy = self.model.network.eval()  # dropout would make the ratio differ from 1 before any update
        with self.policy.holder.whole():  # the sampler tries its kernels on it
            self.sampler = factory.sampler(self.policy)
        self.reference = factory.reference(self.model) if self._recipe.rl.reference else None
        self.scorer = factory.rollout_scorer()
        self.parts = list(map(self._recipe.part, self.scorer.members))
        self.prober: Prober | None = None
        """Set until the first rollout has been probed."""

    @contextmanager
    def rolling_out(
        self,
        batch: PromptBatch,
        prompts: Sequence[Prompt],
        responses: int,
        parts: Sequence[Part],
        moment: Moment,
        on_progress: Progress,
    ) -> Iterator[list[Group]]:
        """Samples and scores. The outside signals work while the context lasts, so the scores come at its end."""
        with ThreadPoolExecutor(1) as pool:
            prepared = self.scorer.prepare(parts, prompts, batch.load_image, pool)
            groups = self._sample(prompts, batch.step, responses, on_progress)
            if self.prober:
                self.prober.keep(batch, groups, prepared)
            with self.scorer.scoring(parts, groups, prepared, moment, on_progress):
                yield groups

    def evaluate(
        self, batch: PromptBatch, prompts: Sequence[Prompt], moment: Moment, on_progress: Progress
    ) -> tuple[list[GroupSummary], list[Quoted]]:
        """Rolls out one response to each prompt, and keeps its text, its entropy and its KL."""
        with self.rolling_out(batch, prompts, 1, self.parts, moment, on_progress) as groups:
            passes = self.passes(groups, {prompt.row: index for index, prompt in enumerate(prompts)})
            self.measure(passes, True, on_progress)
            for each in passes:
                sums = (each.sums(it).tolist() for it in (each.token_kl(), each.by_token["entropy"].double()))
                for place, kl, entropy in zip(each.places[0], *sums, strict=True):
                    groups[place].summary.kl, groups[place].summary.entropy = [kl] if self.reference else [], [entropy]
        return [group.summary for group in groups], list(map(Quoted.of, groups))

    def passes(self, groups: Sequence[Group], place_of: Mapping[int, int]) -> list[Pass]:
        return passes_of(groups, place_of, self._image_token, self._shares_prefix, self._recipe.compute)

    def log_probs(self, each: Pass, policy: Policy | None = None) -> torch.Tensor:
        """The policy's first pass over these tokens also records the old log-probabilities, and the entropies."""
        is_first = policy is None and "old" not in each.by_token
        outputs = (policy or self.policy)(each.pack.to(self._device), self.sampler.distribution, is_first)
        log_probs: torch.Tensor = outputs.token_log_probs
        if is_first:
            each.by_token["old"], each.by_token["entropy"] = torch.stack([log_probs.detach(), outputs.entropies]).cpu()
        return log_probs

    @torch.no_grad()
    def measure(self, passes: Sequence[Pass], with_old: bool, on_progress: Progress) -> None:
        """Records the reference's log-probabilities, and perhaps the policy's, by the forward pass that training uses.

        Those of generation would not do: a cached step and a packed pass round differently.
        """
        if with_old:
            for each in passes:
                self.log_probs(each)
                on_progress()
        if self.reference:
            with self.reference() as reference:
                for each in passes:
                    each.by_token["reference"] = self.log_probs(each, reference).cpu()
                    on_progress()

    def _sample(self, prompts: Sequence[Prompt], step: int, responses: int, on_progress: Progress) -> list[Group]:
        seed, limit = self._recipe.train.seed, self._recipe.generation.max_new_tokens
        queries = [
            Query(each.tokens, partial(tuple, each.pixels), stream_names(seed, step, each.row, responses), limit)
            for each in prompts
        ]
        answered = zip(prompts, self.sampler.sample(queries, on_progress), strict=True)
        return [Group(prompt, own, GroupSummary.of(prompt.row, own)) for prompt, own in answered]
