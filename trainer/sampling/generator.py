"""Generates several responses to each of many prompts."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy
import torch
from torch.nn.functional import pad

from core.base.errors import RunFailed
from core.recipe.schema import Recipe
from core.rows.balancing import fill_in_order, responses_at_once
from trainer.attention.kv_cache import compaction
from trainer.batching.packing import pack_rows, send
from trainer.batching.pixels import ImagePixels
from trainer.models.networks import Distribution, Policy
from trainer.models.pretrained import Pretrained
from trainer.sampling.blocked_weights import blocked_weights
from trainer.sampling.decoding import Decoding, OwnCacheDecoding, SharedDecoding

# Chooses each response's next token, from a random stream of its own.


Stream = numpy.random.Generator
FIXED_POINT = 2.0**40
NO_TOKEN = -1
"""Returned for logits that are not finite."""


def open_stream(name: str) -> Stream:
    """Returns a stream that depends on its name alone, and is the same on any device."""
    return Stream(numpy.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest())))


def next_tokens(logits: torch.Tensor, streams: Sequence[Stream], is_greedy: bool, top_p: float) -> torch.Tensor:
    highest = logits.amax(1, keepdim=True)
    if is_greedy:
        tokens = logits.argmax(1)
    else:
        weights = (logits - highest).exp_()
        tokens = _draw(weights if top_p == 1 else _nucleus(weights, top_p), streams)
    return tokens.where(highest[:, 0].isfinite(), NO_TOKEN)


def _draw(weights: torch.Tensor, streams: Sequence[Stream]) -> torch.Tensor:
    """Draws a block of the vocabulary, and then a token in it, each by the Gumbel-max rule.

    Rounding changes such a draw only where two candidates nearly tie. Inverting the cumulative sum would be changed by
    the error in every token before it, and one race over all the tokens would need a random number for each.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    uniform = torch.from_numpy(numpy.stack([stream.random(2 * side) for stream in streams]))
    for_block, for_token = send((-1 / uniform.clamp(min=2**-53).log()).float(), weights.device).chunk(2, dim=1)
    blocks = pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    block = (blocks.sum(2) * for_block).argmax(1)
    return block * side + (blocks[torch.arange(len(blocks), device=blocks.device), block] * for_token).argmax(1)


def _nucleus(weights: torch.Tensor, top_p: float) -> torch.Tensor:
    """Keeps the likeliest tokens, until they have `top_p` of the probability. Tokens that tie stay together."""
    descending = weights.sort(1, descending=True).values
    mass = (descending * FIXED_POINT).long().cumsum(1)  # as integers, which CUDA sums the same way every time
    last = (mass < top_p * mass[:, -1:].double()).sum(1, keepdim=True)
    return weights * (weights >= descending.gather(1, last.clamp(max=weights.shape[1] - 1)))


class Interruption(Exception):
    """An `on_progress` may raise it, to abandon the responses."""


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    pixels: Callable[[], Sequence[ImagePixels]]
    streams: Sequence[str]
    """The name of each response's random stream. All the requests of a call have the same number."""
    max_new_tokens: int


@dataclass
class Response:
    tokens: list[int] = field(default_factory=list)
    """They include the stop token."""
    is_cut_off: bool = True


def stream_names(seed: int, step: int, row: int, responses: int) -> list[str]:
    return [f"{seed} {step} {row} {number}" for number in range(responses)]


