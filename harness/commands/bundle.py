"""Plans a bundle, and then writes it."""

import posixpath
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from core.base.documents import is_inside
from core.base.errors import BadInput, NoResources
from core.base.hashing import sha256_of_files
from core.reading.reader import SampleReader
from core.recipe.data_sections import key_of_part
from core.recipe.schema import Recipe
from core.recipe.sources import is_local, separate_split, sources_of, value_of
from harness.data.staging import GatheredData, RecordedData, gather_data, image_name, receipt_folders
from harness.host.folders import refuse_used, staged
from harness.host.input_files import InputFile, hash_files
from harness.host.machine import free_disk
from harness.host.paths import DEFAULT_STACK, STACKS, Stack
from harness.host.source import Source, archive_of, read_source, source_digest, source_files, stage_source
from harness.inputs.input import input_keys, is_built_in
from harness.inputs.model import open_model
from harness.inputs.scorers import find_for_role, named_scorers
from harness.launch.session import Session
from harness.provenance.artifacts import (
    BUNDLE_MANIFEST,
    BUNDLER,
    INPUTS,
    LOCKS,
    WHEELS,
    Artifacts,
    BundledFile,
    BundleManifest,
)
from harness.provenance.input_locations import Locations, ask_for_missing, locate_inputs, with_local_inputs
from harness.provenance.runs import live_status
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size
from harness.run.releases import RECORDED, SourceIsMissing, find_sources
from harness.run.resume import refuse_other_inputs
from harness.runtimes.base import READY_IMAGE
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.registry import image_runtime
from harness.runtimes.venv import BUILD_LOCK, HOST_LOCK, OUR_PYTHON
from harness.runtimes.wheels import distributions_of

# A bundle's files, planned with their sizes before any of them is written.


@dataclass(frozen=True)
class Item:
    size: int
    write: Callable[[Path], object]
    sha256: str | None = None
    """The hash that the file must have once it is written, if that is known."""
    origin: str = ""

    @classmethod
    def copy(cls, file: InputFile) -> "Item":
        return cls(file.size, lambda target: shutil.copyfile(file.path, target), file.sha256, str(file.path))

    @classmethod
    def of_bytes(cls, content: bytes) -> "Item":
        return cls(len(content), lambda target: target.write_bytes(content))


Items = dict[str, Item]
"""By path in the bundle."""


# Lays out a run's models, data and images in a bundle, so that the recipe reads the same rows from there.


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
        folders = {key.name: key.folder for key in input_keys(recipe)}
        files = {folders[key]: model.verified_files(reporter) for key, model in models.items()}
        for folder in dict.fromkeys(each.partition("/")[0] for each in files):
            self._refuse_other(folder, files)
        items: Items = {}
        for key, model in models.items():
            folder, recorded = folders[key], sources_of(self.artifacts.receipt.recipe)[key] or ""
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


# The software in a bundle: each release's source and locks, and the wheels or the image that they run on.


def source_items(sources: dict[str, Source], stack: Stack) -> Items:
    """The first of `sources` is the installed one."""
    items = {f"source/{digest}.zip": Item.of_bytes(archive_of(source)) for digest, source in sources.items()}
    items[BUNDLER] = Item.of_bytes(archive_of(next(iter(sources.values()))))
    for digest, source in sources.items():
        for name, content in _locks(source, HOST_LOCK, BUILD_LOCK, stack.lock_name).items():
            items[f"{LOCKS}/{digest[:16]}/{name}"] = Item.of_bytes(content)
    return items


def package_items(sources: dict[str, Source], stack: Stack, runtime: RuntimeChoice, session: Session) -> Items:
    """The host's own packages always come as wheels, so that Scorewright itself can be installed from the bundle."""
    items, names = {}, [HOST_LOCK]
    if runtime == "venv":
        names += [BUILD_LOCK, stack.lock_name]
    else:
        if not (built := image_runtime(runtime)).has_image():
            raise NoResources(
                f"there is no {runtime} image to put in the bundle.",
                f"Build it with `scorewright image --runtime {runtime}`, or name one with {READY_IMAGE}.",
            )
        built.build(stage_source(session.run.work / "source"), None, session.reporter)
        items[built.image_file] = Item(built.image_bytes(), built.save_image)
    session.reporter.stage("Listing the packages")
    for lock in {content for source in sources.values() for content in _locks(source, *names).values()}:
        for file in distributions_of(lock.decode(errors="replace")):
            items[f"{WHEELS}/{file.file_name}"] = Item(
                file.size, file.download, file.sha256, "the package index's copy"
            )
    return items


def _locks(source: Source, *names: str) -> dict[str, bytes]:
    return {name: source[f"pins/{name}"] for name in names if f"pins/{name}" in source}


