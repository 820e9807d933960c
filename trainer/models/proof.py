"""Proves which savings leave an architecture's results unchanged, by comparing a pack with plain transformers.

It runs on a shrunken copy with random weights, in fp32. The rows are longer than the copy's window, have up to three
responses, and have images if the model takes them. Both the log-probabilities and the gradients must agree.

Reference: models > The proof of sharing

Sharing a prefix is exact only if tokens affect each other through our attention alone. Qwen3.5's recurrent layers, for
example, would carry one response into the next, with no error. So on `transformers-5`, each architecture is checked
before a GPU is taken or any weights are downloaded.

The check builds a copy with every layer of the model, but with two heads, random weights and a window of 8 tokens. It
packs three rows that are longer than that window, with images if the model takes them, and compares them with plain
transformers on each whole sequence. In fp32, the log-probabilities and the gradients must agree to a relative 1e-4. It
takes seconds for most models, and minutes for some with recurrent layers, and is cached. The same check decides whether
our norm, activation and rotation may replace the model's own, and whether a scorer's last layer may skip the tokens
that are not scored.

A model that fails, or of which no small copy can be built, is computed unshared. The run says why, and the receipt has
`shares_prefix: false`. The result is the same, but it costs more:

- The prompt and its images are computed again for each response.
- Sequences of similar length run together, with at most 15% of each as padding. A sequence with images runs alone.
- Each rank holds every gradient in full during a backward pass, which is 2 bytes more per trained parameter in bf16.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from core.base.errors import BadInput
from core.protocol.findings import Computation
from trainer.batching.packing import Pack, pack_rows
from trainer.batching.pixels import ImagePixels
from trainer.models.backbones.decoders import backbone_of
from trainer.models.networks import AS_PRETRAINED, LmHead, Policy
from trainer.models.stacks.current import STACK

TOLERANCE = 1e-4
"""On the relative error. Rounding gives about 1e-6, and a token that sees what it should not gives 1e-2 or more."""
WHOLE_TOLERANCE = 1e-2
"""For the last resort, which is the model's own code. Only a wrong LM head or padding can make that differ by more."""
MAX_PARAMETERS = 200_000_000
ROWS = ((11, (9, 12, 3), 2), (2, (13, 2), 0), (12, (1,), 1))
"""Each row's text tokens in the prefix, the lengths of its suffixes, and its number of images."""
WAYS = (
    Computation(memory_efficient=True, short_last_layer=True),
    Computation(memory_efficient=True),
    Computation(),
    Computation(shares_prefix=False, memory_efficient=True),
    Computation(shares_prefix=False),
)
"""They are tried in this order."""

HEADS = 2
VOCABULARY = 96
ORDINARY_TOKENS = range(3, 64)
"""The special tokens that had larger ids get the ids above these."""
NEXT_TOKEN = ORDINARY_TOKENS.start
"""It is predicted from each sequence's last token, whose state is computed as a scorer's is."""
WINDOW = 8
CEILINGS = {
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|n_inner|d_ff|dff)": 32,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": 16,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(\w+_)?window(_size)?|attention_chunk_size|local_attention|index_topk|floor_scale": WINDOW,
    r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 8,
    r"(q|kv)_lora_rank": 32,
    r"linear_num_key_heads": 1,
    r"linear_num_value_heads": 2,
}


@dataclass(frozen=True)
class ProofRow:
    sequences: list[list[int]]
    images: list[ImagePixels]


@dataclass(frozen=True)
class Result:
    log_probs: torch.Tensor
    """For each sequence, those of its tokens but the first, and then that of `NEXT_TOKEN`."""
    gradients: dict[str, torch.Tensor]


