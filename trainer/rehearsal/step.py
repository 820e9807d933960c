"""Runs one step of the real algorithm and engine on the meta device, and measures it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Launches, RankUsage
from trainer.algorithms.algorithm import Algorithm, algorithm_of
from trainer.batching.packing import Pack
from trainer.engine.start import start_engine
from trainer.rehearsal.batches import MadeUpBatches
from trainer.rehearsal.fakes import FakeRanks, as_rank
from trainer.rehearsal.memory import MemoryTracker
from trainer.rehearsal.meta_models import MetaModelFactory, config_of, weights_of
from trainer.rehearsal.stand_ins import RehearsedRl


def rehearse_rank(job: RehearseJob, rank: int) -> RankUsage:
    # DPO's reference is only a few numbers per row, so its memory is negligible. RL's later epochs repeat its first.
    recipe = job.recipe.changed("loss", reference_free=True).changed("rl", epochs=1)
    # The made-up prompts are all alike, where real ones may have nothing in common.
    recipe = recipe.changed("compute", share_across_rows=False)
    job = job.model_copy(update={"recipe": recipe})
    batches, tracker = MadeUpBatches(job, rank), MemoryTracker(has_gpu=bool(recipe.compute.gpus))
    with as_rank(rank, job.rehearsal.ranks, recipe) as ranks:
        sharded_over = ranks if recipe.compute.is_sharded else None
        rl = RehearsedRl(job, job.rehearsal.rl, batches, tracker, sharded_over) if job.rehearsal.rl else None
        factory = rl or MetaModelFactory(config_of(job.rehearsal.config), recipe, job.computation, sharded_over)
        ranks.ring.on_gather = lambda whole: tracker.assign([whole], "gathered") if sharded_over else None
        algorithm, optimizers = algorithm_of(job.kind)(recipe, factory, ranks), {}
        exported = algorithm.trained_roles[0]
        with tracker:
            for role in algorithm.trained_roles:
                optimizers[role] = MeasuredOptimizer(algorithm, role, ranks, tracker)
                if rl:
                    rl.park()  # the optimizer has counted all of a critic's weights as on the device
            tracker.host_peak = 0  # ignore the engine's setup, which flattens each group on the host
            tracker.use = "images"
            batch = batches.batch(algorithm.models[exported].network)
            tracker.begin_step()
            ranks.ring.sums_read = ranks.ring.sent = 0
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"std\(\)")  # a made-up group may have only one response
                algorithm.step(batch, optimizers)
    return RankUsage(
        rank=rank,
        at_peak=tracker.at_peak,
        host_bytes=tracker.host_peak,
        sent_in_pass=sum(each.sent_in_pass for each in optimizers.values()),
        sent_in_step=sum(each.sent_in_update for each in optimizers.values()),
        launches=None if rl else optimizers[exported].launches,
        elementwise_bytes_per_token=optimizers[exported].elementwise_bytes_per_token,
        by_phase=tracker.by_phase if rl else {},
        launches_per_token=rl.launches_per_token if rl else None,
    )


class MeasuredOptimizer:
    """Implements `Optimizer`. It tells the tracker what the engine's tensors are for, and counts what it sends."""

    def __init__(self, algorithm: Algorithm, role: str, ranks: FakeRanks, tracker: MemoryTracker) -> None:
        model, recipe = algorithm.models[role], algorithm.recipe_for(role)
        self._ring, self._tracker, self._rate = ranks.ring, tracker, recipe.optimizer.lr
        self._phase = f"training the {role}" if role == algorithm.trained_roles[0] else "training a critic"
        weights = weights_of(model.module, model.network)
        tracker.assign(weights, "weights")
        tracker.use = "optimizer"
        self._engine = start_engine(model.network, recipe, ranks)
        tracker.assign(weights, "weights")  # the engine has moved them into buffers of its own
        self._engine.resume_after(1)  # allocates Adam's moments, which are in memory in every update but the first
        self.sent_in_pass = self.sent_in_update = 0
        self.launches = Launches()
        """Those of the step, up to the end of its last update."""
        self._tokens = self._elementwise_bytes = 0
        self._bytes_before_pass: int | None = None
        model.network.register_forward_pre_hook(self._begin_pass)
        self._sent_before_passes = 0
        if recipe.compute.is_sharded:
            model.network.backbone.register_forward_pre_hook(self._begin_layers)
        self._is_sharded = recipe.compute.is_sharded

    @property
    def elementwise_bytes_per_token(self) -> int:
        """From each forward pass with gradients to the end of its backward pass, in which the engine sums them."""
        return self._elementwise_bytes // max(1, self._tokens)

    def _begin_pass(self, _: torch.nn.Module, arguments: tuple[Pack, ...]) -> None:
        if torch.is_grad_enabled():
            self._tokens += len(arguments[0].token_ids)
            if self._bytes_before_pass is None:
                self._bytes_before_pass = self._tracker.elementwise_bytes

    def _begin_layers(self, *_: object) -> None:
        """What was gathered before them is not gathered for each pass."""
        if torch.is_grad_enabled():
            self._sent_before_passes, self._ring.sent = self._sent_before_passes + self._ring.sent, 0

    def backward(self, loss: torch.Tensor) -> None:
        with self._in_engine():
            self._engine.backward(loss)
        self.sent_in_pass, self._ring.sent = self._ring.sent, 0
        if self._bytes_before_pass is not None:
            self._elementwise_bytes += self._tracker.elementwise_bytes - self._bytes_before_pass
            self._bytes_before_pass = None

    def update(self) -> None:
        with self._in_engine():
            self._engine.update(2, self._rate)
        self.sent_in_update, self._ring.sent = self._sent_before_passes + self._ring.sent, 0
        self.launches = self._tracker.launches.model_copy()
        self.launches.syncs += self._ring.sums_read

    @contextmanager
    def _in_engine(self) -> Iterator[None]:
        tracker, self._ring.sent = self._tracker, self._ring.sent * self._is_sharded
        tracker.use, tracker.buffer_use, tracker.host_has_values = "temporary", "gradients", False
        yield
        tracker.use, tracker.buffer_use, tracker.host_has_values = "activations", None, True
        tracker.end_phase(self._phase)
