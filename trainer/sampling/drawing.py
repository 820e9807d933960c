"""Chooses each response's next token, from a random stream of its own."""

import hashlib
import math
from collections.abc import Sequence

import numpy
import torch
from torch.nn.functional import pad

from trainer.batching.packing import send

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
