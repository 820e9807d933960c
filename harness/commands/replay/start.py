"""The checkpoint that a segment starts from: the run's own for --from-step, or else the previous segment's."""

from dataclasses import dataclass

from core.base.errors import BadInput, RunFailed, listing
from core.base.hashing import sha256_of_file
from core.protocol.checkpoint import MANIFEST, Checkpoint, checkpoint_steps, folder_of, verify_checkpoint
from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.provenance.artifacts import Artifacts
from harness.receipts.statement import Receipt


@dataclass(frozen=True)
class Start:
    run: RunFolder
    checkpoint: Checkpoint


def recorded_start(artifacts: Artifacts, step: int, reporter: Reporter) -> Start:
    home, receipt = artifacts.home, artifacts.receipt
    folder = folder_of(home.checkpoints, step)
    if not folder.is_dir():
        earlier = (each for each in checkpoint_steps(home.checkpoints) if each < receipt.record.steps_done)
        available = ", ".join(map(str, sorted(earlier))) or "none"
        raise BadInput(
            f"--from-step: there is no checkpoint of step {step:,}.",
            f"Steps that a replay can start from: {available}.",
        )
    reporter.stage(f"Verifying the checkpoint of step {step:,}")
    recorded = receipt.byproducts.get(f"checkpoints/{folder.name}/{MANIFEST}")
    checkpoint = verify_checkpoint(home.checkpoints, step, receipt.invocation)
    if checkpoint.problems or recorded not in (None, sha256_of_file(folder / MANIFEST)):
        raise RunFailed(f"checkpoints/{folder.name} is not the recorded one.\n{listing(checkpoint.problems)}".strip())
    if recorded is None:
        reporter.note(f"warning: the receipt does not list checkpoints/{folder.name}.")
    return Start(home, checkpoint)


def replayed_start(run: RunFolder, step: int) -> Start:
    checkpoint = verify_checkpoint(run.checkpoints, step, Receipt.read(run.receipt).invocation)
    if checkpoint.problems:
        raise RunFailed(f"the replay's checkpoint of step {step:,} is unusable: {checkpoint.problems[0]}.")
    return Start(run, checkpoint)
