"""Makes a model from a checkpoint, the first time that a command is given the checkpoint as a model.

Reference: commands > Scorers and policies > A checkpoint as a model

A checkpoint and `best-model/` can be named wherever a model can, even while the run trains. The first use of a
checkpoint verifies it, and makes on the CPU the model that the run would have exported at that step. That takes host
memory for two copies of the weights. If the run folder cannot be written, the model goes under `checkpoint-models/` in
the cache folder.

The checkpoint must be in its run folder, whose receipt has the recipe. It also needs the run's base model, for the
frozen weights and the tokenizer. If that has moved, add `model.base=PATH`. `eval` gives the figures of the run's own
evaluation at that step, if it uses the run's precision and held-out rows.
"""

import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from core.base.errors import BadInput, NoResources, RunFailed, listing
from core.base.hashing import sha256_of_file, sha256_of_files
from core.protocol.job import ConvertJob
from core.recipe.schema import TINY_MODEL, Recipe
from core.recipe.sources import anchor_source, sources_of, with_sources
from core.stored.checkpoint import MANIFEST, Checkpoint, folder_of, verify_checkpoint
from core.stored.run_folder import RunFolder
from core.stored.trained_rows import export_trained_rows
from harness.estimates.model_facts import model_facts
from harness.host.input_files import InputFile, in_folder
from harness.host.machine import free_disk
from harness.host.paths import STACKS
from harness.inputs.input import BASE_MODEL, MODEL_KEY, detail_of, hashes_of, input_keys
from harness.inputs.model import config_of, open_model
from harness.inputs.run_models import (
    CONVERSION_FILE,
    Conversion,
    checkpoint_named,
    converted_model,
    earlier_models,
    homes_of_conversion,
)
from harness.launch.detached import locked_log
from harness.launch.options import DeviceOptions
from harness.launch.placement import Placement
from harness.launch.session import Session, open_session
from harness.provenance.input_locations import with_local_inputs
from harness.receipts.measurements import read_history
from harness.receipts.statement import Receipt
from harness.report.reporter import StagesOnly
from harness.report.terminal import byte_size, short_path
from harness.runtimes.registry import choice_for_replay

LOCK, SCRATCH = ".lock", ".making"
NAME_THE_BASE = "Give the path of the run's base model with model.base=."


def convert_checkpoints(names: Iterable[str], base: str | None, devices: DeviceOptions, session: Session) -> None:
    """Afterwards, each of these names that is a checkpoint opens as a model. `base` is where its base model is now."""
    for name in names:
        if checkpoint := checkpoint_named(Path(name)):
            model_of(*checkpoint, base, devices, session)


def with_checkpoint_models(recipe: Recipe, devices: DeviceOptions) -> Recipe:
    """Replaces each checkpoint with its model. That outlasts the checkpoint, so the new run can always be resumed."""
    names = {key.name for key in input_keys(recipe) if key.type.is_model}
    sources = {key: checkpoint_named(Path(each)) for key, each in sources_of(recipe).items() if each and key in names}
    if not (checkpoints := {key: each for key, each in sources.items() if each}):
        return recipe
    with open_session() as session:
        base = recipe.model.base
        models: dict[str, str | None] = {
            key: str(model_of(*each, base, devices, session)) for key, each in checkpoints.items()
        }
    return with_sources(recipe, models | ({"model.base": None} if "model.source" in models else {}))


def adapter_of(model: Path) -> Path:
    return model.with_name(f"{model.name}-adapter")


def model_of(run: RunFolder, step: int, base: str | None, devices: DeviceOptions, session: Session) -> Path:
    if converted := converted_model(run, step):
        return converted
    name = short_path(folder_of(run.checkpoints, step))
    if not folder_of(run.checkpoints, step).is_dir():
        others = " or ".join(map(short_path, earlier_models(run)))
        raise BadInput(
            f"there is no checkpoint {name}.",
            f"Name {others}." if others else "The run has none.",
            cause="no_such_checkpoint",
        )
    beside, cached = homes_of_conversion(run, step)
    is_writable = os.access(beside.parent if beside.parent.exists() else run.root, os.W_OK)
    # Behind a link there may be another run's model of this step, which may have outlasted its checkpoint.
    home = beside if is_writable and not (beside.parent.is_symlink() and beside.exists()) else cached
    home.parent.mkdir(parents=True, exist_ok=True)
    session.reporter.stage(f"Making a model from {name}, once")
    # On the model's own file system, so that it is moved into place and not copied.
    scratch = RunFolder(home.parent / SCRATCH)
    with FileLock(home.parent / LOCK):  # each node of a run asks for the same model at once
        if converted := converted_model(run, step):
            return converted
        shutil.rmtree(scratch.root, ignore_errors=True)
        try:
            _make(run, step, base, devices, replace(session, run=scratch))
            for source, target in ((scratch.adapter, adapter_of(home)), (scratch.model, home)):
                shutil.rmtree(target, ignore_errors=True)
                if source.exists():
                    source.rename(target)
        finally:
            shutil.rmtree(scratch.root, ignore_errors=True)
    session.reporter.note(f"The checkpoint's model is kept in {short_path(home)}")
    return home


