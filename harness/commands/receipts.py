"""`scorewright verify`, `sign`, `keygen` and `diff`: what they do with a receipt, and what they say."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from core.base.errors import BadInput, RunFailed, listing
from harness.inputs.input import INPUT_TYPES, SCORER, is_image
from harness.provenance.artifacts import BUNDLE_MANIFEST
from harness.provenance.diff import PARTS, diff
from harness.provenance.input_locations import only_moved
from harness.provenance.runs import find_receipt_folder
from harness.provenance.verify import verify
from harness.receipts.signing import generate_key, load_private_key, load_public_key, sign
from harness.report.blocks import CommandResult, Report, Table, Text
from harness.report.terminal import plural, short_path

SIGNATURES = {
    "none": "The receipt is unauthenticated: it is not signed.",
    "unchecked": "The receipt is unauthenticated: it is signed, but no --key was given to check the signature.",
    "good": "The receipt is signed by the given key.",
    "bad": "The receipt is unauthenticated: its signature is invalid.",
}
MAX_NAMED, MAX_CHANGES_SHOWN = 3, 30


def verify_folder(folder: Path, overrides: list[str], key: Path | None) -> CommandResult:
    moved = only_moved(overrides, "verify")
    if folder.is_file():
        raise BadInput(
            f"{folder} is a file, and `verify` checks a folder against the receipt in it.",
            "Name a run folder, a model or a bundle. To check a receipt by itself, use `scorewright replay`.",
            cause="not_a_folder",
        )
    run = find_receipt_folder(folder)
    found = verify(run, load_public_key(key) if key else None, moved)
    rows = [("Checked", each) for each in _grouped(found.checked)]
    for reason in dict.fromkeys(found.unchecked.values()):
        names = (name for name, why in found.unchecked.items() if why == reason)
        rows += [("Not checked", f"{each}: {reason}") for each in _grouped(names)]
    if len(found.chain) > 2:
        rows.append(("Chain", " <- ".join(found.chain)))
    rows += [("DIFFERENT", f"{name} {why}") for name, why in found.differences.items()]
    if found.differences:
        verdict = f"Not verified: {plural(len(found.differences), 'difference')}."
    else:
        is_bundle = (run.root / BUNDLE_MANIFEST).exists()
        claims = "the receipt and the manifest match" if is_bundle else "the receipt matches"
        verdict = f"Verified: {claims} {plural(len(found.checked), 'file')}."
    return CommandResult(
        Report([Table(rows), Text(f"{verdict} {SIGNATURES[found.signature]}")]),
        {"verified": not found.differences, **asdict(found)},
        RunFailed.exit_code if found.differences else 0,
    )


def _grouped(names: Iterable[str]) -> list[str]:
    by_folder = defaultdict(list)
    for name in names:
        by_folder["/".join(name.split("/")[: 2 if is_image(name) else -1])].append(name)
    return [
        ", ".join(files) if len(files) <= MAX_NAMED or not folder else f"{folder}/ ({len(files):,} files)"
        for folder, files in by_folder.items()
    ]


def make_key(out: Path) -> CommandResult:
    public, key_id = generate_key(out)
    rows = [("Private", f"{out} (keep it secret)"), ("Public", f"{public} (for `verify --key`)"), ("Id", key_id)]
    return CommandResult(Report([Table(rows)]))


def sign_folder(folder: Path, key: Path) -> CommandResult:
    run, signer = find_receipt_folder(folder), load_private_key(key)
    if lines := verify(run, None, {}).sentences():
        problem = f"the run does not match its receipt, so it was not signed.\n{listing(lines)}"
        raise RunFailed(problem, cause="differs_from_receipt")
    sign(run, signer)
    signed = f"Signed with the key {signer.public_key.keyid[:16]}, in {short_path(run.envelope)}"
    return CommandResult(Report([Text(signed)]))


def diff_folders(first: Path, second: Path) -> CommandResult:
    found = diff(find_receipt_folder(first), find_receipt_folder(second))
    inputs = [each.section for each in INPUT_TYPES if each is not SCORER or found[each.section]]  # most runs have none
    lines = [
        *_changes(found, "recipe", *inputs, "environment", "hardware"),
        f"Updates: {_updates(found)}",
        *_changes(found, "results", "weights"),
    ]
    return CommandResult(Report(list(map(Text, lines))), found, 0 if found["same"] else RunFailed.exit_code)


def _changes(found: dict[str, Any], *sections: str) -> Iterator[str]:
    for section in sections:
        title = section.replace("_", " ").capitalize()
        changes = [f"  {name}: {_brief(a)} -> {_brief(b)}" for name, (a, b) in found[section].items()]
        yield f"{title}:\n{listing(changes, MAX_CHANGES_SHOWN)}" if changes else f"{title}: the same"


def _updates(found: dict[str, Any]) -> str:
    if diverged := found["first_difference"]:
        return f"the first difference is at step {diverged['step']:,}, in {PARTS[diverged['part']]}"
    compared = found["steps_compared"]
    return f"the same in the {compared:,} shared steps" if compared else "not compared, as a run has none"


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))
