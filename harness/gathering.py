"""Fetches and verifies a run's inputs, and stages its data, on the host."""

from dataclasses import dataclass
from pathlib import Path

from harness.inputs.data import DataSource, open_data
from harness.inputs.model import BaseModel, open_model
from harness.inputs.pins import InputFile
from harness.reporting import Reporter, plural
from trainer.data.reading import PairReader
from trainer.data.staging import StagedData, stage_data
from trainer.data.synthetic import write_synthetic_data
from trainer.errors import BadInput, listing
from trainer.job import SPLITS, Split
from trainer.recipe.schema import TINY_DATA, DataSection, ModelSection
from trainer.recipe.sources import separate_split


@dataclass(frozen=True)
class GatheredData:
    files: dict[Split, list[InputFile]]
    revision: str | None
    staged: StagedData


def gather_model(model: BaseModel, reporter: Reporter) -> list[InputFile]:
    files = model.verified_files(reporter)
    reporter.note(f"Model: {_describe_pins(files)}")
    return files


def open_built_model(folder: Path, settings: ModelSection, reporter: Reporter) -> BaseModel:
    return open_model(settings.model_copy(update={"source": str(folder)}), reporter)


def open_sources(settings: DataSection, scratch: Path, reporter: Reporter) -> dict[Split, DataSource]:
    """Makes the synthetic data in `scratch` if it is named, and then treats it as any other folder."""
    folder = scratch / TINY_DATA
    for split in SPLITS:
        source = getattr(settings, split) or ""
        if separate_split(source)[0] == TINY_DATA:
            if not folder.exists():
                write_synthetic_data(folder)
            settings = settings.model_copy(update={split: f"{folder}{source.removeprefix(TINY_DATA)}"})
    return {split: opened for split in SPLITS if (opened := open_data(settings, split, reporter))}


def gather_data(reader: PairReader, staging: Path, reporter: Reporter) -> GatheredData:
    sources = open_sources(reader.recipe.data, staging.parent, reporter)
    files = {split: sources[split].files() if split in sources else [] for split in SPLITS}
    if both := {file.path.resolve() for file in files["train"]} & {file.path.resolve() for file in files["eval"]}:
        raise BadInput(
            f"data.train and data.eval both hold {min(both)}.",
            "Name separate files, or leave data.eval out to have rows held out.",
        )
    for file in (*files["train"], *files["eval"]):
        reader.check_columns(file)

    reporter.stage("Checking the data")
    verified = {split: source.verified_files() for split, source in sources.items()}
    staged = stage_data(files, reader, staging)
    all_files = [file for each in verified.values() for file in each]
    reporter.note(f"Data: {' and '.join(staged.schemas)} columns in {_describe_pins(all_files)}")
    if staged.unused_columns:
        reporter.note(f"Columns not used: {', '.join(staged.unused_columns)}")
    if staged.skipped:
        reporter.note(f"Skipped {plural(len(staged.skipped), 'broken row')}:\n{listing(staged.skipped, 5)}")
    revision = next((source.place.revision for source in sources.values() if source.place.revision), None)
    return GatheredData(verified, revision, staged)


def _describe_pins(files: list[InputFile]) -> str:
    pinned = sum(file.pinned for file in files)
    count = plural(len(files), "file")
    if pinned == len(files):
        return f"{count}, verified against the pin"
    if pinned == 0:
        return f"{count}, hashed and recorded as unpinned"
    return f"{count}, {pinned} verified against the pin and the rest recorded as unpinned"
