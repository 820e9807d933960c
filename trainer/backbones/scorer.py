"""The model that trains: a decoder, an optional way to see, and a linear head on the last token."""

from abc import ABC, abstractmethod

import torch
from torch import nn

from trainer.backbones.decoder import Decoder
from trainer.packing import Pack


class ImageEncoder(nn.Module, ABC):
    """A frozen tower and the projector that trains on top of it."""

    def __init__(self, tower: nn.Module, projector: nn.Module, feature_shape: tuple[int, int]) -> None:
        super().__init__()
        self.tower = tower.requires_grad_(False)
        self.projector = projector
        self.feature_shape = feature_shape

    @abstractmethod
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """(tiles, *feature_shape): what the projector takes."""

    def train(self, mode: bool = True) -> "ImageEncoder":
        super().train(mode)
        self.tower.eval()
        return self

    def forward(self, pixels: torch.Tensor | None) -> torch.Tensor:
        weight = next(self.projector.parameters())
        with torch.no_grad():
            # With no picture the projector still runs, on nothing: a rank that gave it no gradient
            # would leave ZeRO's buckets out of step with the other ranks', and hang them.
            empty = weight.new_zeros((0, *self.feature_shape))
            features = empty if pixels is None else self.features(pixels.to(weight.dtype))
        embeddings: torch.Tensor = self.projector(features)
        return embeddings.flatten(0, 1)


class Scorer(nn.Module):
    def __init__(self, decoder: Decoder, image_encoder: ImageEncoder | None, head_weight: torch.Tensor) -> None:
        super().__init__()
        self.decoder = decoder
        self.image_encoder = image_encoder
        like = next(decoder.parameters())
        self.head = nn.Linear(head_weight.shape[1], 1, bias=False, device="meta")
        self.head.weight = nn.Parameter(head_weight.detach().to(like))

    def forward(self, pack: Pack) -> torch.Tensor:
        """One fp32 score for each sequence."""
        embeddings = self.decoder.embed(pack.token_ids)
        if self.image_encoder is not None:
            embeddings = embeddings.index_copy(0, pack.image_slots, self.image_encoder(pack.pixels))
        # In bf16 the head's output has 8 bits, so that close scores would tie.
        hidden: torch.Tensor = self.decoder(embeddings, pack).float()
        return (hidden * self.head.weight.float()).sum(-1)


def fresh_head(width: int, seed: int) -> torch.Tensor:
    """PyTorch's default for a linear layer, drawn on the CPU so that it is the same on every device."""
    bound = width**-0.5
    return torch.empty(1, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))
