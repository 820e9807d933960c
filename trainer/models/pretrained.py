"""Opens a model's folder: its config, chat template and image processor. loading.py reads the weights."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL.Image import Image
from safetensors import SafetensorError
from transformers import AutoConfig

from core.architectures.scorer_layouts import (
    ADAPTER_CONFIG,
    APPLIED,
    BASE_METADATA,
    PEFT_FILES,
    backbone_config,
    is_scalar_model,
    kind_in_config,
    tensor_shapes,
)
from core.architectures.table import Architecture, architecture_of
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.kinds import Kind
from core.protocol.findings import Computation
from core.recipe.schema import ModelSection
from core.stored.export import METADATA_FILE, ExportMetadata
from trainer.batching.pixels import ImagePixels
from trainer.encoding.chat import Chat
from trainer.encoding.templates import pair_chat, text_chat, vision_chat
from trainer.encoding.vision import ImageInputs
from trainer.models.stacks.base import LOCAL_ONLY
from trainer.models.stacks.current import STACK

VOCABULARY_MATRIX = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|tok_embeddings|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)
ENCODER = Computation(
    shares_prefix=False, is_causal=False, why_unshared="it is an encoder, whose prompt attends to the response"
)


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    architecture: Architecture
    saved_config: dict[str, Any]
    """config.json, as it is on disk."""
    config: Any
    processor: Any
    """transformers' processor, or for a text model its tokenizer."""
    chat: Chat
    images: ImageInputs | None
    proved: Computation | None
    settings: ModelSection

    @property
    def is_multimodal(self) -> bool:
        return self.images is not None

    @property
    def is_adapted(self) -> bool:
        """Whether the model is a base with someone's adapter, which is merged in as it loads."""
        return (self.folder / ADAPTER_CONFIG).exists()

    @property
    def recorded_kind(self) -> Kind | None:
        """What Scorewright or safe-rlhf trained the model as. Other trainers do not record it."""
        path = self.folder / METADATA_FILE
        return ExportMetadata.read(path).kind if path.exists() else kind_in_config(self.saved_config)

    @property
    def is_merged_in_fp32(self) -> bool:
        """Whether the weights hold an update that rounding to the nearest bf16 would lose."""
        path = self.folder / (BASE_METADATA if self.is_adapted else METADATA_FILE)
        return path.exists() and bool(ExportMetadata.read(path).merged_in_fp32)

    @cached_property
    def computation(self) -> Computation:
        return self.proved or prove_computation(self.architecture, self.config)

    @property
    def context_length(self) -> int:
        """The longest sequence that we compute exactly. LongRoPE would rescale a whole pack for one longer sequence."""
        text = self.config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or sys.maxsize
        limits = [positions - self.architecture.unused_positions, *STACK.length_limits(text)]
        scaling = getattr(text, "rope_scaling", None) or {}
        if scaling.get("rope_type", scaling.get("type")) == "longrope":
            original = "original_max_position_embeddings"
            limits.append(getattr(text, original, None) or scaling.get(original, positions))
        return int(min(limits))

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return self.chat.stop_tokens

    @property
    def cost_of_image_token(self) -> float:
        """The vision encoder's work for one image token, where 1 is that of training the linear layers on a token."""
        if not (family := STACK.vision_family(self.config)):
            return 0.0
        encoder, text = self.config.vision_config, self.config.text_config
        patches = family.patches_per_token(self.config)
        layers = getattr(encoder, "depth", None) or encoder.num_hidden_layers
        forward_only = layers * getattr(encoder, "embed_dim", encoder.hidden_size) ** 2 / 3
        return float(patches * forward_only / (text.num_hidden_layers * text.hidden_size**2))

    @property
    def can_keep_features(self) -> bool:
        """Whether the vision encoder runs apart from the rest of the model, so that its output can be kept."""
        family = STACK.vision_family(self.config)
        return bool(family and family.tower_name(self.config))

    def pixels(self, images: Sequence[Image]) -> list[ImagePixels]:
        return list(map(self.images.pixels, images)) if self.images else []


