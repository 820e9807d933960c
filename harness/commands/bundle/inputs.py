"""Lays out a run's models, data and images in a bundle, so that the recipe reads the same rows from there."""

import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path

from core.base.inside_path import is_inside
from core.data.reader import SampleReader
from core.recipe.data_sections import key_of_part
from core.recipe.schema import Recipe
from core.recipe.sources import is_local, separate_split, sources_of, value_of
from harness.commands.bundle.contents import Item, Items
from harness.data.staging import GatheredData, RecordedData, gather_data, image_name, receipt_folders
from harness.host.input_files import InputFile, hash_files
from harness.inputs.model import open_model
from harness.inputs.scorers import find_for_role, named_scorers
from harness.launch.session import Session
from harness.provenance.artifacts import Artifacts
from harness.provenance.bundle_manifest import INPUTS
from harness.provenance.input_locations import folder_of_key, is_built_in
from harness.training.resume.checks import refuse_other_inputs


@dataclass
class BundledInputs:
    artifacts: Artifacts
    recipe: Recipe
    """With this host's paths."""
    session: Session
    sources: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    moved_images: dict[str, dict[str, str]] = field(default_factory=dict)
    """These three are the manifest's `sources`, `inputs` and `moved_images`."""

    def model(self) -> Items:
        """Returns the base model, and the scorers of an RL run."""
        recipe, reporter = self.recipe, self.session.reporter
        models = {} if is_built_in(recipe.model.source) else {"model.source": open_model(recipe.model, reporter)}
        revisions = self.artifacts.receipt.record.scorer_revisions
        for role, names in named_scorers(recipe).items():
            models |= {
                f"{role}.model[{index}]": find_for_role(role, name, reporter, revisions)
                for index, name in enumerate(names)
            }
        files = {folder_of_key(key): model.verified_files(reporter) for key, model in models.items()}
        for folder in dict.fromkeys(each.partition("/")[0] for each in files):
            self._refuse_other(folder, files)
        items: Items = {}
        for key, model in models.items():
            folder, recorded = folder_of_key(key), sources_of(self.artifacts.receipt.recipe)[key] or ""
            home, own = "model" if key == "model.source" else folder, files[folder]
            root = self.sources[key] = f"{INPUTS}/{home}/{_folder_name(recorded)}"
            self.places |= {f"{folder}/{file.name}": f"{root}/{file.name}" for file in own}
            if model.lineage.parent:  # with its receipt and card, so that `verify` can follow the chain
                others = set(model.place.names) - {file.name for file in own}
                own += hash_files({name: model.place.fetch(name) for name in sorted(others)})
            items |= {f"{root}/{file.name}": Item.copy(file) for file in own}
        return items

    def data(self) -> Items:
        receipt, session, settings = self.artifacts.receipt, self.session, self.recipe.data
        sources = {key: source for key, source in sources_of(self.recipe).items() if source and key != "data.pin"}
        if all(is_built_in(source) for key, source in sources.items() if key.startswith("data.")):
            return {}
        # The receipt tells whether images were read, so the model need not be here.
        counts = (each.get("images") for each in (receipt.record.data or {}).values() if isinstance(each, dict))
        takes_images, known = bool(receipt.inputs_in("pictures")) or any(counts), (receipt, self.artifacts.moved_images)
        places, sft = (session.run.work, session.cache, session.reporter), None
        data = gather_data(SampleReader(receipt.kind, self.recipe, takes_images), *places, RecordedData.of(*known))
        if settings.sft:
            reader = SampleReader("sft", self.recipe.for_sft_term(), takes_images)
            sft = gather_data(reader, *places, RecordedData.of_sft(*known))
        for folder, by_split in receipt_folders(data, sft).items():
            self._refuse_other(folder, {f"{folder}/{split}": files for split, files in by_split.items()})
        parts: list[tuple[str, GatheredData, str]] = [(part, data, part) for part in data.files]
        parts += [("sft", sft, "train")] if sft else []
        held = (part for part in parts if not is_built_in(sources[key_of_part(part[0])]))
        return {name: item for part in held for name, item in self._split(*part).items()}

    def _split(self, split: str, data: GatheredData, read_as: str) -> Items:
        files, home = data.files[read_as], f"{INPUTS}/{split}"
        place, split_name = separate_split(value_of(self.recipe, key := key_of_part(split)))
        if not is_local(place) or Path(place).is_dir():
            root = f"{home}/{_folder_name(place)}"
            self.sources[key] = f"{root}:{split_name}" if split_name else root
        else:
            root, is_deep = f"{home}/files", any("/" in file.name for file in files)
            pattern = files[0].name if len(files) == 1 and not is_deep else Path(place).name
            self.sources[key] = f"{root}/**/{pattern}" if is_deep else f"{root}/{pattern}"
        items = {f"{root}/{file.name}": Item.copy(file) for file in files}
        self.places |= {f"data/{split}/{file.name}": f"{root}/{file.name}" for file in files}

        displaced = set()
        for image in data.images[read_as]:
            name = posixpath.normpath(f"{root}/{image.name}")
            if name in items and items[name].sha256 != image.sha256:  # a path with .. can land on another file
                name = f"{home}/{image.sha256}"
                displaced.add(image.name)
            items[name], self.places[f"pictures/{split}/{image.name}"] = Item.copy(image), name
        for named in (each for each in data.staged.images if each.part == read_as and each.sha256):
            if not is_inside(named.written) or "\\" in named.written or image_name(named) in displaced:
                moved = self.moved_images.setdefault(f"{split}/{named.data_file}", {})
                moved[named.written] = self.places[f"pictures/{split}/{image_name(named)}"]
        return items

    def _refuse_other(self, folder: str, found: dict[str, list[InputFile]]) -> None:
        receipt = replace(self.artifacts.receipt, inputs={})
        for subfolder, files in found.items():
            receipt.add_inputs(subfolder, files)
        refuse_other_inputs(self.artifacts.receipt, receipt, folder)


def _folder_name(source: str) -> str:
    """Keeps a source's own name where it can, since a model card shows it."""
    name = Path(source).name
    return name if is_inside(name) else "files"
