"""Runs an encoder's own sequence classifier, on whole sequences: its prompt sees its response, so nothing is shared.

Reference: models > Model types > Encoders

On a CPU, BERT, RoBERTa, XLM-RoBERTa, CamemBERT, ELECTRA and DistilBERT run with no padding, and their last layer
computes only each sequence's first token, which is all that the classifier reads. In scoring, each thread takes its own
sequences if there are enough. Other encoders, and all on a GPU, run in groups of sequences whose lengths differ
by at most 15%, and so does a decoder that cannot share a prefix.
"""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from trainer.attention.linear import is_plain_linear
from trainer.attention.plain import fused_attention
from trainer.attention.workers import side_by_side
from trainer.batching.packing import Pack
from trainer.batching.sequences import WholeSequences
from trainer.models.backbones.base import Backbone
from trainer.models.backbones.layers import turn_off_layer_drop, wrap_layers
from trainer.models.backbones.submodules import layers_of, name_of, with_submodule
from trainer.models.stacks.current import STACK

HEAD_LAYER = re.compile(r"(classifier|pre_classifier|head|(\w+\.)?pooler)(?=\.|$)")
"""Matches the layers that a classifier adds to a pretrained encoder."""
KEY_AND_VALUE = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), ("key", "value")),
    "distilbert": ("k_lin", "v_lin"),
}
"""The types that can run packed, with the names of those two projections."""
MIN_SHARE_TOKENS, MAX_SHARE = 512, 1.25
"""A thread that runs its own sequences beats threads that share each product. With fewer tokens it would mostly wait
for Python's lock, and with over this multiple of an even share, the others would wait for it."""


class EncoderBackbone(Backbone):
    """The classifier without its last linear layer, which the scorer applies in fp32."""

    def __init__(self, module: Any, separator: int | None) -> None:
        """`separator` is the token after which the second segment starts, if the model tells segments apart."""
        super().__init__()
        self.model = with_submodule(module, name_of(last_linear(module), module), nn.Identity())
        self._separator = separator
        self._head_layers = {name: each for name, each in module.named_modules() if HEAD_LAYER.fullmatch(name)}
        turn_off_layer_drop(self.model)
        wrap_layers(self.layers, lambda: self.recompute_layers)

    @property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.model.base_model)

    def head_layers(self) -> dict[str, nn.Module]:
        return self._head_layers