class Generator:
    def __init__(self, policy: Policy, pretrained: Pretrained, recipe: Recipe, device: torch.device) -> None:
        self._policy, self._device, self._image_token = policy, device, pretrained.chat.image_token_id
        self._settings, self._compute, self._stops = recipe.generation, recipe.compute, pretrained.stop_tokens
        self.distribution = Distribution(self._settings.temperature, self._image_token)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], on_progress: Callable[[], None]) -> list[list[Response]]:
        found: list[list[Response]] = [[] for _ in requests]
        for batch, width in self._batches(requests):
            for first in range(0, len(requests[0].streams), width):
                part = [replace(requests[at], streams=requests[at].streams[first : first + width]) for at in batch]
                for at, responses in zip(batch, self._generate(part, on_progress), strict=True):
                    found[at] += responses
        return found

    def _batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[int], int]]:
        """Yields each batch's prompts, and how many responses to each are generated at once.

        Prompts of similar length go together, since the cache gives each the room of the batch's longest.
        """
        waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].tokens))
        while waiting:
            longest, new_tokens = requests[waiting[0]], max(requests[index].max_new_tokens for index in waiting)
            width = responses_at_once(len(longest.tokens), len(longest.streams), new_tokens, self._compute.cache_tokens)
            room = self._compute.cache_tokens // (len(longest.tokens) + width * new_tokens)
            count = max(1, room) if self._policy.backbone.takes_kv_cache else 1
            yield waiting[:count], width
            waiting = waiting[count:]

    def _generate(self, requests: Sequence[Request], on_progress: Callable[[], None]) -> list[list[Response]]:
        decoding, states = self._prefill(requests, on_progress)
        with blocked_weights([*self._policy.backbone.layers.modules(), *self._policy.head.modules()], len(states)):
            return self._decode(requests, decoding, states, on_progress)

    def _decode(
        self, requests: Sequence[Request], decoding: Decoding, states: torch.Tensor, on_progress: Callable[[], None]
    ) -> list[list[Response]]:
        responses = [[Response() for _ in request.streams] for request in requests]
        live = [
            (response, open_stream(name), request.max_new_tokens)
            for request, own in zip(requests, responses, strict=True)
            for response, name in zip(own, request.streams, strict=True)
        ]
        while True:
            may_stop = len(live[0][0].tokens) >= self._settings.min_new_tokens
            tokens = self._sample(states, [stream for _, stream, _ in live], may_stop)
            for (response, _, _), token in zip(live, tokens, strict=True):
                response.tokens.append(token)
                response.is_cut_off = token not in self._stops
            order = compaction([response.is_cut_off and len(response.tokens) < limit for response, _, limit in live])
            on_progress()
            if not order:
                return responses
            if len(order) < len(live):
                decoding.keep(order)
                live = [live[index] for index in order]
            states = decoding.step([response.tokens[-1] for response, _, _ in live])

    def _prefill(self, requests: Sequence[Request], on_progress: Callable[[], None]) -> tuple[Decoding, torch.Tensor]:
        lengths, backbone = [len(request.tokens) for request in requests], self._policy.backbone
        common = backbone, len(requests[0].streams), self._device
        new_tokens = max(request.max_new_tokens for request in requests)
        decoding = (
            SharedDecoding(*common, lengths, new_tokens) if backbone.takes_kv_cache else OwnCacheDecoding(*common)
        )
        states = []
        for prompts in fill_in_order(lengths, self._compute.max_tokens):
            own = [requests[index] for index in prompts]
            pack = pack_rows([[each.tokens] for each in own], self._image_token, [each.pixels() for each in own])
            states.append(decoding.prefill(prompts, pack.to(self._device)))
            on_progress()
        return decoding, torch.cat(states)

    def _sample(self, states: torch.Tensor, streams: Sequence[Stream], may_stop: bool) -> list[int]:
        settings, size, chosen = self._settings, self._policy.chunk_tokens, []
        for start in range(0, len(states), size):
            logits = self._policy.logits(states[start : start + size], self.distribution)
            for token in () if may_stop else self._stops:
                logits[:, token] = -torch.inf
            chosen.append(next_tokens(logits, streams[start : start + size], not settings.temperature, settings.top_p))
        tokens: list[int] = torch.cat(chosen).tolist()
        if NO_TOKEN in tokens:
            raise RunFailed(
                "the policy's logits are not finite.",
                "If it is being trained, lower optimizer.lr. Or look for NaN in its weights.",
            )
        return tokens
