"""The `verify`, `keygen`, `sign`, `diff` and `replay` commands."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from core.base.errors import BadInput, RunFailed, listing
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.cli.options import MovedInputs
from harness.launch.options import DeviceOptions
from harness.report.terminal import PlainReporter, echo, echo_json, echo_table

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
    as_json: options.Json = False,
) -> None:
    """Check a run's files, available inputs and signature against its receipt."""
    from dataclasses import asdict

    from harness.provenance import verify as verifying
    from harness.provenance.artifacts import BUNDLE_MANIFEST
    from harness.provenance.input_locations import only_moved
    from harness.provenance.runs import find_receipt_folder
    from harness.receipts.signing import load_public_key
    from harness.report.terminal import plural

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
    folder: options.RunArgument,
    key: Annotated[Path, Option("--key", "--sign-key", metavar="FILE", help="The private key, from `keygen`.")],
) -> None:
    """Check that a run's files match its receipt, then sign the receipt."""
    from harness.provenance import verify as verifying
    from harness.provenance.runs import find_receipt_folder
    from harness.receipts import signing
    from harness.report.terminal import short_path

    with reporting_errors():
        run, signer = find_receipt_folder(folder), signing.load_private_key(key)
        if lines := verifying.verify(run, None, {}).sentences():
            raise RunFailed(f"the run does not match its receipt, so it was not signed.\n{listing(lines)}")
        signing.sign(run, signer)
        echo(f"Signed with the key {signer.public_key.keyid[:16]}, in {short_path(run.envelope)}")


def diff(
    first: Annotated[Path, Argument(metavar="RUN")],
    second: Annotated[Path, Argument(metavar="RUN")],
    as_json: options.Json = False,
) -> None:
    """Compare two runs: their inputs, environments, updates and results."""
    from harness.provenance import diff as diffing
    from harness.provenance.runs import find_receipt_folder

    with reporting_errors(as_json):
        found = diffing.diff(find_receipt_folder(first), find_receipt_folder(second))
        for section in (
            "recipe",
            "data",
            "base_model",
            "scorers",
            "environment",
            "hardware",
            "updates",
            "results",
            "weights",
        ):
            title = section.replace("_", " ").capitalize()
            if section == "updates":
                diverged, compared = found["first_difference"], found["steps_compared"]
                same = f"the same in the {compared:,} shared steps" if compared else "not compared, as a run has none"
                how = (
                    diverged
                    and f"the first difference is at step {diverged['step']:,}, in {diffing.PARTS[diverged['part']]}"
                )
                echo(f"{title}: {how or same}", as_json)
            elif section != "scorers" or found[section]:
                changes = [f"  {name}: {_brief(a)} -> {_brief(b)}" for name, (a, b) in found[section].items()]
                echo(f"{title}:\n{listing(changes, 30)}" if changes else f"{title}: the same", as_json)
        if as_json:
            echo_json(found)
        if not found["same"]:
            raise SystemExit(RunFailed.exit_code)


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))


def replay(
    folder: options.ArtifactsArgument,
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="A compute.* key, or the path of model.source, data.train or data.eval."),
    ] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Replay only this many updates.")] = None,
    from_step: Annotated[int, Option(min=0, metavar="K", help="Start from the checkpoint of this step.")] = 0,
    tolerance: Annotated[
        float, Option(min=0, metavar="FRACTION", help="The mean relative loss difference allowed on other hardware.")
    ] = 0.05,
    scratch: Annotated[Path | None, Option(metavar="DIR", help="Where to train. By default, the cache folder.")] = None,
    source: options.SourceOption = None,
    *,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Train again from the receipt, and compare every update and output with the recorded one."""
    from harness.host.paths import cache_folder
    from harness.provenance.artifacts import find_artifacts
    from harness.replay.replay import Replayer, ReplayOptions
    from harness.replay.report import describe_replay

    with reporting_errors(as_json):
        asked = ReplayOptions(from_step, steps, tolerance, source)
        replayer = Replayer(find_artifacts(folder), overrides or [], asked, options, PlainReporter())
        found = replayer.run(scratch or cache_folder() / "replays")
        echo("", stderr=True)
        echo("\n".join(describe_replay(found)), as_json)
        if as_json:
            echo_json(found.model_dump())
        if found.verdict == "different":
            raise SystemExit(RunFailed.exit_code)
