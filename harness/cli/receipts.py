"""The `verify`, `keygen` and `sign` commands."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from core.base.errors import BadInput, RunFailed, listing
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.cli.options import MovedInputs
from harness.console.terminal import echo, echo_json, echo_table

SIGNATURES = {
    "none": "The receipt is unauthenticated: it is not signed.",
    "unchecked": "The receipt is unauthenticated: it is signed, but no --key was given to check the signature.",
    "good": "The receipt is signed by the given key.",
    "bad": "The receipt is unauthenticated: its signature is invalid.",
}
MAX_NAMED = 3


def verify(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, a model folder or a bundle.")],
    overrides: MovedInputs = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="Require a valid signature by this public key.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Check a run's files, available inputs and signature against its receipt."""
    from dataclasses import asdict

    from harness.console.units import plural
    from harness.provenance import verify as verifying
    from harness.provenance.bundle_manifest import BUNDLE_MANIFEST
    from harness.provenance.input_locations import only_moved
    from harness.provenance.run_index import find_receipt_folder
    from harness.receipts.signing import load_public_key

    with reporting_errors(as_json):
        moved = only_moved(overrides or [], "verify")
        if folder.is_file():
            raise BadInput(
                f"{folder} is a file, and `verify` checks a folder against the receipt in it.",
                "Name a run folder, a model or a bundle. To check a receipt by itself, use `scorewright replay`.",
            )
        found = verifying.verify(run := find_receipt_folder(folder), load_public_key(key) if key else None, moved)
        rows = [("Checked", each) for each in _grouped(found.checked)]
        for reason in dict.fromkeys(found.unchecked.values()):
            names = (name for name, why in found.unchecked.items() if why == reason)
            rows += [("Not checked", f"{each}: {reason}") for each in _grouped(names)]
        rows += [("Chain", " <- ".join(found.chain))] if len(found.chain) > 2 else []
        echo_table([*rows, *(("DIFFERENT", f"{name} {why}") for name, why in found.differences.items())], as_json)
        claims = (
            "the receipt and the manifest match" if (run.root / BUNDLE_MANIFEST).exists() else "the receipt matches"
        )
        verdict = f"Verified: {claims} {plural(len(found.checked), 'file')}."
        failure = f"Not verified: {plural(len(found.differences), 'difference')}."
        echo(f"\n{failure if found.differences else verdict} {SIGNATURES[found.signature]}", as_json)
        if as_json:
            echo_json({"verified": not found.differences, **asdict(found)})
        if found.differences:
            raise SystemExit(RunFailed.exit_code)


def _grouped(names: Iterable[str]) -> list[str]:
    by_folder = defaultdict(list)
    for name in names:
        by_folder["/".join(name.split("/")[: 2 if name.startswith("pictures/") else -1])].append(name)
    return [
        ", ".join(files) if len(files) <= MAX_NAMED or not folder else f"{folder}/ ({len(files):,} files)"
        for folder, files in by_folder.items()
    ]


def keygen(
    out: Annotated[Path, Option(metavar="FILE", help="The private key. The public one is FILE.pub.")] = Path(
        "scorewright.key"
    ),
) -> None:
    """Make an Ed25519 key pair. With SCOREWRIGHT_KEY_PASSPHRASE set, the private key is encrypted."""
    from harness.receipts.signing import generate_key

    with reporting_errors():
        public, key_id = generate_key(out)
        echo_table(
            [("Private", f"{out} (keep it secret)"), ("Public", f"{public} (for `verify --key`)"), ("Id", key_id)]
        )


def sign(
    folder: shared.RunArgument,
    key: Annotated[Path, Option("--key", "--sign-key", metavar="FILE", help="The private key, from `keygen`.")],
) -> None:
    """Check that a run's files match its receipt, then sign the receipt."""
    from harness.console.terminal import short_path
    from harness.provenance import verify as verifying
    from harness.provenance.run_index import find_receipt_folder
    from harness.receipts import signing

    with reporting_errors():
        run, signer = find_receipt_folder(folder), signing.load_private_key(key)
        if lines := verifying.verify(run, None, {}).sentences():
            raise RunFailed(f"the run does not match its receipt, so it was not signed.\n{listing(lines)}")
        signing.sign(run, signer)
        echo(f"Signed with the key {signer.public_key.keyid[:16]}, in {short_path(run.envelope)}")
