"""Samples several responses to each of many prompts, from a policy on this rank's device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from core.base.errors import RunFailed
from core.recipe.schema import Recipe
from core.rows.balancing import fill_in_order, responses_at_once
from trainer.attention.kv_cache import compaction
from trainer.batching.packing import pack_rows
from trainer.models.networks import Distribution, Policy
from trainer.models.pretrained import Pretrained
from trainer.sampling.blocked_weights import blocked_weights
from trainer.sampling.decoding import Decoding, OwnCacheDecoding, SharedDecoding
from trainer.sampling.drawing import NO_TOKEN, Stream, next_tokens, open_stream
from trainer.sampling.sampler import Query, Response, Sampler


@dataclass(frozen=True)
class Vocabulary:
    """What sampling must know of a policy's tokens."""

    image_token: int | None
    stop_tokens: Collection[int]
    response_text: Callable[[list[int], list[int], bool], str]
    """Takes the prompt, the response, and whether that was cut off."""

    @classmethod
    def of(cls, pretrained: Pretrained) -> "Vocabulary":
        return cls(pretrained.chat.image_token_id, pretrained.stop_tokens, pretrained.chat.response_text)


@dataclass
class Draft:
    """A response that is being sampled."""

    stream: Stream
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def goes_on(self) -> bool:
        return not self.has_stopped and len(self.tokens) < self.max_tokens


class PolicySampler(Sampler):
    def __init__(self, policy: Policy, vocabulary: Vocabulary, recipe: Recipe, device: torch.device) -> None:
        self._policy, self._vocabulary, self._device = policy, vocabulary, device
        self._settings, self._compute = recipe.generation, recipe.compute
        self.distribution = Distribution(self._settings.temperature, vocabulary.image_token)

    @torch.no_grad()
    def sample(self, queries: Sequence[Query], on_progress: Callable[[], None]) -> list[list[Response]]:
        found: list[list[Response]] = [[] for _ in queries]
        for batch, width in self._batches(queries):
            for first in range(0, len(queries[0].streams), width):
                part = [replace(queries[at], streams=queries[at].streams[first : first + width]) for at in batch]
                for at, drafts in zip(batch, self._sample_batch(part, on_progress), strict=True):
                    found[at] += [self._finish(queries[at], each) for each in drafts]
        return found

    def _batches(self, queries: Sequence[Query]) -> Iterator[tuple[list[int], int]]:
        """Yields each batch's prompts, and how many responses to each are generated at once.

        Prompts of similar length go together, since the cache gives each the room of the batch's longest.
        """
        waiting = sorted(range(len(queries)), key=lambda index: -len(queries[index].tokens))
        while waiting:
            longest, new_tokens = queries[waiting[0]], max(queries[index].max_new_tokens for index in waiting)
            width = responses_at_once(len(longest.tokens), len(longest.streams), new_tokens, self._compute.cache_tokens)
            room = self._compute.cache_tokens // (len(longest.tokens) + width * new_tokens)
            count = max(1, room) if self._policy.backbone.takes_kv_cache else 1
            yield waiting[:count], width
            waiting = waiting[count:]

    def _sample_batch(self, queries: Sequence[Query], on_progress: Callable[[], None]) -> list[list[Draft]]:
        drafts = [[Draft(open_stream(name), query.max_new_tokens) for name in query.streams] for query in queries]
        decoding, states = self._prefill(queries, on_progress)
        with blocked_weights([*self._policy.backbone.layers.modules(), *self._policy.head.modules()], len(states)):
            self._decode([each for own in drafts for each in own], decoding, states, on_progress)
        return drafts

    def _prefill(self, queries: Sequence[Query], on_progress: Callable[[], None]) -> tuple[Decoding, torch.Tensor]:
        lengths, backbone = [len(query.tokens) for query in queries], self._policy.backbone
        responses, new_tokens = len(queries[0].streams), max(query.max_new_tokens for query in queries)
        if backbone.takes_kv_cache:
            decoding: Decoding = SharedDecoding(backbone, responses, self._device, lengths, new_tokens)
        else:
            decoding = OwnCacheDecoding(backbone, responses, self._device)
        states = []
        for prompts in fill_in_order(lengths, self._compute.max_tokens):
            own = [queries[index] for index in prompts]
            images = [each.pixels() for each in own]
            pack = pack_rows([[each.tokens] for each in own], self._vocabulary.image_token, images)
            states.append(decoding.prefill(prompts, pack.to(self._device)))
            on_progress()
        return decoding, torch.cat(states)

    def _decode(
        self, live: list[Draft], decoding: Decoding, states: torch.Tensor, on_progress: Callable[[], None]
    ) -> None:
        while True:
            self._extend(live, states)
            order = compaction([each.goes_on for each in live])
            on_progress()
            if not order:
                return
            if len(order) < len(live):
                decoding.keep(order)
                live = [live[index] for index in order]
            states = decoding.step([each.tokens[-1] for each in live])

    def _extend(self, drafts: Sequence[Draft], states: torch.Tensor) -> None:
        """Adds a token to each draft. They all have the same length."""
        settings, stops, size = self._settings, self._vocabulary.stop_tokens, self._policy.chunk_tokens
        banned, chosen = stops if len(drafts[0].tokens) < settings.min_new_tokens else (), []
        for start in range(0, len(states), size):
            logits = self._policy.logits(states[start : start + size], self.distribution)
            for token in banned:
                logits[:, token] = -torch.inf
            streams = [each.stream for each in drafts[start : start + size]]
            chosen.append(next_tokens(logits, streams, not settings.temperature, settings.top_p))
        tokens: list[int] = torch.cat(chosen).tolist()
        if NO_TOKEN in tokens:
            raise RunFailed(
                "the policy's logits are not finite.",
                "If it is being trained, lower optimizer.lr. Or look for NaN in its weights.",
                cause="not_finite",
            )
        for draft, token in zip(drafts, tokens, strict=True):
            draft.tokens.append(token)
            draft.has_stopped = token in stops

    def _finish(self, query: Query, draft: Draft) -> Response:
        is_cut_off = not draft.has_stopped
        return Response(
            draft.tokens, self._vocabulary.response_text(query.tokens, draft.tokens, is_cut_off), is_cut_off
        )
