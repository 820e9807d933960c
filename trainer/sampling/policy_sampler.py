"""Samples several responses to each of many prompts, from a policy on this rank's device.

Reference: models > Kernels > Decoding

In RL, the receipt records each rank's `decoding` as one of these:

- `graph`, on a GPU in bf16: `flash`, with each step replayed as a CUDA graph. Every graph must first give the bits of
  the step itself, on new tokens. If it does not, or the model reads values from the GPU as some routers do, the rank
  warns and goes on with `flash`, which changes no bit.
- `flash`: two calls of the flash kernel for each layer, one for the prompts' keys and one for the responses'. As a rank
  starts, it must match `dense` to 2% and give the same bits twice. If not, the rank warns and uses `dense`.
- `dense`, anywhere: batched products, for only the responses that are unfinished. A GPU also uses it in fp32, with
  `compute.kernels=plain`, and for a model with a soft cap or a head size that the kernel lacks.
- `own`, for a model that cannot share a prefix: its own cache, with one prompt at a time.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from core.base.errors import RunFailed
from core.protocol.findings import DecodingKernel
from core.recipe.schema import Recipe
from trainer.attention.dense_cache import DenseCache
from trainer.attention.flash_cache import FlashCache, FlashProbe, flash_fault
from trainer.attention.kv_cache import CacheSize
from trainer.batching.packing import newest_tokens, pack_rows, send
from trainer.engine.holding import OUTER
from trainer.models.networks import Distribution, Policy
from trainer.models.pretrained import Pretrained
from trainer.sampling.decoding import Decoding, OwnCacheDecoding, SharedDecoding
from trainer.sampling.decoding_weights import DecodingWeights
from trainer.sampling.drawing import NO_TOKEN, next_tokens, open_stream
from trainer.sampling.sampler import Query, Response, Sampler
from trainer.sampling.seating import Draft, Queue, Round, rounds_of

Progress = Callable[[], None]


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


class PolicySampler(Sampler):
    def __init__(
        self,
        policy: Policy,
        vocabulary: Vocabulary,
        recipe: Recipe,
        device: torch.device,
        note: Callable[[str], None] = lambda _: None,
        with_log_probs: bool = False,
    ) -> None:
        """`note` is told why, if a faster way to decode is passed over."""
        self._policy, self._vocabulary, self._device, self._note = policy, vocabulary, device, note
        self._settings, self._compute, self._with_log_probs = recipe.generation, recipe.compute, with_log_probs
        self.distribution = Distribution(self._settings.temperature, vocabulary.image_token)
        self.decoding = self._choose_decoding()

    @torch.no_grad()
    def sample(self, queries: Sequence[Query], on_progress: Progress) -> list[list[Response]]:
        drafts = [[Draft(open_stream(name), query.max_new_tokens) for name in query.streams] for query in queries]
        if rounds := list(rounds_of(queries, drafts, self._compute.max_cache_tokens, self.decoding != "own")):
            seats = max(each.size.seats for each in rounds)
            weights = DecodingWeights(self._policy, seats, merges=self._compute.merge_lora is True)
            for each in rounds:
                self._sample_round(each, weights, on_progress)
        return [[self._finish(query, each) for each in own] for query, own in zip(queries, drafts, strict=True)]

    @torch.no_grad()
    def _choose_decoding(self) -> DecodingKernel:
        backbone = self._policy.backbone
        if not backbone.takes_kv_cache:
            return "own"
        if backbone.kernel != "varlen":
            return "dense"
        probe, zero = FlashProbe(self._device), torch.zeros(1, dtype=torch.long, device=self._device)
        self._policy.holder.run(lambda: backbone.with_kv_cache(newest_tokens(zero, zero), probe))
        if not probe.takes_all:
            return "dense"
        if self._device.type == "meta":  # it has no values to check
            return "flash"
        if fault := flash_fault(self._device):
            self._note(f"warning: sampling uses dense attention, as the flash kernel failed its check: {fault}")
            return "dense"
        return "graph" if self._policy.holder.is_whole else "flash"

    def _give_up_graphs(self, fault: str) -> None:
        self.decoding = "flash"
        self._note(f"warning: sampling launches each kernel by itself, as a CUDA graph failed its check: {fault}")

    def _start_decoding(self, size: CacheSize) -> Decoding:
        backbone, device = self._policy.backbone, self._device
        if self.decoding == "own":
            return OwnCacheDecoding(backbone, device)
        cache = (DenseCache if self.decoding == "dense" else FlashCache)(size, device)
        on_graph_fault = self._give_up_graphs if self.decoding == "graph" else None
        return SharedDecoding(backbone, cache, device, on_graph_fault, not self._policy.holder.is_whole)

    def _sample_round(self, round: Round, weights: DecodingWeights, on_progress: Progress) -> None:
        decoding, holder = self._start_decoding(round.size), self._policy.holder
        queue = Queue(round, decoding, partial(self._prefill, decoding, on_progress), self._compute.max_tokens)
        live: list[Draft] = []
        while live or queue:
            states = []
            if live:
                positions = [each.prompt_position + len(each.tokens) for each in live]
                with weights.in_use():
                    states.append(holder.run(partial(decoding.step, [each.tokens[-1] for each in live], positions)))
            if seated := queue.seat(round.size.seats - len(live)):
                live += [draft for draft, _ in seated]
                states.append(torch.stack([state for _, state in seated]))
            with weights.in_use(), holder.holding(OUTER):
                self._extend(live, torch.cat(states) if len(states) > 1 else states[0])
            on_progress()
            if not all(goes_on := [each.goes_on for each in live]):
                live = [live[index] for index in decoding.keep(goes_on)]

    def _prefill(
        self, decoding: Decoding, on_progress: Progress, queries: Sequence[Query], responses: int
    ) -> tuple[torch.Tensor, list[int]]:
        rows, images = [[each.tokens] for each in queries], [each.pixels() for each in queries]
        pack = pack_rows(rows, self._vocabulary.image_token, images, across_rows=self._compute.share_across_rows)
        states = self._policy.holder.run(partial(decoding.prefill, pack.to(self._device), responses))
        on_progress()
        return states, self._policy.backbone.last_positions(pack).tolist()

    def _extend(self, drafts: Sequence[Draft], states: torch.Tensor) -> None:
        """Adds a token to each draft. This is where the host waits for the device."""
        size = self._policy.chunk_tokens
        chunks = [self._draw(drafts[at : at + size], states[at : at + size]) for at in range(0, len(drafts), size)]
        tokens = [token for own, _ in chunks for token in own.tolist()]
        if NO_TOKEN in tokens:
            raise RunFailed(
                "the policy's logits are not finite.",
                "If it is being trained, lower optimizer.lr. Or look for NaN in its weights.",
                cause="not_finite",
            )
        for draft, token in zip(drafts, tokens, strict=True):
            draft.tokens.append(token)
            draft.has_stopped = token in self._vocabulary.stop_tokens
        log_probs = [each for _, own in chunks if own is not None for each in own.tolist()]
        for draft, log_prob in zip(drafts, log_probs, strict=False):
            draft.log_probs.append(log_prob)

    def _draw(self, drafts: Sequence[Draft], states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the tokens, and perhaps their log-probabilities as the trainer defines them, with nothing banned."""
        settings, logits = self._settings, self._policy.logits(states, self.distribution)
        log_probs = logits.log_softmax(1) if self._with_log_probs else None
        if any(is_short := [len(each.tokens) < settings.min_new_tokens for each in drafts]):
            is_banned = send(torch.tensor(is_short), self._device)
            for token in self._vocabulary.stop_tokens:
                logits[:, token].masked_fill_(is_banned, -torch.inf)
        tokens = next_tokens(logits, [each.stream for each in drafts], not settings.temperature, settings.top_p)
        return tokens, None if log_probs is None else log_probs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]

    def _finish(self, query: Query, draft: Draft) -> Response:
        is_cut_off = not draft.has_stopped
        text = self._vocabulary.response_text(query.tokens, draft.tokens, is_cut_off)
        return Response(draft.tokens, text, is_cut_off, draft.log_probs)
