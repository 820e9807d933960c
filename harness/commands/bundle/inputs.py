"""Lays out a run's base model, data and images in a bundle, so that the recipe reads the same rows from there."""

import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path

from core.base.inside_path import is_inside
from core.data.reader import SampleReader
from core.data.rows import Split
from core.recipe.schema import Recipe
from core.recipe.sources import is_local, separate_split
from harness.commands.bundle.contents import Item, Items
from harness.data.staging import GatheredData, RecordedData, gather_data, image_name
from harness.host.input_files import InputFile, hash_files
from harness.inputs.model import open_model
from harness.launch.session import Session
from harness.provenance.artifacts import Artifacts
from harness.provenance.bundle_manifest import INPUTS
from harness.provenance.input_locations import is_built_in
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
        if is_built_in(self.recipe.model.source):
            return {}
        model = open_model(self.recipe.model, self.session.reporter)
        files = model.verified_files(self.session.reporter)
        self._refuse_other("base-model", {"base-model": files})
        root = self.sources["model.source"] = (
            f"{INPUTS}/model/{_folder_name(self.artifacts.receipt.recipe.model.source)}"
        )
        self.places |= {f"base-model/{file.name}": f"{root}/{file.name}" for file in files}
        if model.parent:  # with its receipt and card, so that `verify` can follow the chain
            others = set(model.place.names) - {file.name for file in files}
            files += hash_files({name: model.place.fetch(name) for name in sorted(others)})
        return {f"{root}/{file.name}": Item.copy(file) for file in files}

    def data(self) -> Items:
        receipt, session = self.artifacts.receipt, self.session
        if all(is_built_in(source) for source in (self.recipe.data.train, self.recipe.data.eval) if source):
            return {}
        # The receipt tells whether images were read, so the model need not be here.
        counts = (each.get("images") for each in (receipt.record.data or {}).values() if isinstance(each, dict))
        reader = SampleReader(receipt.kind, self.recipe, bool(receipt.inputs_in("pictures")) or any(counts))
        recorded = RecordedData.of(receipt, self.artifacts.moved_images)
        data = gather_data(reader, session.run.work, session.cache, session.reporter, recorded)
        for folder, by_split in (("data", data.files), ("pictures", data.images)):
            self._refuse_other(folder, {f"{folder}/{split}": files for split, files in by_split.items()})
        splits = (split for split in data.files if not is_built_in(getattr(self.recipe.data, split)))
        return {name: item for split in splits for name, item in self._split(split, data).items()}

    def _split(self, split: Split, data: GatheredData) -> Items:
        files, home = data.files[split], f"{INPUTS}/{split}"
        place, split_name = separate_split(getattr(self.recipe.data, split))
        if not is_local(place) or Path(place).is_dir():
            root = f"{home}/{_folder_name(place)}"
            self.sources[f"data.{split}"] = f"{root}:{split_name}" if split_name else root
        else:
            root, is_deep = f"{home}/files", any("/" in file.name for file in files)
            pattern = files[0].name if len(files) == 1 and not is_deep else Path(place).name
            self.sources[f"data.{split}"] = f"{root}/**/{pattern}" if is_deep else f"{root}/{pattern}"
        items = {f"{root}/{file.name}": Item.copy(file) for file in files}
        self.places |= {f"data/{split}/{file.name}": f"{root}/{file.name}" for file in files}

        displaced = set()
        for image in data.images[split]:
            name = posixpath.normpath(f"{root}/{image.name}")
            if name in items and items[name].sha256 != image.sha256:  # a path with .. can land on another file
                name = f"{home}/{image.sha256}"
                displaced.add(image.name)
            items[name], self.places[f"pictures/{split}/{image.name}"] = Item.copy(image), name
        for named in (each for each in data.staged.images if each.split == split and each.sha256):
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