@dataclass(frozen=True)
class BundlePlan:
    parts: dict[str, Items]
    manifest: BundleManifest
    """Its `files` are filled in as they are written."""

    @property
    def sizes(self) -> dict[str, int]:
        return {part: sum(item.size for item in items.values()) for part, items in self.parts.items()}


def refuse_target(out: Path, artifacts: Artifacts) -> None:
    refuse_used(out)
    if artifacts.form != "receipt" and out.resolve().is_relative_to(artifacts.home.root):
        raise BadInput(f"{out} is inside the folder being bundled.", "Name another folder with --out.")


def plan_bundle(
    artifacts: Artifacts,
    moved: Locations,
    without: list[str],
    runtime: RuntimeChoice,
    source: str | None,
    session: Session,
) -> BundlePlan:
    receipt = artifacts.receipt
    if live_status(artifacts.home) or receipt.record.status == "running" or not receipt.record.steps_done:
        raise BadInput(
            "the run is still running, died, or has no updates, so there is nothing final to replay.",
            "Bundle it once it has ended. `scorewright runs` shows how it is doing.",
        )
    recipe = with_local_inputs(receipt.recipe, artifacts.home, receipt, locate_inputs(artifacts, moved))
    needed = [key.name for key in input_keys(recipe) if ("model" if key.type.is_model else "data") not in without]
    ask_for_missing(recipe, receipt, needed)
    stack = STACKS.get(receipt.recipe.model.stack, DEFAULT_STACK)
    sources, inputs = _sources(artifacts, source, session.reporter), BundledInputs(artifacts, recipe, session)
    planners: dict[str, Callable[[], Items]] = {
        "receipt": lambda: _receipt_items(artifacts),
        "source": lambda: source_items(sources, stack),
        "data": inputs.data,
        "model": inputs.model,
        "packages": lambda: package_items(sources, stack, runtime, session),
    }
    parts = {part: planner() for part, planner in planners.items() if part not in without}
    manifest = BundleManifest(
        invocation=receipt.invocation,
        runtime=None if "packages" in without else runtime,
        python=OUR_PYTHON,
        left_out=sorted(set(without)),
        sources=inputs.sources,
        inputs=inputs.places,
        moved_images=inputs.moved_images,
        files={},
    )
    return BundlePlan(parts, manifest)


def _receipt_items(artifacts: Artifacts) -> Items:
    paths = {"receipt.json": artifacts.receipt_path}
    if artifacts.form != "receipt" and (envelope := artifacts.folder / artifacts.home.envelope.name).exists():
        paths[envelope.name] = envelope
    if (metrics := artifacts.home.metrics).exists() and artifacts.form != "receipt":
        paths[metrics.name] = metrics
    files = {file.name: file for file in hash_files(paths)}
    if metrics.name in files and files[metrics.name].sha256 != artifacts.receipt.subjects.get(metrics.name):
        raise BadInput("metrics.jsonl does not match the receipt.", "`scorewright verify` lists every difference.")
    return {name: Item.copy(file) for name, file in files.items()}


def _sources(artifacts: Artifacts, choice: str | None, reporter: Reporter) -> dict[str, Source]:
    """Returns the installed source, which can read the bundle, and the source of each attempt that trained."""
    installed = read_source(source_files())
    attempts = [attempt for attempt in artifacts.receipt.record.attempts if attempt.has_trained]
    try:
        recorded = find_sources(choice or RECORDED, artifacts.home, attempts)
    except SourceIsMissing as error:
        if choice:
            raise
        reporter.note(f"warning: the bundle will have only the installed source, because {error.problem} {error.hint}")
        recorded = {}
    return {source_digest(installed): installed} | recorded


def write_bundle(plan: BundlePlan, out: Path, reporter: Reporter) -> int:
    """Returns the number of bytes written."""
    if (free := free_disk(out)) < (needed := sum(plan.sizes.values())):
        problem = f"the bundle needs {byte_size(needed)}, and the disk of {out} has {byte_size(free)} free."
        raise NoResources(problem, "Free some space, or name another folder with --out.")
    with staged(out) as folder:
        for part, items in plan.parts.items():
            if items:
                reporter.stage(f"Writing the {part} ({byte_size(plan.sizes[part])})")
                plan.manifest.files |= _write(items, folder)
        plan.manifest.write(folder / BUNDLE_MANIFEST)
    return sum(file.bytes for file in plan.manifest.files.values())


def _write(items: Items, folder: Path) -> dict[str, BundledFile]:
    for name, item in items.items():
        if not is_inside(name):
            raise BadInput(f"the receipt names an input {name}, which would lie outside the bundle.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        item.write(folder / name)
    hashes = sha256_of_files({name: folder / name for name in items})
    for name, item in items.items():
        if item.sha256 not in (None, hashes[name]):
            raise BadInput(f"{name}, from {item.origin}, does not have the hash that it should.", "Run this again.")
    return {name: BundledFile(bytes=(folder / name).stat().st_size, sha256=hashes[name]) for name in items}
