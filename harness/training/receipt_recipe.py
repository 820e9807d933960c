"""`--recipe RECEIPT`: starts a new run from the resolved recipe of an earlier one."""

from pathlib import Path

from core.base.documents import read_json_object
from core.base.errors import BadInput
from core.base.hashing import sha256_of_file
from core.protocol.run_folder import RunFolder
from core.recipe.loading import CLEARED_BY, RL_DEFAULTS, override_recipe
from core.recipe.schema import POLICIES, REINFORCED, Kind, Recipe
from core.recipe.sources import sources_of
from harness.console.reporter import Reporter
from harness.host.paths import RECIPES
from harness.launch.request import Origin
from harness.provenance.artifacts import find_artifacts
from harness.provenance.input_locations import (
    ask_for_missing,
    key_of_input,
    locate_inputs,
    movable_keys,
    with_local_inputs,
)
from harness.receipts.changes import changes_between, list_changes


def names_a_receipt(name: str) -> bool:
    """Whether --recipe is a receipt, or a folder with one. A recipe may be written as JSON too."""
    path = Path(name).expanduser()
    if name in (each.stem for each in RECIPES.glob("*.yaml")):
        return False
    file = RunFolder(path).receipt if path.is_dir() else path
    try:
        return "predicate" in read_json_object(file)
    except BadInput:  # a damaged receipt is reported as one
        return file.is_file() and file.name == RunFolder(path).receipt.name


def _for_kind(recipe: Recipe, before: Kind, kind: Kind) -> Recipe:
    """Gives another kind its own defaults, where the first kind's would spoil the run."""
    if before in POLICIES and kind not in POLICIES:  # a policy records that it read no head
        recipe = recipe.changed("model", value_head=True)
    rates = {is_rl: RL_DEFAULTS["optimizer.lr"] if is_rl else Recipe().optimizer.lr for is_rl in (False, True)}
    if recipe.optimizer.lr == rates[before in REINFORCED]:
        recipe = recipe.changed("optimizer", lr=rates[kind in REINFORCED])
    return recipe


def recipe_of_receipt(kind: Kind, name: str, overrides: list[str], reporter: Reporter) -> tuple[Recipe, Origin]:
    artifacts = find_artifacts(Path(name).expanduser())
    receipt = artifacts.receipt
    recorded = with_local_inputs(receipt.recipe, artifacts.home, receipt, locate_inputs(artifacts, {}))
    recipe = override_recipe(_for_kind(recorded, receipt.kind, kind), overrides)
    changes = changes_between(recorded.by_key(), recipe.by_key())
    how = f"with these changes:\n{list_changes(changes)}" if changes else "unchanged."
    reporter.note(f"The recipe is that of the {receipt.kind} run {receipt.invocation}, {how}")
    given = {override.partition("=")[0] for override in overrides}
    if receipt.recipe.data.eval and not recipe.data.eval and "data.eval" not in given:
        reporter.note("data.train is given, so the receipt's data.eval is not used. To keep it, give it too.")
    if kind != receipt.kind:
        schedule = f"optimizer.schedule={recipe.optimizer.schedule}"
        reporter.note(f"warning: the receipt's run is {receipt.kind}. This {kind} keeps the rest, with {schedule}.")
    replaced = given | {cleared for key in given for cleared in CLEARED_BY.get(key, ())}
    replaced |= {"model.source"} if "model.revision" in given else set()
    replaced |= {"data.train", "data.eval"} if "data.revision" in given else set()
    replaced |= {key for key in movable_keys(recorded) if key.partition("[")[0] in given}
    for key in (key for key in movable_keys(recorded) if key.startswith("data.mix.")):
        if key not in sources_of(recipe) or given & {"data.mix", f"{key.rpartition('.')[0]}.revision"}:
            replaced.add(key)
    ask_for_missing(recipe, receipt, [key for key in movable_keys(recorded) if key not in replaced])
    images = {
        file: each for file, each in artifacts.moved_images.items() if key_of_input(f"data/{file}")[0] not in replaced
    }
    inputs = {name: digest for name, digest in receipt.input_hashes.items() if key_of_input(name)[0] not in replaced}
    kept = {source for key, source in sources_of(recorded).items() if key not in replaced}
    return recipe, Origin(
        invocation=receipt.invocation,
        receipt_sha256=sha256_of_file(artifacts.receipt_path),
        inputs=inputs,
        moved_images=images,
        scorer_revisions={name: each for name, each in receipt.record.scorer_revisions.items() if name in kept},
    )
