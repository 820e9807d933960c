"""Opens a model's folder: its config, chat template and image processor. loading.py reads the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from core.architectures.scorer_layouts import backbone_config, is_classifier, is_scalar_model
from core.architectures.table import architecture_of
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.models.chat import Chat
from trainer.models.families.registry import family_of
from trainer.models.family import Family, TextFamily
from trainer.models.image_inputs import ImageInputs
from trainer.models.templates import text_chat, vision_chat
from trainer.models.weights import LOCAL_ONLY


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    family: Family
    saved_config: dict[str, Any]
    """config.json, as it is on disk."""
    config: Any
    processor: Any
    """transformers' processor, or for a text model its tokenizer."""
    chat: Chat
    images: ImageInputs | None = None

    @property
    def is_multimodal(self) -> bool:
        return self.images is not None

    @property
    def context_length(self) -> int:
        """The longest sequence that we compute exactly: it fits any sliding window, and needs no RoPE rescaling."""
        text = self.config.get_text_config()
        limits = [text.max_position_embeddings]
        has_window = architecture_of(text.model_type, "the language model").has_sliding_window
        if getattr(text, "use_sliding_window", has_window) and text.sliding_window:
            limits.append(text.sliding_window)
        scaling = getattr(text, "rope_scaling", None) or {}
        if scaling.get("rope_type", scaling.get("type")) == "longrope":
            limits.append(getattr(text, "original_max_position_embeddings", limits[0]))
        return int(min(limits))

    def pixels(self, images: Sequence[Image]) -> torch.Tensor | None:
        return self.images.pixels(images) if self.images and images else None


def open_pretrained(folder: Path, settings: ModelSection) -> Pretrained:
    try:
        return _open(folder, settings)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"transformers cannot read the config, tokenizer or processor of {settings.source}: {error}",
            "The model's folder needs all the files that `save_pretrained` writes for each of them.",
        ) from error


def _open(folder: Path, settings: ModelSection) -> Pretrained:
    saved = read_json_object(folder / "config.json")
    family = family_of(backbone_config(saved).get("model_type"), settings.source)
    if is_scalar_model(saved):
        config = AutoConfig.for_model(**backbone_config(saved))
    else:
        config = AutoConfig.from_pretrained(folder, **LOCAL_ONLY)

    if isinstance(family, TextFamily):
        if is_classifier(saved) and config.num_labels != 1:
            raise BadInput(
                f"{settings.source} is a classifier with {config.num_labels} labels.",
                "Use a language model, or a scorer with one label.",
            )
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **LOCAL_ONLY)
        return Pretrained(folder, family, saved, config, tokenizer, text_chat(tokenizer, is_scalar_model(saved)))

    architecture_of(config.text_config.model_type, f"the language model of {settings.source}")
    processor = AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)
    if not hasattr(processor, "image_processor") or not processor.chat_template:
        raise BadInput(
            f"{settings.source} has no processor with a chat template.",
            "Add the model's preprocessor_config.json and chat_template.json, or use a newer revision.",
        )
    images = family.image_inputs(processor, config, settings)
    chat = vision_chat(processor, images, family.ends_with_eos)
    return Pretrained(folder, family, saved, config, processor, chat, images)
