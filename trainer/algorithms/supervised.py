"""The base class of RM, CM, SFT and DPO: one model, a loss on one value per sequence, and one update per step."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import torch

from trainer.algorithms.algorithm import Algorithm, HeldOutResult, NotFinite, Optimizer
from trainer.algorithms.sequence_values import SequenceValues, by_row, part_of
from trainer.batching.batches import Batch, Rows
from trainer.batching.packing import Pack
from trainer.models.networks import Network


class Supervised(Algorithm):
    """An algorithm with one update per step. `values` is always (sequences,): row by row, in each row's label order."""

    has_dropout: ClassVar[bool] = True

    @property
    def network(self) -> Network:
        return self.models[self.trained_roles[0]].network

    @abstractmethod
    def values(self, pack: Pack) -> torch.Tensor:
        """Runs the network, and returns the output that the loss is computed from."""

    @abstractmethod
    def loss_sum(self, values: torch.Tensor, rows: Rows) -> torch.Tensor: ...

    def loss_count(self, rows: Rows) -> int:
        """Returns the divisor of `loss_sum`. It must be known before any forward pass."""
        return len(rows.labels)

    @abstractmethod
    def metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        """Returns all the metrics except the loss."""

    def scores(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        """Returns what eval_scores.jsonl records for each sequence."""
        return values

    def step(self, batch: Batch, optimizers: Mapping[str, Optimizer]) -> dict[str, float]:
        (optimizer,) = optimizers.values()
        self.network.train(self.has_dropout)
        count, computed = self.loss_count(batch.rows), SequenceValues(batch.rows, self.ranks)
        for micro_batch in batch.micro_batches:
            values = self.values(micro_batch.pack.to(self.ranks.device))
            optimizer.backward(self.loss_sum(values, micro_batch.rows) / count)
            computed.add(micro_batch.rows, values)
        optimizer.update()
        return self.metrics(computed.gather(), batch.rows)

    def evaluate(self, batch: Batch, should_stop: Callable[[], bool]) -> HeldOutResult | None:
        if (values := self.infer(batch, should_stop)) is None:
            return None
        if not values.isfinite().all():
            raise NotFinite
        scores = by_row(batch.rows, self.scores(values, batch.rows))
        return HeldOutResult(
            self.held_out_metrics(values, batch.rows),
            scores,
            lambda rows: self.held_out_metrics(*part_of(batch.rows, values, rows)),
        )

    def held_out_metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        loss = self.loss_sum(values.double(), rows).item() / self.loss_count(rows)
        return self.metrics(values, rows) | {"loss": loss}

    @torch.no_grad()
    def infer(self, batch: Batch, should_stop: Callable[[], bool]) -> torch.Tensor | None:
        """Returns the batch's values, without dropout or gradients, or None if `should_stop` interrupted any rank."""
        self.network.eval()
        computed, is_cut_short = SequenceValues(batch.rows, self.ranks), False
        for micro_batch in batch.micro_batches:
            if is_cut_short := should_stop():
                break
            computed.add(micro_batch.rows, self.values(micro_batch.pack.to(self.ranks.device)))
            self.ranks.heartbeat.work()
        return None if self.ranks.any(is_cut_short) else computed.gather()
