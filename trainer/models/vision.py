"""What the vision families share. They export as their base class, with the head in a file beside it."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from core.architectures.scorer_layouts import HEAD_FILE, SAFE_RLHF_V_HEAD, SAFE_RLHF_V_PREFIX
from core.base.errors import BadInput
from core.data.problems import RowProblem
from core.data.rows import Turns
from core.recipe.schema import ModelSection
from trainer.models.decoder import Decoder
from trainer.models.families import module_of
from trainer.models.family import Family, Sizes, family_class, with_fixed_date
from trainer.models.networks import Network, Policy, Scorer
from trainer.models.tokenizer import ConversationTokenizer
from trainer.models.vision_encoder import ImageEncoder
from trainer.models.weights import LOCAL_ONLY, Weights, load_model, read_weights, weight_names


class VisionFamily(Family):
    card_template = "vision.md"
    model_class: ClassVar[Any]
    template_writes_bos = False

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        super().__init__(folder, settings)
        module_of(self.config.text_config.model_type, f"the language model of {settings.source}")
        self.processor = AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)
        if not hasattr(self.processor, "image_processor") or not self.processor.chat_template:
            raise BadInput(
                f"{settings.source} has no processor with a chat template.",
                "Add the model's preprocessor_config.json and chat_template.json, or take a newer revision.",
            )
        self.processor.chat_template = with_fixed_date(self.processor.chat_template)
        self.image_token = str(self.processor.image_token)
        tokenizer = self.processor.tokenizer
        self.tokenizer = ConversationTokenizer(tokenizer, (self.image_token,))
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)

    @abstractmethod
    def image_text(self, width: int, height: int) -> str:
        """What the processor puts in the place of one image."""

    @staticmethod
    @abstractmethod
    def parts(model: Any) -> tuple[Any, ImageEncoder]:
        """The model's language model, without its LM head, and its image encoder."""

    @classmethod
    def _body(cls, model: Any) -> tuple[Decoder, ImageEncoder]:
        language_model, image_encoder = cls.parts(model)
        language = family_class(model.config.text_config.model_type, "the language model")
        return language.decoder_class(language_model), image_encoder

    def render(self, turns: Turns, image_sizes: Sizes) -> str:
        messages = [{"role": turn.role, "content": [_part(part) for part in turn.parts]} for turn in turns]
        text, *after_images = self.processor.apply_chat_template(messages).split(self.image_token)
        if len(after_images) != len(image_sizes):
            raise RowProblem(None, f"the model's chat template does not write one {self.image_token} for each image.")
        for size, following in zip(image_sizes, after_images, strict=True):
            text += self.image_text(*size) + following
        return str(text)

    @property
    def vision_cost(self) -> float:
        tower, text = self.config.vision_config, self.config.text_config
        patches = getattr(self.config, "scale_factor", 1) ** 2
        forward_only = tower.num_hidden_layers * tower.hidden_size**2 / 3
        return float(patches * forward_only / (text.num_hidden_layers * text.hidden_size**2))

    def load(self, dtype: torch.dtype, device: torch.device, seed: int | None) -> Scorer:
        source: Path | Weights = self.folder
        offset = 0.0
        if (self.folder / HEAD_FILE).exists():
            head = load_file(self.folder / HEAD_FILE)["weight"]
        elif SAFE_RLHF_V_HEAD in weight_names(self.folder):
            weights = read_weights(self.folder)
            head, offset = weights.pop(SAFE_RLHF_V_HEAD), weights.pop("score_head.bias", torch.zeros(1)).item()
            source = {name.removeprefix(SAFE_RLHF_V_PREFIX): weights.pop(name) for name in list(weights)}
        else:
            head = self._new_head(seed)
        if offset and seed is not None:
            raise BadInput("the model's score head has a bias, and ours has none.", "It can score, and cannot train.")
        self.model, _ = load_model(self.model_class, source, self.config, dtype, device)
        return Scorer(*self._body(self.model), head, offset)

    def load_policy(self, dtype: torch.dtype, device: torch.device) -> Policy:
        self.model, _ = load_model(self.model_class, self.folder, self.config, dtype, device)
        return Policy(*self._body(self.model), self.model.get_output_embeddings())

    @classmethod
    def skeleton(cls, config: Any, is_policy: bool) -> tuple[Any, Network]:
        model = cls.model_class(config)
        if is_policy:
            return model, Policy(*cls._body(model), model.get_output_embeddings())
        return model, Scorer(*cls._body(model), torch.empty(1, config.text_config.hidden_size))

    def save(self, network: Network, folder: Path) -> None:
        self.save_beside_adapter(network, folder)
        self._save_model(folder, self._plain_weights())

    def save_beside_adapter(self, network: Network, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        if isinstance(network, Scorer):
            save_file({"weight": network.head.weight.detach().to("cpu", copy=True)}, folder / HEAD_FILE)


def _part(part: str | None) -> dict[str, str]:
    return {"type": "image"} if part is None else {"type": "text", "text": part}