class PaddedEncoder(EncoderBackbone):
    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        pooled: dict[int, torch.Tensor] = {}
        # A BERT that is set to be a decoder keeps a cache, to which a recomputed layer would add its keys again.
        options = {"use_cache": False} if getattr(self.model.config, "is_decoder", False) else {}
        for group in WholeSequences(pack).groups():
            arguments = {"input_ids": group.token_ids, "attention_mask": group.attention_mask}
            if self._separator is not None:
                is_separator = (group.token_ids == self._separator).long()
                arguments["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
            pooled.update(zip(group.indices, self.model(**arguments, **options).logits, strict=True))
        return torch.stack([pooled[index] for index in sorted(pooled)])


@dataclass(frozen=True)
class PackedSequences:
    """It travels among the arguments of `forward`, to our attention."""

    lengths: list[int]
    first_tokens: torch.Tensor
    all_states: torch.Tensor | None = None
    """In the last layer, which is given only the first tokens: the input of all the tokens."""


class PackedEncoder(EncoderBackbone):
    """Gives the model all the sequences as one, which our attention takes apart."""

    def __init__(self, module: Any, separator: int | None) -> None:
        STACK.set_attention(module, "scorewright_two_way", _attend)
        last = layers_of(module.base_model)[-1]
        last.forward = partial(_run_on_first_tokens, last)
        super().__init__(module, separator)

    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        places, lengths, first_tokens = WholeSequences(pack).end_to_end()
        token_ids, positions = pack.token_ids[places], pack.positions[places]
        starts = torch.arange(len(places), device=places.device) - positions

        def count_before(marks: torch.Tensor) -> torch.Tensor:
            """For each token, how many of those before it in its own sequence are marked."""
            counts = marks.cumsum(0) - marks.long()
            return counts - counts[starts]

        if (pad := getattr(self.model.base_model.embeddings, "padding_idx", None)) is not None:  # RoBERTa counts on it
            positions = (count_before(token_ids != pad) + pad + 1).where(token_ids != pad, pad)
        arguments = {"input_ids": token_ids[None], "position_ids": positions[None]}
        if self._separator is not None:
            arguments["token_type_ids"] = count_before(token_ids == self._separator).clamp(max=1)[None]
        bounds = [0, *accumulate(lengths)]

        def pooled(share: slice) -> torch.Tensor:
            start, end = bounds[share.start], bounds[share.stop]
            own = {name: each[:, start:end] for name, each in arguments.items()}
            packed = PackedSequences(lengths[share], first_tokens[share] - start)
            logits: torch.Tensor = self.model(**own, packed_sequences=packed).logits
            return logits

        shares = even_shares(bounds, torch.get_num_threads() if self._is_stateless() else 1)
        return torch.cat(side_by_side(pooled, shares, places.device))

    def _is_stateless(self) -> bool:
        """Dropout draws from one generator, and a quantized layer changes itself as it runs."""
        linears = (each for each in self.layers.modules() if isinstance(each, nn.Linear))
        return not (self.training or torch.is_grad_enabled()) and all(map(is_plain_linear, linears))


def even_shares(bounds: list[int], threads: int) -> list[slice]:
    """Cuts the sequences that lie between these bounds into a run for each thread, or leaves them in one."""
    even = bounds[-1] / threads
    if even >= MIN_SHARE_TOKENS:
        cuts = [min(range(len(bounds)), key=lambda at: abs(bounds[at] - even * each)) for each in range(threads + 1)]
        if all(0 < bounds[end] - bounds[start] <= MAX_SHARE * even for start, end in pairwise(cuts)):
            return [slice(*each) for each in pairwise(cuts)]
    return [slice(0, len(bounds) - 1)]


def _run_on_first_tokens(
    layer: nn.Module, states: torch.Tensor, *args: Any, packed_sequences: PackedSequences, **kwargs: Any
) -> Any:
    """Returns (sequences, 1, width), in which the classifier finds each first token where it expects it."""
    packed = replace(packed_sequences, all_states=states.squeeze(0))
    firsts = states.index_select(1, packed.first_tokens)
    return type(layer).forward(layer, firsts, *args, packed_sequences=packed, **kwargs).transpose(0, 1)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_sequences: PackedSequences,
    dropout: float,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size)."""
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    lengths, all_states = packed_sequences.lengths, packed_sequences.all_states
    if all_states is not None:
        projections = (getattr(module, name) for name in KEY_AND_VALUE[module.config.model_type])
        key, value = (each(all_states).unflatten(1, query.shape[1:]) for each in projections)
    dtype = query.dtype
    if query.is_cpu:  # in bf16, the CPU's kernel compiles a product for each new length
        query, key, value = query.float(), key.float(), value.float()
    pieces = query.split(lengths if all_states is None else 1), key.split(lengths), value.split(lengths)
    outputs = [fused_attention(*own, None, dropout, scaling) for own in zip(*pieces, strict=True)]
    return torch.cat(outputs).to(dtype)[None], None


def encoder_backbone(classifier: Any, separator: int | None) -> EncoderBackbone:
    config = classifier.config
    is_plain = not getattr(config, "is_decoder", False) and not getattr(config, "chunk_size_feed_forward", 0)
    # Packed, attention takes a call for each sequence. On a GPU those would cost more than the padding.
    # A model that is to be quantized or sharded is still on the host here, but its rank has claimed its GPU.
    is_for_cpu = classifier.device.type == "cpu" and not torch.cuda.is_initialized()
    is_packed = is_plain and config.model_type in KEY_AND_VALUE and is_for_cpu
    return (PackedEncoder if is_packed else PaddedEncoder)(classifier, separator)


def last_linear(classifier: Any) -> nn.Linear:
    linears = (each for each in classifier.modules() if isinstance(each, nn.Linear))
    return [each for each in linears if each.out_features == classifier.config.num_labels][-1]


def draw_head(classifier: Any, missing: set[str], seed: int) -> None:
    """Initializes the missing matrices as transformers does, but on the CPU, to be the same on any device."""
    generator, deviation = torch.Generator().manual_seed(seed), classifier.config.initializer_range
    for name, parameter in classifier.named_parameters():
        if name in missing and parameter.ndim > 1:
            parameter.data.copy_(torch.empty(parameter.shape).normal_(0, deviation, generator=generator))
