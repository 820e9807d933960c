"""The inspect stage: proves what may be shared in a model, and measures it on the meta device."""

import copy
from typing import Any

import torch
import transformers

from core.architectures.scorer_layouts import backbone_config
from core.architectures.shape import Shape
from core.architectures.table import architecture_of, needs_remote_code
from core.base.errors import BadInput
from core.protocol.findings import Computation, ModelFacts
from core.protocol.job import InspectJob
from core.recipe.schema import Recipe
from core.stored.run_folder import RunFolder
from trainer.attention.linear import quantizable
from trainer.batching.packing import pack_rows
from trainer.models.backbones.submodules import has_experts
from trainer.models.networks import Network, Policy
from trainer.models.pretrained import prove_computation
from trainer.models.stacks.current import STACK
from trainer.rehearsal.fakes import device_kernels
from trainer.rehearsal.memory import DEVICE, MemoryTracker
from trainer.rehearsal.meta_models import MetaModelFactory
from trainer.runtime.deepspeed_import import disable_deepspeed_ops

PREFIX, SUFFIXES = 192, (64, 48)
"""The row on which activations are measured."""


def inspect_model(job: InspectJob, run: RunFolder) -> None:
    disable_deepspeed_ops("cpu")
    run.model_facts.parent.mkdir(exist_ok=True)
    facts_of(job.config, job.kind.trains_policy, job.recipe).write(run.model_facts)


def facts_of(saved: dict[str, Any], is_policy: bool, recipe: Recipe) -> ModelFacts:
    name = recipe.model.source
    if saved.get("auto_map") and "base_config" not in saved:
        own_classes = [each for each in saved.get("architectures") or () if not hasattr(transformers, str(each))]
        if own_classes:
            raise needs_remote_code(name, f"the class {own_classes[0]}")
    try:
        config = STACK.config_to_load(transformers.AutoConfig.for_model(**copy.deepcopy(backbone_config(saved))))
    except Exception as error:  # its validation raises several classes of its own
        raise BadInput(
            f"transformers cannot read the config of {name}: {error}", "Fetch it again.", cause="bad_config"
        ) from error
    computation = prove_computation(architecture_of(saved, name), config)
    if is_policy and not computation.is_causal:
        raise BadInput(
            f"in {name} a token sees the tokens after it, so it cannot learn to predict them.",
            "Train it as an rm or a cm.",
            cause="not_causal",
        )
    # Count before quantizing, which changes the weights' shapes, and measure whole layers.
    whole_layers = computation.model_copy(update={"short_last_layer": False})
    factory = MetaModelFactory(
        config, recipe.changed("lora", quantize=None).changed("compute", recompute_layers=0), whole_layers
    )
    try:
        model = factory.policy() if is_policy else factory.scorer()
    except (ImportError, LookupError, AttributeError, TypeError, ValueError) as error:
        raise BadInput(
            f"{name} cannot be built on this stack: {str(error).strip()}",
            "docs/reference/models.md lists the types that are tested.",
            cause="cannot_build",
        ) from error
    network, text, family = model.network, config.get_text_config(), STACK.vision_family(config)
    trained = [each for each in network.parameters() if each.requires_grad]
    trainable, layers = sum(each.numel() for each in trained), network.backbone.layers
    everything = sum(each.numel() for each in {*model.module.parameters(), *network.parameters()})
    width = model.module.get_input_embeddings().embedding_dim
    mlp_width = getattr(text, "intermediate_size", None)
    shape = Shape(
        trainable=trainable,
        frozen=everything - trainable,
        quantized=sum(each.weight.numel() for each in quantizable(layers).values()) if recipe.lora.quantize else 0,
        layers=len(layers),
        width=width,
        key_width=_key_width(text, width),
        mlp_width=mlp_width if isinstance(mlp_width, int) else 4 * width,
        is_gated=True,
        matrices=tuple(each.numel() for each in trained if each.ndim > 1),
        vocabulary=network.head.out_features if isinstance(network, Policy) else 0,
        image_tokens=min(family.image_tokens(config), recipe.model.max_image_tokens or 2**31) if family else 0,
        pixels_per_token=family.pixels_per_token(config) if family else 0,
        saved_per_token=_saved_per_token(network, text, recipe, computation),
        shares_prefix=computation.shares_prefix,
        has_experts=has_experts(layers),
        in_layers=sum(each.numel() for each in layers.parameters()),
        by_layer=tuple(sum(each.numel() for each in unit) for unit in model.units[1:]),
    )
    return ModelFacts(shape=shape, computation=computation)


def _key_width(text_config: Any, width: int) -> int:
    heads, key_heads = (getattr(text_config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if not (isinstance(heads, int) and isinstance(key_heads, int)):
        return width
    return key_heads * int(getattr(text_config, "head_dim", None) or width // heads)


def _saved_per_token(network: Network, text_config: Any, recipe: Recipe, computation: Computation) -> int | None:
    """Returns the activation bytes of one layer for one token, or None if the model cannot run without real values."""
    shrink = 1 + (PREFIX + SUFFIXES[0]) // (getattr(text_config, "max_position_embeddings", None) or 2**31)
    sequences = [[0] * (PREFIX // shrink) + [1 + index] * (each // shrink) for index, each in enumerate(SUFFIXES)]
    pack, has_gpu = pack_rows([sequences]), bool(recipe.compute.gpus)
    tokens = len(pack.token_ids) if computation.shares_prefix else sum(map(len, sequences))
    with device_kernels(recipe), MemoryTracker(has_gpu) as tracker, torch.enable_grad():
        tracker.assign([*network.parameters(), *network.buffers()], "weights")
        tracker.use = "activations"
        try:
            states = network.train().backbone(pack.to(DEVICE), only_last=True)
        except Exception:  # it branches on values, which the meta device does not have
            return None
        return int(tracker.live_bytes("activations") - states.nbytes) // (tokens * len(network.backbone.layers))
