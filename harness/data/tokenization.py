"""Has a runtime tokenise the staged rows, unless the cache holds the result."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import listing
from core.data.problems import Cause, Problem
from core.protocol.job import SPLITS, Environment, Job, Preparation, Split
from core.protocol.run_folder import PREPARATION, RunFolder
from core.recipe.schema import TINY_MODEL, Kind, Recipe
from harness.console.reporter import Reporter, plural
from harness.data.row_store import StagedData
from harness.data.staging import GatheredData
from harness.data.usable_rows import REASONS, left_out, refuse_broken, refuse_unusable
from harness.host.cache import Cache, cache_key
from harness.host.pins import InputFile, hash_and_verify, refuse_if_changed
from harness.inputs.model import SETTINGS_FILES, open_model
from harness.launch.launcher import Launcher
from harness.launch.session import Session
from harness.runtimes.base import Launch

WARNINGS: dict[Cause, str] = {
    "empty": "empty responses",
    "contradiction": "labels that contradict each other",
    "duplicate": "duplicates",
    "reversed": "duplicates ranked another way",
    "shared_prompt": "prompts that are also trained on",
    "shared_image": "images that are also trained on",
}


@dataclass(frozen=True)
class Prepared:
    preparation: Preparation
    folder: Path
    key: str


def probe_environment(launcher: Launcher, job: Job, run: RunFolder) -> Environment:
    launcher.run(job, Launch("probe", run, {}))
    return Environment.read(run.environment)


def prepare(
    launcher: Launcher,
    job: Job,
    run: RunFolder,
    data: GatheredData,
    model: list[InputFile],
    cache: Cache,
    made_by: object,
) -> Prepared:
    """`made_by` stands for the runtime's Python and packages. The rows' key covers our own source."""
    recipe = job.recipe
    settings = recipe.data.max_length, recipe.data.too_long == "truncate", recipe.loss.ties == "train"
    tokenizer = {file.name: file.sha256 for file in model if file.name in SETTINGS_FILES}
    key = cache_key("tokens", data.key, tokenizer, settings, recipe.model.image_splitting, made_by)
    if (folder := cache.find(key)) is None:
        launcher.reporter.stage("Tokenising")
        launcher.run(job, Launch("prepare", run, {"data": data.folder, **model_inputs(model)}))
        launcher.interruptions.raise_if_asked()
        refuse_if_changed(model)
        folder = cache.adopt(key, run.prepared)
    return Prepared(Preparation.read(folder / PREPARATION), folder, key)


def tokenise(kind: Kind, recipe: Recipe, data: GatheredData, session: Session, launcher: Launcher) -> Prepared:
    """For a command that does not train, so no weights are fetched."""
    is_built = recipe.model.source == TINY_MODEL
    files = [] if is_built else hash_and_verify(open_model(recipe.model, session.reporter).settings_files(), {}, ())
    job = Job(kind=kind, recipe=recipe, builds_model=is_built, allow_unpinned=session.options.allow_unpinned)
    environment = probe_environment(launcher, job, session.run).model_dump(exclude={"format_version"})
    return prepare(launcher, job, session.run, data, files, session.cache, environment)


def model_inputs(files: list[InputFile], folder: str = "model") -> dict[str, Path]:
    return {f"{folder}/{file.name}": file.path for file in files}


def problems_of(split: Split, staged: StagedData, preparation: Preparation | None) -> list[Problem]:
    return [*staged.splits[split].problems, *(preparation.splits[split].problems if preparation else ())]


def refuse_unusable_data(staged: StagedData, preparation: Preparation | None, recipe: Recipe) -> None:
    """Broken rows of both splits are listed together, so that one pass fixes them all."""
    refuse_broken([problem for split in SPLITS for problem in problems_of(split, staged, preparation)], recipe)
    for split in SPLITS:
        refuse_unusable(split, staged.splits[split].counts.sampled, problems_of(split, staged, preparation), recipe)


def report_rows(staged: StagedData, preparation: Preparation, recipe: Recipe, reporter: Reporter) -> None:
    problems = {split: problems_of(split, staged, preparation) for split in SPLITS}
    everything = [*problems["train"], *problems["eval"]]
    if broken := [str(each) for each in everything if each.cause == "broken"]:
        reporter.note(f"Skipped {plural(len(broken), 'broken row')}:\n{listing(broken, 5)}")
    if warnings := Counter(each.cause for each in everything if each.cause in WARNINGS):
        counted = "; ".join(f"{WARNINGS[cause]}: {count:,}" for cause, count in warnings.items())
        reporter.note(f"warning: {counted}. These rows are kept, and `scorewright check` lists them.")
    reasons = REASONS | {"too_long": f"over {preparation.max_length:,} tokens"}
    parts = []
    for split, purpose in zip(SPLITS, ("to train on", "held out"), strict=True):
        counts = preparation.splits[split].counts
        changes = [f"dropped {count:,} {reasons[cause]}" for cause, count in left_out(problems[split], recipe).items()]
        changes += [f"truncated {counts.truncated:,}"] if counts.truncated else []
        parts.append(f"{counts.used:,} {purpose}" + (f" ({'; '.join(changes)})" if changes else ""))
    reporter.note(f"Rows: {', '.join(parts)}")
