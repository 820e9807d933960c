"""Plans a bundle, and then writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput, NoResources
from core.base.hashing import sha256_of_files
from core.base.inside_path import is_inside
from harness.commands.bundle.contents import Item, Items
from harness.commands.bundle.inputs import BundledInputs
from harness.commands.bundle.packages import package_items, source_items
from harness.console.reporter import Reporter
from harness.console.units import byte_size
from harness.host.input_files import hash_files
from harness.host.machine import free_disk
from harness.host.source import source_files
from harness.host.source_archive import Source, read_source, source_digest
from harness.host.stacks import DEFAULT_STACK, STACKS
from harness.host.staging_folder import refuse_used, staged
from harness.launch.session import Session
from harness.provenance.artifacts import Artifacts
from harness.provenance.bundle_manifest import BUNDLE_MANIFEST, BundledFile, BundleManifest
from harness.provenance.input_locations import (
    Sources,
    ask_for_missing,
    is_model_key,
    locate_inputs,
    movable_keys,
    with_local_inputs,
)
from harness.provenance.run_state import live_status
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.venv_builder import OUR_PYTHON
from harness.training.releases import RECORDED, SourceIsMissing, find_sources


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
    moved: Sources,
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
    needed = [key for key in movable_keys(recipe) if ("model" if is_model_key(key) else "data") not in without]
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
