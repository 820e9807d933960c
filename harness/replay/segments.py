"""Splits the steps to replay into segments that were each trained under one set of conditions."""

from dataclasses import dataclass, replace
from itertools import groupby

from core.base.errors import BadInput, RunFailed, listing
from core.base.hashing import sha256_of_file
from core.recipe.schema import ComputeSection
from core.stored.checkpoint import MANIFEST, Checkpoint, checkpoint_steps, folder_of, verify_checkpoint
from core.stored.run_folder import RunFolder
from harness.provenance.artifacts import Artifacts
from harness.receipts.record import Attempt, RunRecord
from harness.receipts.statement import Receipt
from harness.report.reporter import Reporter


@dataclass(frozen=True)
class Segment:
    start_step: int
    last_step: int
    attempt: Attempt
    is_last: bool = False

    @property
    def compute(self) -> ComputeSection:
        """The attempt's compute settings, with the ranks of all its nodes placed on this machine."""
        recorded = ComputeSection.model_validate(self.attempt.compute)
        ranks = self.attempt.node_count * recorded.ranks_per_node
        return recorded.model_copy(update={"gpus" if recorded.gpus else "cpu_ranks": ranks})


def segments_of(record: RunRecord, start_step: int, last_step: int, by_source: bool) -> list[Segment]:
    """Groups consecutive steps that had the same hardware and settings and, with `by_source`, source.

    A step belongs to the last attempt that began before it, since a resume repeats every step after its checkpoint. An
    attempt that began at the final step only evaluated and exported, and gets a segment with no steps.
    """
    trained = record.trained_attempts
    conditions = {
        id(each): (each.execution, each.keep_best, each.source.sha256 if by_source else None) for each in trained
    }
    owners = [
        (step - 1, step, next(attempt for attempt in reversed(trained) if attempt.start_step < step))
        for step in range(start_step + 1, last_step + 1)
    ]
    if trained[-1].start_step == last_step == record.steps_planned:
        owners.append((last_step, last_step, trained[-1]))
    found = []
    for _, group in groupby(owners, lambda each: conditions[id(each[2])]):
        steps = list(group)
        found.append(Segment(steps[0][0], steps[-1][1], steps[0][2]))
    return [*found[:-1], replace(found[-1], is_last=True)]


@dataclass(frozen=True)
class Start:
    """The checkpoint that a segment starts from: the run's own for --from-step, or else the previous segment's."""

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
            cause="no_such_checkpoint",
        )
    reporter.stage(f"Verifying the checkpoint of step {step:,}")
    recorded = receipt.byproducts.get(f"checkpoints/{folder.name}/{MANIFEST}")
    checkpoint = verify_checkpoint(home.checkpoints, step, receipt.invocation)
    if checkpoint.problems or recorded not in (None, sha256_of_file(folder / MANIFEST)):
        raise RunFailed(
            f"checkpoints/{folder.name} is not the recorded one.\n{listing(checkpoint.problems)}".strip(),
            cause="damaged_checkpoint",
        )
    if recorded is None:
        reporter.note(f"warning: the receipt does not list checkpoints/{folder.name}.")
    return Start(home, checkpoint)


def replayed_start(run: RunFolder, step: int) -> Start:
    checkpoint = verify_checkpoint(run.checkpoints, step, Receipt.read(run.receipt).invocation)
    if checkpoint.problems:
        raise RunFailed(
            f"the replay's checkpoint of step {step:,} is unusable: {checkpoint.problems[0]}.",
            cause="damaged_checkpoint",
        )
    return Start(run, checkpoint)
