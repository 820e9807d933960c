"""The scorer and policy networks, which each map a pack to fp32 tensors, and the `Model` that holds one.

Reference: models > Model types > GPT-NeoX and rounding

Pythia-70M's output logits are near 1,000, where bf16 has steps of 4 or 8, so a GPT-NeoX head subtracts the first
token's logit before it rounds. Plain transformers does not, so load such an export in fp32. Its attention logits reach
77,000, and its scores in fp32 differ by up to 2.4e-4 between transformers' own SDPA and eager attention. To check the
trainer's scores more closely than that, load the export in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
from torch import nn
from torch.nn.functional import nll_loss
from torch.utils.checkpoint import checkpoint

from core.protocol.findings import Computation
from core.recipe.schema import MAX_LOGITS
from trainer.attention.linear import use_our_linear
from trainer.batching.packing import Pack
from trainer.engine.holding import Holder, units_of
from trainer.models.backbones.base import Backbone
from trainer.models.backbones.decoders import backbone_of
from trainer.models.backbones.encoders import encoder_backbone, last_linear
from trainer.models.backbones.submodules import name_of, with_submodule
from trainer.models.stacks.current import STACK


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
    entropies: torch.Tensor | None = None
    """If asked for: that of the distribution that each token was predicted by. It has no gradient."""


@dataclass(frozen=True)
class Distribution:
    """How a policy's logits become the probabilities that it is sampled from and trained on."""

    temperature: float = 1.0
    """0, which is greedy, leaves the logits as they are."""
    never: int | None = None
    """A token that gets no probability: an image's placeholder, which would stand for no image in a response."""


AS_PRETRAINED = Distribution()


class Network(nn.Module):
    """A backbone and a head."""

    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head: Any = head
        self.holder = Holder()
        use_our_linear(self)

    @property
    def sharded_layers(self) -> list[nn.Module]:
        """Those that ZeRO-3 gathers one at a time. An embedding that is also the LM head is not one."""
        of_head = set(self.head.parameters())
        return [each for each in self.backbone.layers_run_once if of_head.isdisjoint(each.parameters())]


Own = TypeVar("Own", bound=Network)
Arguments = ParamSpec("Arguments")
Outputs = TypeVar("Outputs")