def prove(model_class: Any, config: Any) -> Computation:
    """Returns the most saving way to compute the model that agrees with plain transformers."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        try:
            plain = _random_model(model_class, shrunken(config))
            rows = _random_rows(plain.config)
            expected = _plain_result(copy.deepcopy(plain), rows)
        except Exception as error:  # a model's own code can raise anything on sizes that it does not expect
            return Computation(shares_prefix=False, why_unshared=f"no small copy of it runs ({_first_line(error)})")
        # The first row's first two sequences share a prefix, where a causal model must predict the same.
        first, second = expected.log_probs.split([len(each) for row in rows for each in row.sequences])[:2]
        is_causal, why_unshared = torch.allclose(first[: ROWS[0][0] - 1], second[: ROWS[0][0] - 1], atol=1e-3), ""
        for way in WAYS:
            if not (fault := _fault(copy.deepcopy(plain), way, rows, expected)):
                reason = "" if way.shares_prefix else why_unshared
                is_once = _runs_layers_once(plain, way, rows)
                return way.model_copy(
                    update={"why_unshared": reason, "is_causal": is_causal, "runs_layers_once": is_once}
                )
            why_unshared = fault if way.shares_prefix else why_unshared
    raise BadInput(
        f"Scorewright cannot compute the architecture {config.model_type}: even on whole sequences, {fault}.",
        "docs/reference/models.md lists the types that are tested.",
        cause="cannot_compute",
    )


def _fault(module: Any, way: Computation, rows: list[ProofRow], expected: Result) -> str:
    """Returns why this way of computing is wrong, or an empty string."""
    try:
        found = _our_result(module, way, rows)
    except Exception as error:
        return f"a small copy of it fails ({_first_line(error)})"
    ours = torch.cat(list(found.gradients.values()))
    theirs = torch.cat([expected.gradients[name] for name in found.gradients])
    is_last_resort = not (way.shares_prefix or way.memory_efficient)
    for what, one, other in (("outputs", found.log_probs, expected.log_probs), ("gradients", ours, theirs)):
        difference = ((one - other).norm() / (other - other.mean()).norm()).item()
        if not difference < (WHOLE_TOLERANCE if is_last_resort else TOLERANCE):
            return f"the {what} of a small copy differ from plain transformers' by {difference:.0e}"
    return ""


def _random_model(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        if (count := model_class(copy.deepcopy(config)).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    module = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():  # a fresh model has gates at 0 and norms at 1, and its layers barely change their input
        for parameter in module.parameters():
            fan_in = parameter.shape[-1] if parameter.ndim in (2, 3) else parameter.numel() / len(parameter)
            parameter += torch.randn_like(parameter) * (0.5 * fan_in**-0.5 if parameter.ndim > 1 else 0.1)
        # Where a learned norm takes the place of attention's scale, weights near 1 would magnify every rounding.
        for layer in module.modules():
            if (
                getattr(layer, "scaling", None) == 1
                and (norm := getattr(getattr(layer, "q_norm", None), "weight", None)) is not None
            ):
                norm *= len(norm) ** -0.5
    return module


def _random_rows(config: Any) -> list[ProofRow]:
    def text(count: int) -> list[int]:
        return torch.randint(ORDINARY_TOKENS.start, ORDINARY_TOKENS.stop, (count,)).tolist()

    family, rows = STACK.vision_family(config), []
    for prefix_tokens, suffixes, image_count in ROWS:
        samples = [family.sample_image(config, index) for index in range(image_count)] if family else []
        prefix = [token for _, tokens in samples for token in (*text(1), *[config.image_token_id] * tokens)]
        prefix += text(prefix_tokens)
        rows.append(ProofRow([prefix + text(count) for count in suffixes], [image for image, _ in samples]))
    borrowed = rows[0].sequences[0][: -ROWS[0][1][0] - 1]  # its images, and most of its prefix
    return [*rows, ProofRow([borrowed + text(3)], rows[0].images)]


def _plain_result(module: Any, rows: list[ProofRow]) -> Result:
    family, log_probs = STACK.vision_family(module.config), []
    for row in rows:
        for sequence in row.sequences:
            tokens, arguments = torch.tensor([sequence]), {}
            if family and row.images:
                arguments = family.arguments(row.images)
                if family.token_types_option:
                    arguments[family.token_types_option] = (tokens == module.config.image_token_id).long()
            logits = module(input_ids=tokens, use_cache=False, **arguments).logits[0].float()
            log_probs.append(logits.log_softmax(-1).gather(1, torch.tensor([*sequence[1:], NEXT_TOKEN])[:, None])[:, 0])
    return _with_gradients(module, torch.cat(log_probs))


def _pack(module: Any, way: Computation, rows: list[ProofRow]) -> Pack:
    targets = [[(1, len(sequence))] for row in rows for sequence in row.sequences]
    image_token_id = module.config.image_token_id if STACK.vision_family(module.config) else None
    sequences, images = [row.sequences for row in rows], [row.images for row in rows]
    return pack_rows(sequences, image_token_id, images, targets, across_rows=way.shares_prefix)


@torch.no_grad()
def _runs_layers_once(module: Any, way: Computation, rows: list[ProofRow]) -> bool:
    backbone, called = backbone_of(module, way), list[torch.nn.Module]()
    for layer in backbone.layers_run_once:
        layer.register_forward_pre_hook(lambda own, _: called.append(own))
    if backbone.layers_run_once:
        backbone(_pack(module, way, rows), only_last=False)
    return called == backbone.layers_run_once


def _our_result(module: Any, way: Computation, rows: list[ProofRow]) -> Result:
    policy, pack = Policy(backbone_of(module, way), LmHead(module)), _pack(module, way, rows)
    within = policy(pack).token_log_probs.split(pack.predicted_counts)
    after = policy.logits(policy.backbone(pack, only_last=True), AS_PRETRAINED).log_softmax(-1)[:, NEXT_TOKEN, None]
    return _with_gradients(module, torch.cat([each for pair in zip(within, after, strict=True) for each in pair]))


def _with_gradients(module: Any, log_probs: torch.Tensor) -> Result:
    (log_probs @ torch.linspace(-1, 2, len(log_probs))).backward()
    gradients = {
        name: (torch.zeros_like(each) if each.grad is None else each.grad).flatten()
        for name, each in module.named_parameters()
        if each.requires_grad
    }
    return Result(log_probs.detach(), gradients)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160] or type(error).__name__


def shrunken(config: Any) -> Any:
    """Returns a config whose architecture runs in a second on a CPU.

    Every layer is kept, with its kind, and so is the size of a head, which rotary settings depend on. Widths are cut.
    So are windows and soft caps, until a few dozen tokens show their effect.
    """
    small = copy.deepcopy(config)
    new_ids: dict[int, int] = {}
    for part in _parts(small):
        _narrow(part)
        for key, value in list(vars(part).items()):
            if re.fullmatch(r"\w+_token_(id|index)", key) and type(value) is int and value >= ORDINARY_TOKENS.start:
                setattr(part, key, new_ids.setdefault(value, ORDINARY_TOKENS.stop + len(new_ids)))
            elif re.fullmatch(r"(\w+_)?vocab_size(_per_layer_input)?", key) and type(value) is int:
                # The tokens' vocabulary may have to grow. Another, such as that of segments, need not.
                setattr(part, key, VOCABULARY if key.startswith("vocab_size") else min(value, VOCABULARY))
            elif key.endswith("softcapping") and value:
                setattr(part, key, 1.0)
            elif part is not getattr(small, "vision_config", None) or "window" not in key:  # there it counts pixels
                _lower(part, key, value)
    if family := STACK.vision_family(small):
        family.fit_shrunken(small)
    return small


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _parts(part)


def _narrow(config: Any) -> None:
    """Keeps two heads, and one head of keys if they were grouped."""
    heads_key = next((key for key in ("num_attention_heads", "num_heads") if hasattr(config, key)), "")
    width_key = "embed_dim" if hasattr(config, "embed_dim") else "hidden_size"
    heads, width = getattr(config, heads_key, None), getattr(config, width_key, None)
    if type(heads) is int and type(width) is int and heads > HEADS:
        narrow = width // heads * HEADS
        narrow += -narrow % 8 if vars(config).get("head_dim") else 0  # the experts' kernel needs aligned rows
        if getattr(config, "word_embed_proj_dim", None) == width:
            config.word_embed_proj_dim = narrow
        setattr(config, width_key, narrow)
        setattr(config, heads_key, HEADS)
        if key_heads := getattr(config, "num_key_value_heads", None):
            config.num_key_value_heads = HEADS if key_heads == heads else 1


def _lower(config: Any, key: str, value: object) -> None:
    for pattern, ceiling in CEILINGS.items():
        if re.fullmatch(pattern, key) and type(value) is int and value > ceiling:
            setattr(config, key, ceiling)
