"""`scorewright pin`: makes a manifest of the hashes of a model's or a data set's files."""

from pathlib import Path

from core.architectures.scorer_layouts import PEFT_FILES
from core.base.errors import BadInput, NoResources
from core.base.hashing import sha256_of_files
from core.recipe.schema import ModelSection
from core.recipe.sources import anchor_source, is_local, logical_name
from core.rows.images import IMAGE_SUFFIXES
from harness.host.outputs import KNOWN_SUFFIXES
from harness.host.pins import Manifest
from harness.inputs.data import READABLE, in_split
from harness.inputs.hub import Folder, HubRepo, Place, open_folder, open_hub_repo
from harness.inputs.model import open_model
from harness.report.blocks import CommandResult, Report, Text
from harness.report.reporter import Reporter
from harness.report.terminal import plural


def write_pin(source: str, out: Path, revision: str | None, is_data: bool, reporter: Reporter) -> CommandResult:
    name = out.name.lower()
    if name.endswith(KNOWN_SUFFIXES) and not name.endswith((".json", ".yaml", ".yml", ".txt")):  # JSON is all these
        hint = f"In place of {out}, name a .json file."
        raise BadInput(f"a pin cannot be written as {out.suffix}.", hint, cause="wrong_suffix")
    if out.exists():
        hint = "Delete it, or name another file."
        raise BadInput(f"{out} already exists, and a pin is never overwritten.", hint, cause="output_exists")
    manifest = make_manifest(source, revision, is_data, reporter)
    out.parent.mkdir(parents=True, exist_ok=True)
    manifest.write(out)
    key = "model.pin" if "config" in manifest.facts else "data.pin"
    pinned = f"Pinned {plural(len(manifest.files), 'file')}. To make a run check these hashes, add {key}={out}"
    return CommandResult(Report([Text(pinned)]))


def make_manifest(source: str, revision: str | None, is_data: bool, reporter: Reporter) -> Manifest:
    source = anchor_source("source", source, Path.cwd())
    path = Path(source)
    if (
        is_local(source)
        and path.exists()
        and not any((path / name).exists() for name in ("config.json", PEFT_FILES[0]))
    ):
        is_data = True
    if not is_data:
        model = open_model(ModelSection(source=source, revision=revision), reporter)
        files = sha256_of_files(model.files())
        return Manifest(
            source=logical_name(source), revision=model.place.revision, files=files, facts={"config": model.config}
        )
    place: Place
    if not is_local(source):
        place = open_hub_repo(source, "dataset", revision, None, reporter)
    else:
        place = Folder(path.parent, [path.name]) if path.is_file() else open_folder(path, deep=True)
    if not (names := in_split(place.names, None)):
        problem = f"{source} is not a model's folder, as it has no config.json, and it holds no data file."
        raise BadInput(problem, READABLE, cause="no_data_file")
    names += [name for name in place.names if name.lower().endswith(IMAGE_SUFFIXES)]
    if isinstance(place, HubRepo) and not place.is_listed:
        raise NoResources(
            f"the hub cannot be reached, and the local cache may hold only part of {source}.",
            "Pin it where the hub can be reached, or pin a folder that you know is complete.",
            cause="unlisted_cache",
        )
    files = sha256_of_files({name: place.fetch(name) for name in names})
    return Manifest(source=logical_name(source), revision=place.revision, files=files)
