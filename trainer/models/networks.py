"""The scorer and policy networks. Each maps a pack to named fp32 tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from core.recipe.schema import MAX_LOGITS
from trainer.batching.packing import Pack
from trainer.models.decoder import Decoder
from trainer.models.vision_encoder import ImageEncoder


@dataclass(frozen=True)
class ScorerOutputs:
    scores: torch.Tensor
    """(sequences,)"""


@dataclass(frozen=True)
class PolicyOutputs:
    token_log_probs: torch.Tensor
    """(predicted tokens,), one sequence after another. `Pack.predicted_counts` has the count for each sequence."""
    log_probs: torch.Tensor
    """(sequences,): the sum over each sequence's predicted tokens."""


class Network(nn.Module):
    """A decoder, an image encoder if the model is multimodal, and a head."""

    head: Any

    def __init__(self, decoder: Decoder, image_encoder: ImageEncoder | None) -> None:
        super().__init__()
        self.decoder = decoder
        self.image_encoder = image_encoder

    def states(self, pack: Pack, only_last: bool) -> torch.Tensor:
        embeddings = self.decoder.embed(pack.token_ids)
        if self.image_encoder is not None:
            embeddings = embeddings.index_copy(0, pack.image_slots, self.image_encoder(pack.pixels))
        states: torch.Tensor = self.decoder(embeddings, pack, only_last)
        return states


class Scorer(Network):
    """Scores each sequence with a linear head on its last token."""

    def __init__(
        self, decoder: Decoder, image_encoder: ImageEncoder | None, head_weight: torch.Tensor, offset: float = 0.0
    ) -> None:
        super().__init__(decoder, image_encoder)
        self.head = nn.Linear(head_weight.shape[1], 1, bias=False, device="meta")
        self.head.weight = nn.Parameter(head_weight.detach().to(next(decoder.parameters())))
        self.offset = offset

    def forward(self, pack: Pack) -> ScorerOutputs:
        # The head runs in fp32. A bf16 output has 8 bits of precision, so close scores would tie.
        scores: torch.Tensor = (self.states(pack, only_last=True).float() * self.head.weight.float()).sum(-1)
        return ScorerOutputs(scores[: pack.sequences] + self.offset)


class Policy(Network):
    """Computes the log-probabilities of the predicted tokens. Logits are computed for those tokens only."""

    def __init__(self, decoder: Decoder, image_encoder: ImageEncoder | None, lm_head: nn.Module) -> None:
        super().__init__(decoder, image_encoder)
        self.head = lm_head
        self.chunk_tokens = max(1, MAX_LOGITS // self.head.out_features)

    def forward(self, pack: Pack) -> PolicyOutputs:
        states = self.states(pack, only_last=False)
        chunks = list(zip(states.split(self.chunk_tokens), pack.predicted.split(self.chunk_tokens), strict=True))
        # Logits are recomputed in the backward pass. Backward needs the last chunk first, so its logits are kept.
        by_chunk = [checkpoint(self._log_probabilities, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        by_chunk.append(self._log_probabilities(*chunks[-1]))
        by_token = torch.cat(by_chunk)
        by_sequence = torch.stack([each.sum() for each in by_token.split(pack.predicted_counts)])
        return PolicyOutputs(by_token[: sum(pack.predicted_counts[: pack.sequences])], by_sequence[: pack.sequences])

    def _log_probabilities(self, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return -cross_entropy(self.head(states).float(), tokens, reduction="none")


def fresh_head(width: int, seed: int) -> torch.Tensor:
    """Returns head weights with nn.Linear's default initialization, drawn on the CPU to be the same on any device."""
    bound = width**-0.5
    return torch.empty(1, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