def one_pass(method: Callable[Concatenate[Own, Arguments], Outputs]) -> Callable[Concatenate[Own, Arguments], Outputs]:
    """Marks a method that runs the backbone once, so that sharded weights are gathered for it."""

    @wraps(method)
    def run(network: Own, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Outputs:
        return network.holder.run(lambda: method(network, *args, **kwargs))

    return run


class Scorer(Network):
    """Scores each sequence with a linear head, on its last token or on what an encoder pools from it."""

    def __init__(self, backbone: Backbone, head: nn.Linear, offset: float = 0.0) -> None:
        """`offset` is the bias of a decoder's saved head, which is not trained."""
        super().__init__(backbone, head)
        self.offset = offset

    @one_pass
    def forward(self, pack: Pack) -> ScorerOutputs:
        # The head runs in fp32. A bf16 output has 8 bits of precision, so close scores would tie.
        scores: torch.Tensor = (self.backbone(pack, only_last=True).float() * self.head.weight.float()).sum(-1)
        if self.head.bias is not None:
            scores = scores + self.head.bias.float()
        return ScorerOutputs(scores[: pack.sequences] + self.offset)

    def negate(self) -> None:
        """Reverses every ranking. The offset goes, as a reward's zero and a cost's are unrelated."""
        for parameter in self.head.parameters():
            parameter.data = -parameter.data
        self.offset = 0.0

    @one_pass
    def values(self, pack: Pack) -> torch.Tensor:
        """Returns a critic's value for each predicted token: the head's output on the token before it."""
        values: torch.Tensor = (self.backbone(pack, only_last=False).float() * self.head.weight.float()).sum(-1)
        return values[: sum(pack.predicted_counts[: pack.sequences])] + self.offset


class Classifier(Network):
    """Gives each sequence a logit for each label, in fp32."""

    @one_pass
    def forward(self, pack: Pack) -> torch.Tensor:
        states, bias = self.backbone(pack, only_last=True)[: pack.sequences].float(), self.head.bias
        return nn.functional.linear(states, self.head.weight.float(), None if bias is None else bias.float())


class LmHead(nn.Module):
    """Turns hidden states into logits as the model's own `forward` does, with any scale or soft cap.

    It is the whole model, with its base model replaced by one that returns its input.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.out_features = module.get_output_embeddings().out_features
        self.linear_name = f"model.{name_of(module.get_output_embeddings(), module)}"
        self.model = with_submodule(module, name_of(STACK.base_model(module), module), _PassThrough())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(inputs_embeds=states[None], use_cache=False).logits.squeeze(0)
        return logits


class _PassThrough(nn.Module):
    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> "_Output":
        return _Output(inputs_embeds)

    decoder = forward  # OPT calls its base model's decoder


class _Output:
    """Stands for any of transformers' output classes, with only the hidden states filled in."""

    def __init__(self, states: torch.Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class CenteredHead(nn.Module):
    """An LM head whose bf16 logits are taken less the first token's, which softmax ignores.

    Pythia's are all near 1,000, where bf16 has steps of 4 or 8. The product subtracts before it rounds.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear, self.out_features = linear, linear.out_features

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if states.dtype != torch.bfloat16:
            logits: torch.Tensor = self.linear(states)
            return logits
        if (base := getattr(self.linear, "base_layer", None)) is not None:  # it has an adapter
            adapted: torch.Tensor = with_submodule(self.linear, "base_layer", CenteredHead(base))(states)
            return adapted
        weight = self.linear.weight
        return torch.addmm((states @ weight[:1].T).detach(), states, weight.T, beta=-1)


class SomeLogits(nn.Module):
    """An LM head's linear layer for a few tokens, in fp32. In bf16, a logit near 20 has steps of 0.125."""

    def __init__(self, linear: Any, tokens: torch.Tensor) -> None:
        super().__init__()
        self.weight = linear.weight[tokens].float()
        self.bias = None if linear.bias is None else linear.bias[tokens].float()

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(states.float(), self.weight, self.bias)


def head_for(head: Any, tokens: torch.Tensor) -> nn.Module:
    """Returns a frozen policy's head for only these tokens, with any scale or soft cap."""
    if not isinstance(head, LmHead):
        return SomeLogits(head.linear if isinstance(head, CenteredHead) else head, tokens)
    narrowed: nn.Module = with_submodule(
        head, head.linear_name, SomeLogits(head.get_submodule(head.linear_name), tokens)
    )
    return narrowed


class Policy(Network):
    """Computes the log-probabilities of the predicted tokens. Logits are computed for those tokens only."""

    def __init__(self, backbone: Backbone, lm_head: nn.Module) -> None:
        super().__init__(backbone, lm_head)
        self.chunk_tokens = max(1, MAX_LOGITS // self.head.out_features)

    @one_pass
    def forward(self, pack: Pack, distribution: Distribution = AS_PRETRAINED, entropy: bool = False) -> PolicyOutputs:
        states = self.backbone(pack, only_last=False)
        chunks = list(zip(states.split(self.chunk_tokens), pack.predicted.split(self.chunk_tokens), strict=True))
        # Logits are recomputed in the backward pass. Backward needs the last chunk first, so its logits are kept.
        by_chunk = [
            checkpoint(self._log_probabilities, *chunk, distribution, entropy, use_reentrant=False)
            for chunk in chunks[:-1]
        ]
        by_chunk.append(self._log_probabilities(*chunks[-1], distribution, entropy))
        by_token, count = torch.cat([each for each, _ in by_chunk]), sum(pack.predicted_counts[: pack.sequences])
        by_sequence = torch.stack([each.sum() for each in by_token.split(pack.predicted_counts)])
        entropies = torch.cat([each for _, each in by_chunk])[:count] if entropy else None
        return PolicyOutputs(by_token[:count], by_sequence[: pack.sequences], entropies)

    def logits(self, states: torch.Tensor, distribution: Distribution) -> torch.Tensor:
        logits: torch.Tensor = self.head(states).float()
        if distribution.temperature not in (0, 1):
            logits = logits / distribution.temperature
        if distribution.never is not None and distribution.never < logits.shape[1]:
            is_never = torch.arange(logits.shape[1], device=logits.device) == distribution.never
            logits = logits.masked_fill(is_never, -torch.inf)
        return logits

    def _log_probabilities(
        self, states: torch.Tensor, tokens: torch.Tensor, distribution: Distribution, entropy: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The entropy comes after all that the backward pass needs, so it is not recomputed with the logits."""
        log_probs = self.logits(states, distribution).log_softmax(1)
        chosen, plain = -nll_loss(log_probs, tokens, reduction="none"), log_probs.detach()
        # Its one temporary takes the room of the logits, which are freed. A token with no probability gives NaN.
        return chosen, -plain.exp().mul_(plain).nansum(1) if entropy else None


def fresh_head(width: int, seed: int) -> torch.Tensor:
    """Returns head weights with nn.Linear's default initialization, drawn on the CPU to be the same on any device."""
    bound = width**-0.5
    return torch.empty(1, width).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))


AnyNetwork = TypeVar("AnyNetwork", bound=Network, covariant=True)


@dataclass(frozen=True)
class Model(Generic[AnyNetwork]):
    """The transformers module that owns the weights, and our network that computes with them."""

    module: Any
    network: AnyNetwork
    has_new_head: bool = False

    @property
    def has_adapters(self) -> bool:
        return hasattr(self.module, "peft_config")

    @property
    def has_separate_head(self) -> bool:
        """Whether this is a scorer whose head is not part of the transformers module, and so needs its own file."""
        return isinstance(self.network, Scorer) and self.network.head not in self.module.modules()

    @property
    def bias(self) -> float:
        """That of a decoder's score head. It is 0 unless the head came with one."""
        return self.network.offset if isinstance(self.network, Scorer) else 0.0

    @property
    def units(self) -> list[list[nn.Parameter]]:
        """The parameters, as `Holder.holding` numbers them."""
        return units_of([self.module, self.network], self.network.sharded_layers)

    def trained_parameter_names(self) -> dict[torch.nn.Parameter, str]:
        """Returns each trained parameter's name in transformers. Checkpoints store these, so they must not change."""
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        if isinstance(self.network, Scorer):
            names[self.network.head.weight] = "score_head.weight"
        return {parameter: names[parameter] for parameter in self.network.parameters() if parameter.requires_grad}


def as_scorer(module: Any, computation: Computation, head_weight: torch.Tensor, offset: float = 0.0) -> Model[Scorer]:
    """Puts a head on a decoder. If `module` is a classifier, the head becomes its own, and is saved with it."""
    backbone, head = backbone_of(module, computation), nn.Linear(head_weight.shape[1], 1, bias=False, device="meta")
    head.weight = nn.Parameter(head_weight.detach().to(module.get_input_embeddings().weight))
    if hasattr(module, "score"):
        module.score = head
    return Model(module, Scorer(backbone, head, offset))


def as_encoder_scorer(classifier: Any, separator: int | None) -> Model[Scorer]:
    return Model(classifier, Scorer(encoder_backbone(classifier, separator), last_linear(classifier)))


def as_classifier(module: Any, computation: Computation, separator: int | None) -> Classifier:
    if hasattr(module, "score"):
        return Classifier(backbone_of(module, computation), module.score)
    return Classifier(encoder_backbone(module, separator), last_linear(module))


def as_policy(module: Any, computation: Computation) -> Model[Policy]:
    head: nn.Module
    if module.config.model_type == "gpt_neox":
        head = CenteredHead(module.get_output_embeddings())
    else:
        head = module.get_output_embeddings() if STACK.has_plain_lm_heads else LmHead(module)
    return Model(module, Policy(backbone_of(module, computation), head))


def head_width(module: Any) -> int:
    """Returns the width of the hidden states that a classifier's or a language model's head reads."""
    return int((module.score if hasattr(module, "score") else module.get_output_embeddings()).in_features)
