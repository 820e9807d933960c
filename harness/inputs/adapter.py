"""A PEFT adapter as a model: its files are laid over those of its base model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from core.architectures.scorer_layouts import (
    APPLIED,
    BASE_METADATA,
    HEAD_FILE,
    PEFT_FILES,
    VALUE_HEAD_FILES,
    WEIGHT_FILES,
)
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from core.recipe.sources import anchor_source, is_local
from core.stored.export import METADATA_FILE, ExportMetadata
from harness.inputs.hub import Place

TOKENIZER_FILES = {
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "spm.model", "tokenizer.json", "tokenizer.model"),
    *("tokenizer_config.json", "vocab.json", "vocab.txt", "chat_template.jinja", "chat_template.json"),
}
PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}


def is_adapter(place: Place) -> bool:
    """A folder that also has a whole model's weights is that model, since the adapter may be merged into them."""
    return PEFT_FILES[0] in place.names and not any(name in place.names for name in WEIGHT_FILES)


@dataclass(frozen=True)
class AdaptedPlace:
    adapter: Place
    base: Place

    @property
    def revision(self) -> str | None:
        return self.adapter.revision

    @property
    def names(self) -> list[str]:
        return sorted(self._origins)

    def fetch(self, name: str) -> Path:
        return self._origins[name].fetch(METADATA_FILE if name == BASE_METADATA else name.removeprefix(APPLIED))

    def is_from_base(self, name: str) -> bool:
        return self._origins.get(name) is self.base

    @cached_property
    def _origins(self) -> dict[str, Place]:
        own = set(self.adapter.names)
        # The adapter was trained with its own tokenizer and processor, if it has them. The base's must not mix in.
        replaced = {METADATA_FILE, *(TOKENIZER_FILES if "tokenizer_config.json" in own else ())}
        replaced |= PROCESSOR_FILES if own & PROCESSOR_FILES else set()
        if not own & PROCESSOR_FILES and PROCESSOR_FILES & {*self.base.names}:
            replaced -= {"chat_template.json"}  # it belongs to the processor
        heads = {HEAD_FILE, *VALUE_HEAD_FILES}
        replaced |= heads if own & heads else set()
        origins: dict[str, Place] = {
            name: self.base for name in self.base.names if name not in {*replaced, *PEFT_FILES}
        }
        origins |= dict.fromkeys(own & replaced, self.adapter)
        if METADATA_FILE in self.base.names and ExportMetadata.read(self.base.fetch(METADATA_FILE)).merged_in_fp32:
            origins[BASE_METADATA] = self.base
        return origins | {APPLIED + name: self.adapter for name in own & {*PEFT_FILES}}


def base_of(adapter: Place, settings: ModelSection) -> ModelSection:
    """Returns the settings that open the adapter's base model."""
    config, name = adapter_config(adapter, PEFT_FILES[0], settings.source), settings.source
    if not any(file in adapter.names for file in PEFT_FILES[1:]):
        raise BadInput(f"the adapter {name} has no weights.", f"It needs {PEFT_FILES[1]}.", cause="no_weights")
    if settings.base:
        return ModelSection(source=settings.base, value_head=settings.value_head)
    named = str(config.get("base_model_name_or_path") or "")
    source = anchor_source("model.source", named, Path.cwd())
    if not named or not (Path(source).is_dir() if is_local(source) else "/" in source):
        raise BadInput(
            f"{name} is an adapter, and its base model{f', {named},' if named else ''} is not here.",
            "Name the base with model.base=. A Scorewright run's model/ has its adapter merged in.",
            cause="missing_base",
        )
    revision = None if is_local(source) else config.get("revision")
    return ModelSection(source=source, revision=revision and str(revision), value_head=settings.value_head)


def adapter_config(place: Place, file: str, name: str) -> dict[str, Any]:
    config = read_json_object(place.fetch(file))
    if config.get("peft_type") != "LORA":
        raise BadInput(
            f"{name} is an adapter of the type {config.get('peft_type')}, and only LORA is read.",
            "Merge it into its base model with peft, and name the result.",
            cause="unsupported_adapter",
        )
    return config