def prove_computation(architecture: Architecture, config: Any) -> Computation:
    if architecture.is_encoder:
        return ENCODER
    if STACK.tested_computation:
        return STACK.tested_computation
    from trainer.models.proof import prove  # it needs torch

    return prove(STACK.language_model_class(config), config)


def open_pretrained(folder: Path, settings: ModelSection, proved: Computation | None = None) -> Pretrained:
    """`proved` is the inspect stage's result. Without it, the proof runs when the weights are first loaded."""
    try:
        return _open(folder, settings, proved)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"transformers cannot read the config, tokenizer or processor of {settings.source}: {error}",
            "The model's folder needs all the files that `save_pretrained` writes for each of them.",
            cause="unreadable_model",
        ) from error


def _open(folder: Path, settings: ModelSection, proved: Computation | None) -> Pretrained:
    saved = read_json_object(folder / "config.json")
    architecture = architecture_of(saved, settings.source)
    if is_scalar_model(saved):
        config = AutoConfig.for_model(**backbone_config(saved))
    else:
        config = STACK.config_to_load(AutoConfig.from_pretrained(folder, **LOCAL_ONLY))

    rows, images = config.get_text_config().vocab_size, None
    if (folder / ADAPTER_CONFIG).exists():
        rows = _adapters_embedding_rows(folder, rows)
    if family := STACK.vision_family(config):
        processor = STACK.open_processor(folder)
        if not hasattr(processor, "image_processor") or not processor.chat_template:
            raise BadInput(
                f"{settings.source} has no processor with a chat template.",
                "Add the model's preprocessor_config.json and chat_template.json, or use a newer revision.",
                cause="no_processor",
            )
        images = family.image_inputs(processor, config, settings)
        chat = vision_chat(processor, images, family.ends_with_eos, rows, settings, _named_eos(folder, config))
    elif (processor := STACK.open_tokenizer(folder, config)).chat_template or not architecture.is_encoder:
        chat = text_chat(processor, is_scalar_model(saved), rows, settings, _named_eos(folder, config))
    else:
        chat = pair_chat(processor, rows, getattr(config, "type_vocab_size", 0) > 1, settings)
    return Pretrained(folder, architecture, saved, config, processor, chat, images, proved, settings)


def _named_eos(folder: Path, config: Any) -> list[int]:
    path = folder / "generation_config.json"
    named = (read_json_object(path) if path.exists() else vars(config.get_text_config())).get("eos_token_id")
    return [each for each in (named if isinstance(named, list) else [named]) if isinstance(each, int)]


def _adapters_embedding_rows(folder: Path, rows_of_base: int) -> int:
    """Returns the size of the embedding that the adapter was trained with, as far as it has the rows."""
    path = adapter_weights_file(folder)
    if path.suffix == ".safetensors":
        shapes = {}
        with suppress(SafetensorError):  # loading says what is wrong
            shapes = dict(tensor_shapes(path))
    else:
        from torch import load

        shapes = {}
        with suppress(Exception):  # torch raises many classes for a damaged file
            shapes = {name: each.shape for name, each in load(path, "meta", weights_only=True).items()}
    if saved := [shape[0] for name, shape in shapes.items() if VOCABULARY_MATRIX.search(name) and len(shape) == 2]:
        return max(saved)
    tokens = read_json_object(folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    tokens = [each for own in tokens.values() for each in own] if isinstance(tokens, dict) else tokens
    return max([rows_of_base, *(each + 1 for each in tokens)])


def adapter_weights_file(folder: Path) -> Path:
    for name in PEFT_FILES[1:]:
        if (path := folder / (APPLIED + name)).exists():
            return path
    raise BadInput("the adapter has no weights.", f"It needs {PEFT_FILES[1]}.", cause="no_weights")
