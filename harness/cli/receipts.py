"""`verify`, `replay`, `diff`, `keygen` and `sign`."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from core.base.errors import BadInput, RunFailed, listing
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import PlainReporter, echo, echo_json, echo_table
from harness.launch.options import DeviceOptions

Moved = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Where an input now is: model.source, data.train or data.eval."),
]
SIGNATURES = {
    "none": "The receipt is unauthenticated: it is not signed.",
    "unchecked": "The receipt is unauthenticated: it is signed, and no --key was given to check that against.",
    "good": "The receipt is signed by that key.",
    "bad": "The receipt is unauthenticated: its signature is bad.",
}
MAX_NAMED = 3


def verify(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, or a model folder.")],
    overrides: Moved = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="Demand a good signature by this public key.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Check a run's files, its inputs that are at hand and its signature against its receipt."""
    from dataclasses import asdict

    from harness.console.reporter import plural
    from harness.provenance import verify as verifying
    from harness.provenance.input_locations import MOVABLE, separate_moved
    from harness.receipts.signing import load_public_key

    with reporting_errors(as_json):
        moved, others = separate_moved(overrides or [])
        if others:
            raise BadInput(f"{others[0]} is not the place of an input.", f"`verify` takes {', '.join(MOVABLE)}.")
        found = verifying.verify(verifying.find_receipted(folder), load_public_key(key) if key else None, moved)
        rows = [("Checked", each) for each in _grouped(found.checked)]
        for reason in dict.fromkeys(found.unchecked.values()):
            names = (name for name, why in found.unchecked.items() if why == reason)
            rows += [("Not checked", f"{each}: {reason}") for each in _grouped(names)]
        rows += [("Chain", " <- ".join(found.chain))] if len(found.chain) > 2 else []
        echo_table([*rows, *(("DIFFERENT", f"{name} {why}") for name, why in found.differences.items())], as_json)
        verdict = f"Verified: {plural(len(found.checked), 'file')} match the receipt."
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
        ", ".join(own) if len(own) <= MAX_NAMED or not folder else f"{folder}/ ({len(own):,} files)"
        for folder, own in by_folder.items()
    ]


def replay(
    folder: shared.RunArgument,
    overrides: Moved = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Replay only this many updates.")] = None,
    from_step: Annotated[int, Option(min=0, metavar="K", help="Start from the checkpoint of this step.")] = 0,
    tolerance: Annotated[
        float, Option(min=0, metavar="SHARE", help="On other hardware, how far the losses may differ on average.")
    ] = 0.05,
    scratch: Annotated[Path | None, Option(metavar="DIR", help="Where to train. By default, the cache folder.")] = None,
    *,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Train again from the receipt, and compare every update with the recorded one."""
    from harness.commands.replay.replay import Replaying
    from harness.host.paths import cache_folder
    from harness.provenance.verify import find_receipted

    with reporting_errors(as_json):
        run, scratch = find_receipted(folder), scratch or cache_folder() / "replays"
        if scratch.resolve().is_relative_to(run.root):
            raise BadInput("a replay never writes into the run that it replays.", "Name another folder with --scratch.")
        found = Replaying(run, overrides or [], options, PlainReporter()).run(from_step, steps, tolerance, scratch)
        echo("", stderr=True)
        echo("\n".join(_describe_replay(found)), as_json)
        if as_json:
            echo_json(found)
        if found["verdict"] == "different":
            raise SystemExit(RunFailed.exit_code)


def _describe_replay(found: dict[str, Any]) -> Iterable[str]:
    if difference := found["first_difference"]:
        yield f"different: {difference['problem']}\nLikely cause: {difference['cause']}"
        return
    steps = f"steps {found['first_step']:,} to {found['last_step']:,} of {found['steps_recorded']:,}"
    if found["verdict"] == "identical":
        what = "rows, losses and gradients" if found["has_fingerprints"] else "losses and gradient norms"
        also = ", and so are the final weights and evaluation" if found["outputs_compared"] else ""
        yield f"identical: in {steps} the {what} are the same, bit for bit{also}."
    else:
        gaps = f"{found['relative_loss_difference']:.3%} on average, and at most {found['largest_loss_difference']:.2g}"
        yield f"close: in {steps} the losses differ by {gaps}."
        yield from (
            f"The final {key} was {pair[0]:.4f}, and is {pair[1]:.4f}." for key, pair in found["final_figures"].items()
        )
        yield f"The same bits are not claimed, because:\n{listing(found['other_hardware'])}"
    if found["other_environment"]:
        yield f"The environment was not the recorded one:\n{listing(found['other_environment'])}"
    if not found["same_rows"]:
        yield "warning: the rows' digest is not the receipt's, so a later step may differ. Replay a whole epoch."


def diff(
    first: Annotated[Path, Argument(metavar="RUN")],
    second: Annotated[Path, Argument(metavar="RUN")],
    as_json: shared.Json = False,
) -> None:
    """Say why two runs differ."""
    from harness.provenance import diff as diffing
    from harness.provenance.verify import find_receipted

    with reporting_errors(as_json):
        found = diffing.diff(find_receipted(first), find_receipted(second))
        for section in ("recipe", "data", "base_model", "environment", "hardware", "updates", "results", "weights"):
            title = section.replace("_", " ").capitalize()
            if section == "updates":
                parted, compared = found["first_difference"], found["steps_compared"]
                same = f"the same, in the {compared:,} that both have" if compared else "not compared, as one has none"
                how = parted and f"they part at step {parted['step']:,}, in {diffing.PARTS[parted['part']]}"
                echo(f"{title}: {how or same}", as_json)
            else:
                changes = [f"  {name}: {_brief(a)} -> {_brief(b)}" for name, (a, b) in found[section].items()]
                echo(f"{title}:\n{listing(changes, 30)}" if changes else f"{title}: the same", as_json)
        if as_json:
            echo_json(found)
        if not found["same"]:
            raise SystemExit(RunFailed.exit_code)


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else value[:12] if isinstance(value, str) and len(value) == 64 else str(value)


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
            [("Private", f"{out} (keep it to yourself)"), ("Public", f"{public} (for `verify --key`)"), ("Id", key_id)]
        )


def sign(
    folder: shared.RunArgument,
    key: Annotated[Path, Option("--key", "--sign-key", metavar="FILE", help="The private key, from `keygen`.")],
) -> None:
    """Sign a run's receipt, once its files are found to match it."""
    from harness.cli.summary import shown
    from harness.provenance import verify as verifying
    from harness.receipts import signing

    with reporting_errors():
        run, signer = verifying.find_receipted(folder), signing.load_private_key(key)
        if differences := verifying.verify(run, None, {}).differences:
            lines = [f"{name} {why}." for name, why in differences.items()]
            raise RunFailed(f"the run does not match its receipt, so it was not signed.\n{listing(lines)}")
        signing.sign(run, signer)
        echo(f"Signed with the key {signer.public_key.keyid[:16]}, in {shown(run.envelope)}")
