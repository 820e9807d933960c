"""Chooses the files that make up a base model. The trainer sees these and no others."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.architectures.scorer_layouts import HEAD_FILE, WEIGHT_FILES, backbone_config
from core.architectures.table import architecture_of
from core.architectures.tiny import TINY_CONFIG
from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.base.hashing import sha256_of_file
from core.protocol.export import METADATA_FILE
from core.protocol.run_folder import RunFolder
from core.recipe.schema import TINY_MODEL, ModelSection
from core.recipe.sources import is_local
from harness.console.reporter import Reporter
from harness.console.units import byte_size
from harness.host.input_files import InputFile
from harness.host.pins import Manifest, find_manifest, hash_and_verify
from harness.inputs.hub import open_hub_repo
from harness.inputs.places import Place, open_folder
from harness.receipts.statement import OUR_FIELD, Receipt

SETTINGS_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    METADATA_FILE,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    place: Place
    manifest: Manifest | None
    config: dict[str, Any]
    parent: dict[str, str] | None = None
    """The Scorewright run that produced this model, if any."""

    def settings_files(self) -> dict[str, Path]:
        """Fetches the config, tokenizer and processor files, which are all that tokenizing needs."""
        return {name: self.place.fetch(name) for name in SETTINGS_FILES if name in self.place.names}

    def files(self) -> dict[str, Path]:
        names = [name for name in (*SETTINGS_FILES, HEAD_FILE) if name in self.place.names]
        files = {name: self.place.fetch(name) for name in sorted(names + self._weight_names())}
        if self.manifest is None and not any(name in files for name in VOCABULARY_FILES):
            raise BadInput(f"{self.name} has no tokenizer.", "Save the model's tokenizer or processor beside it.")
        for path in files.values():
            if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
                raise BadInput(f"{path} is a Git LFS pointer, and not the file itself.", "Run `git lfs pull` there.")
        return files

    def verified_files(self, reporter: Reporter) -> list[InputFile]:
        files = self.files()
        reporter.stage(f"Hashing the base model ({byte_size(sum(path.stat().st_size for path in files.values()))})")
        if self.manifest is None:
            return hash_and_verify(files, {}, ())
        # A manifest from sha256sum may list files that no run reads, such as the README.
        expected = {
            name: digest for name, digest in self.manifest.files.items() if name in (*files, *SETTINGS_FILES, HEAD_FILE)
        }
        weights = [name for name in files if name.endswith((".safetensors", ".bin"))]
        return hash_and_verify(files, expected, files if self.manifest.complete else weights)

    def _weight_names(self) -> list[str]:
        first = next((name for name in WEIGHT_FILES if name in self.place.names), None)
        if first is None:
            raise BadInput(f"{self.name} has no weights.", f"It needs one of: {', '.join(WEIGHT_FILES)}.")
        if not first.endswith(".json"):
            return [first]
        weight_map = read_json_object(self.place.fetch(first)).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise BadInput(f"{first} of {self.name} has no weight_map.", "Fetch the model again.")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if shard not in self.place.names or "/" in shard:
                raise BadInput(
                    f"{first} of {self.name} names {shard}, which is not beside it.", "Fetch the model again."
                )
        return [first, *shards]


def open_model(settings: ModelSection, reporter: Reporter) -> ModelFiles:
    """Opens a model by reading only its config, so an unsupported architecture is refused before weights download."""
    source = settings.source
    manifest = find_manifest("models", settings.pin, source, settings.revision)
    parent = None
    place: Place
    if not is_local(source):
        place = open_hub_repo(source, "model", settings.revision, manifest, reporter)
    elif not Path(source).is_dir():
        raise BadInput(
            f"model.source: there is no folder {source}.", "Name a model's folder, or a hub id as owner/name."
        )
    elif settings.revision:
        raise BadInput(
            f"model.revision is set, and {source} is a folder.", "Set it to null. Use model.pin to pin a folder."
        )
    else:
        folder = model_folder(Path(source))
        place = open_folder(folder, deep=False)
        if subjects := _subjects_of(folder / "receipt.json"):
            parent = {
                "invocation": Receipt.read(folder / "receipt.json").invocation,
                "receipt_sha256": sha256_of_file(folder / "receipt.json"),
            }
            manifest = manifest or Manifest(source=source, files=subjects)
    if "config.json" not in place.names:
        raise BadInput(f"{source} has no config.json.", "Name the folder that `save_pretrained` wrote.")
    config = read_json_object(place.fetch("config.json"))
    architecture_of(backbone_config(config).get("model_type"), source)
    if config.get("quantization_config"):
        raise BadInput(
            f"{source} is quantized already.", "Use the original model, and quantize it with lora.quantize or --bits."
        )
    return ModelFiles(source, place, manifest, config, parent)


def config_of(settings: ModelSection, reporter: Reporter) -> dict[str, Any]:
    """Returns the model's config. It comes from the pin if the pin has it, which avoids a download."""
    if settings.source == TINY_MODEL:
        return TINY_CONFIG
    pin = (
        None if is_local(settings.source) else find_manifest("models", settings.pin, settings.source, settings.revision)
    )
    return dict(pin.facts["config"]) if pin and "config" in pin.facts else open_model(settings, reporter).config


def model_folder(folder: Path) -> Path:
    """Returns the folder that holds the model: `folder` itself, or its model/ if it is a run folder."""
    run = RunFolder(folder)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise BadInput(f"{folder} is an adapter, not a full model.", "Name the run, whose model/ has it merged in.")
    if (folder / "config.json").exists() or not (run.log.exists() or run.receipt.exists()):
        return folder
    if not run.model.is_dir():
        raise BadInput(
            f"the run {folder} has not finished, so it has no model.", "Finish it with `scorewright resume`."
        )
    return run.model


def _subjects_of(receipt: Path) -> dict[str, str]:
    """Returns the model's file hashes from its receipt, to serve as its pin. Empty without a Scorewright receipt."""
    statement = read_json_object(receipt) if receipt.exists() else {}
    if OUR_FIELD not in statement.get("predicate", {}):
        return {}
    subjects = {each["name"]: each["digest"]["sha256"] for each in statement["subject"]}
    return {name.removeprefix("model/"): digest for name, digest in subjects.items() if name.startswith("model/")}