def _make(run: RunFolder, step: int, base: str | None, devices: DeviceOptions, session: Session) -> None:
    """Verifies the checkpoint, and leaves its model and any adapter in `session.run`."""
    receipt, exports = Receipt.read(run.receipt), (session.run.model, session.run.adapter)
    checkpoint = verify_checkpoint(run.checkpoints, step, receipt.invocation)
    if checkpoint.problems:
        problem = f"{short_path(checkpoint.folder)} is damaged.\n{listing(checkpoint.problems)}"
        raise BadInput(problem, "Name another checkpoint.", cause="damaged_checkpoint")
    manifest = sha256_of_file(checkpoint.folder / MANIFEST)
    _convert(run, receipt, checkpoint, base, devices, session)
    for export in filter(Path.is_dir, exports):
        export_trained_rows(run, export, step)
    files, adapter = (sha256_of_files({path.name: path for path in sorted(each.glob("*"))}) for each in exports)
    made = Conversion(run=receipt.invocation, step=step, manifest_sha256=manifest, files=files, adapter_files=adapter)
    made.write(session.run.model / CONVERSION_FILE)


def _convert(
    run: RunFolder, receipt: Receipt, checkpoint: Checkpoint, base: str | None, devices: DeviceOptions, session: Session
) -> None:
    """Runs the convert stage on the CPU, in `session.run`."""
    compute = {"gpus": 0, "cpu_ranks": 1, "threads": receipt.recipe.compute.threads or 1, "recompute_layers": 0}
    recipe = receipt.recipe.changed("compute", **compute)
    moved: dict[str, str | None] = {"model.source": anchor_source("model.source", base, Path.cwd())} if base else {}
    local = with_local_inputs(recipe, run, receipt, moved)
    files, hub_model = _base_files(local, receipt, session)
    config, stack = config_of(local.model, StagesOnly(session.reporter)), STACKS[recipe.model.stack]
    runtime = choice_for_replay(devices.runtime, receipt.record.attempts[-1].environment.runtime)
    session.run.work.mkdir(parents=True)
    with locked_log(session.run):
        launcher = session.launcher(Placement(runtime=runtime, allow_unpinned=devices.allow_unpinned), stack, None)
        facts = model_facts(receipt.kind, local, config, stack, lambda: launcher, session.cache)
        needed = recipe.exported_weight_bytes * (facts.shape.trainable + facts.shape.frozen)
        if needed > free_disk(session.run.root):
            problem = f"the checkpoint's model needs {byte_size(needed)} in {session.run.root.parent}."
            raise NoResources(problem, "Free some space. `scorewright clean` may help.", cause="disk_too_small")
        job = ConvertJob(
            kind=receipt.kind,
            recipe=recipe,
            base_model=receipt.inputs_in(MODEL_KEY.folder),
            hub_model=hub_model,
            builds_model=recipe.model.source == TINY_MODEL,
            step=checkpoint.step,
            checkpoint_hashes=checkpoint.hashes,
            evaluation=next((each for each in read_history(run) if each.step == checkpoint.step), None),
            computation=facts.computation,
        )
        try:
            launcher.run(job, {"checkpoint": checkpoint.folder, **in_folder("model", files)})
        except (BadInput, RunFailed) as error:
            if checkpoint.folder.exists():
                raise
            raise BadInput(
                "the run replaced that checkpoint while it was being read.",
                "Name a newer one.",
                cause="checkpoint_replaced",
            ) from error


def _base_files(recipe: Recipe, receipt: Receipt, session: Session) -> tuple[list[InputFile], str | None]:
    """Also returns their hub id."""
    if recipe.model.source == TINY_MODEL:
        return [], None
    try:
        model = open_model(recipe.model, StagesOnly(session.reporter))
        found = model.as_input(MODEL_KEY, session.reporter)
    except BadInput as error:
        raise BadInput(
            f"a checkpoint needs its run's base model, and {detail_of(error)}", NAME_THE_BASE, cause=error.cause
        ) from error
    BASE_MODEL.refuse_other(receipt.input_hashes, hashes_of([found]), NAME_THE_BASE)
    return found.files, model.hub_id
