"""Checks the inputs that a receipt names, wherever they can be found on this machine."""

from collections import Counter
from pathlib import Path

from core.architectures.scorer_layouts import ADAPTER_CONFIG
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from core.recipe.sources import is_local, sources_of
from harness.provenance.input_locations import (
    Sources,
    folder_of_key,
    is_built_in,
    is_model_key,
    key_of_input,
    known_sources,
    root_of,
)
from harness.provenance.verification import Expected, Verification
from harness.receipts.run_files import LocalPaths
from harness.receipts.statement import Receipt


def check_inputs(
    found: Verification, run: RunFolder, receipt: Receipt, moved: Sources, bundled: dict[str, Path]
) -> dict[str, Path]:
    """Checks the inputs that are available, and returns the folders of the models among them, by their keys."""
    sources = known_sources(run, receipt) | moved
    roots = {key: root_of(key, source, receipt) for key, source in sources.items()}
    local = LocalPaths.read(run.local) if run.local.exists() else LocalPaths(sources={})
    files_of = Counter(key_of_input(name)[0] for name in receipt.inputs if name.startswith("data/"))
    named: Expected = {}
    remembered: Expected = {}
    guessed: Expected = {}
    for name, digest in receipt.input_hashes.items():
        key, within = key_of_input(name)
        source, root = sources.get(key), roots.get(key)
        if name in bundled:
            named[name] = bundled[name], digest
            continue
        if root is None and key not in moved:
            found.unchecked[name] = (
                "built in, and not kept on disk" if is_built_in(source) else f"not found; give {key}=PATH"
            )
            continue
        path = Path(local.files[name]) if name in local.files else (root or Path(source or "")) / within
        has_adapter = is_model_key(key) and f"{folder_of_key(key)}/{ADAPTER_CONFIG}" in receipt.inputs
        sources_are_remembered = all(sources.get(each) == local.sources.get(each) for each in (key, "model.base"))
        if has_adapter and root and (root / ADAPTER_CONFIG).exists():
            path = root / within  # a bundle has the adapter and its base in one folder
        elif has_adapter and not (sources_are_remembered and name in local.files):
            found.unchecked[name] = "of an adapter or its base that has moved; `replay` checks it"
            continue
        if name.startswith("data/") and files_of[key] == 1 and Path(source or "").is_file():
            path = Path(source or "")  # it may have been renamed
        if key in moved and not within.startswith("elsewhere/"):
            named[name] = path, digest
        else:
            (remembered if source == local.sources.get(key) else guessed)[name] = path, digest
    found.compare(named)
    found.compare(remembered, "not found")
    found.compare(guessed, "not found")
    # A file in the working directory may only share the input's name, so a mismatch there is not a difference.
    for name in guessed.keys() & found.differences.keys():
        del found.differences[name]
        found.unchecked[name] = "the file with that name here has different contents"
    wrong_guesses = {key_of_input(name)[0] for name in guessed if name in found.unchecked}
    return {key: root for key, root in roots.items() if root and is_model_key(key) and key not in wrong_guesses}


def input_differences(run: RunFolder, receipt: Receipt, recipe: Recipe) -> list[str]:
    """Lists how the local inputs that `recipe` names differ from the receipt."""
    found, local = Verification(), {key: each for key, each in sources_of(recipe).items() if is_local(each or "")}
    check_inputs(found, run, receipt, local, {})
    return found.sentences()
