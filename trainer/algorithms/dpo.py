"""DPO, its conservative and reference-free forms, and IPO."""

from collections.abc import Sequence

import torch

from core.base.documents import Document
from core.base.errors import RunFailed
from core.protocol.events import Activity, emit
from core.protocol.job import TrainJob
from core.recipe.schema import LossSection, Recipe
from core.rows.sample import Labels
from core.rows.schedule import Schedule
from core.stored.run_folder import REFERENCE_NAME
from trainer.algorithms.supervised import Comparisons, Supervised, by_row, tensor_like
from trainer.batching.batches import Batch, Batches, Rows
from trainer.batching.packing import Pack
from trainer.models.factory import ModelFactory
from trainer.runtime.context import RankContext
from trainer.runtime.ranks import Ranks

PROGRESS_LINES = 20


class ReferenceLogProbs(Document):
    """By row, each sequence's log-probability under the untrained policy. The harness caches them."""

    train: dict[int, tuple[float, ...]] = {}
    eval: dict[int, tuple[float, ...]] = {}

    def log_probs(self, rows: Rows, like: torch.Tensor) -> torch.Tensor:
        known = self.train if rows.split == "train" else self.eval
        return tensor_like(like, [each for row in rows.indices for each in known[row]])


def reference_for(
    policy: Supervised, context: RankContext[TrainJob], schedule: Schedule, batches: Batches
) -> ReferenceLogProbs | None:
    """Reads the reference from the cache, or computes it. Returns None if the run was asked to stop."""
    ranks, cached = policy.ranks, context.inputs / "reference"
    if not ranks.any(not cached.exists()):  # each node has its own cache, but all ranks must take the same branch
        with context.job.guard(context.inputs, cached.name):
            return ReferenceLogProbs.read(cached / REFERENCE_NAME)
    reference = _compute(policy, context, schedule, batches)
    is_first_on_node = ranks.rank % context.job.recipe.compute.ranks_per_node == 0
    if reference is not None and is_first_on_node and not context.job.replay:
        context.run.reference.mkdir(exist_ok=True)
        reference.write(context.run.reference / REFERENCE_NAME)
    return reference


def _compute(
    policy: Supervised, context: RankContext[TrainJob], schedule: Schedule, batches: Batches
) -> ReferenceLogProbs | None:
    """Computes the reference on the first epoch's micro-batches, so that rounding matches and step 1's loss is ln 2."""
    job, ranks, reference = context.job, policy.ranks, ReferenceLogProbs()
    steps = list(range(1, min(schedule.steps, schedule.steps_per_epoch) + 1))
    if job.replay:  # a replay needs only the batches that hold its own rows
        replayed = range(job.start_step + 1, job.replay.last_step + 1)
        needed = {row for step in replayed for row in schedule.rows_of(step)}
        steps = [step for step in steps if needed.intersection(schedule.rows_of(step))]
    for done, (_, batch) in enumerate(batches.of_steps(steps)):
        if ranks.is_first and done % max(PROGRESS_LINES, len(steps) // PROGRESS_LINES) == 0:
            text = f"Computing the reference's log-probabilities, once: batch {done + 1:,} of {len(steps):,}"
            emit(context.run.events, Activity(text=text))
        reference.train |= _log_probs(policy, batch)
        if ranks.any(context.stop.is_requested()):
            return None
    evaluates = job.replay is None or job.replay.last_evaluation is not None
    if evaluates and (held_out := batches.held_out()).rows.indices:
        if ranks.is_first:
            emit(context.run.events, Activity(text="Computing the reference's log-probabilities of the held-out rows"))
        reference.eval = _log_probs(policy, held_out)
    return reference


def _log_probs(policy: Supervised, batch: Batch) -> dict[int, tuple[float, ...]]:
    # Never stop inside a batch: stopping in the held-out rows would also discard the training rows' values.
    values = policy.infer(batch, should_stop=lambda: False)
    assert values is not None
    if not values.isfinite().all():
        raise RunFailed(
            "the reference's log-probabilities are not finite.", "Look for NaN in the base weights.", cause="not_finite"
        )
    return by_row(batch.rows, values)


def dpo_loss(rewards: torch.Tensor, labels: Sequence[Labels], settings: LossSection) -> torch.Tensor:
    """The loss summed over rows. A response's implicit reward is beta * (log policy - log reference)."""
    pairs = Comparisons.of(rewards, labels, settings)
    if settings.variant == "ipo":
        target = 0.5 * ~pairs.is_tie + pairs.margin
        return (pairs.weight * ((pairs.higher - pairs.lower - target) / settings.beta) ** 2).sum()
    return (pairs.weight * pairs.cross_entropy(settings.label_smoothing)).sum()


class Dpo(Supervised):
    """DPO with the base model as reference. Its log-probabilities are precomputed, so no second model is in memory."""

    trained_roles = ("policy",)
    has_dropout = False

    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        self.models = {"policy": factory.policy()}
        self.reference: ReferenceLogProbs | None = None

    @property
    def evaluates_before_training(self) -> bool:
        """An untrained policy equals its reference, so it would tie on every pair."""
        return self.recipe.loss.reference_free

    def prepare(self, context: RankContext[TrainJob], schedule: Schedule, batches: Batches) -> bool:
        if self.recipe.loss.reference_free:
            return True
        self.reference = reference_for(self, context, schedule, batches)
        return self.reference is not None

    def values(self, pack: Pack) -> torch.Tensor:
        log_probs: torch.Tensor = self.network(pack).log_probs
        return log_probs

    def scores(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        """Returns the implicit rewards."""
        if not self.recipe.loss.reference_free:
            assert self.reference is not None, "`prepare` comes first"
            values = values - self.reference.log_probs(rows, like=values)
        return self.recipe.loss.beta * values

    def loss_sum(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        return dpo_loss(self.scores(values, rows), rows.labels, self.recipe.loss)

    def metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        pairs = Comparisons.of(self.scores(values.double(), rows), rows.labels, self.recipe.loss)
        chosen, rejected = pairs.higher.mean().item(), pairs.lower.mean().item()
        rewards = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
        return pairs.accuracy() | rewards
