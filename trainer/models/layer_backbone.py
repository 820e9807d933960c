"""The backbone of the transformers-4.48 stack, where our own code runs each layer."""

import torch
from torch import nn

from trainer.attention.attend import PackedRows
from trainer.attention.kv_cache import KvCache
from trainer.batching.packing import Pack
from trainer.models.backbone import Backbone
from trainer.models.decoder import Decoder
from trainer.models.vision_encoder import ImageEncoder


class LayerBackbone(Backbone):
    takes_kv_cache = True

    def __init__(self, decoder: Decoder, image_encoder: ImageEncoder | None) -> None:
        super().__init__()
        self.decoder = decoder
        self.image_encoder = image_encoder

    @property
    def layers(self) -> nn.ModuleList:
        layers: nn.ModuleList = self.decoder.model.layers
        return layers

    def with_kv_cache(self, pack: Pack, cache: KvCache) -> torch.Tensor:
        return self.forward(pack, True, cache)

    def forward(self, pack: Pack, only_last: bool, cache: KvCache | None = None) -> torch.Tensor:
        embeddings = self.decoder.embed(pack.token_ids)
        if self.image_encoder is not None:
            features = self.image_encoder([image for row in pack.images for image in row])
            embeddings = embeddings.index_copy(0, pack.image_slots, features)
        states: torch.Tensor = self.decoder(
            embeddings, pack, only_last, self.recompute_layers, PackedRows(pack.rows, self.kernel, cache)
        )
        return states
