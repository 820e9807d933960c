"""The base class of RM, CM, SFT and DPO: one model, a loss on one value per sequence, and one update per step."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import logsigmoid

from core.recipe.schema import LossSection
from core.rows.sample import Labels
from trainer.algorithms.algorithm import Algorithm, HeldOutResult, NotFinite, Optimizer
from trainer.batching.batches import Batch, Rows
from trainer.batching.packing import Pack
from trainer.models.networks import Network
from trainer.runtime.ranks import Ranks


class SequenceValues:
    """Gathers one value for each sequence of a batch from the ranks that computed them."""

    def __init__(self, rows: Rows, ranks: Ranks) -> None:
        self._sizes = _sizes(rows)
        self._own: dict[int, torch.Tensor] = {}
        self._ranks = ranks

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self._own.update(_split(rows, values.detach()))

    def gather(self) -> torch.Tensor:
        """Returns all the batch's values in row order, on the CPU. Every rank must call it."""
        zeros = torch.zeros(max(self._sizes.values()), device=self._ranks.device)
        return self._ranks.sum(torch.cat([self._own.get(row, zeros[:size]) for row, size in self._sizes.items()]))


def by_row(rows: Rows, values: torch.Tensor) -> dict[int, tuple[float, ...]]:
    return {row: tuple(own.tolist()) for row, own in _split(rows, values).items()}


def part_of(rows: Rows, values: torch.Tensor, chosen: Sequence[int]) -> tuple[torch.Tensor, Rows]:
    own, labels = _split(rows, values), dict(zip(rows.indices, rows.labels, strict=True))
    return torch.cat([own[row] for row in chosen]), Rows(rows.split, chosen, [labels[row] for row in chosen])


def tensor_like(other: torch.Tensor, values: Sequence[float], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns the values as a tensor on `other`'s device. The copy does not wait for the forward pass to end."""
    return torch.tensor(values, dtype=dtype or other.dtype).to(other.device, non_blocking=True)


def _sizes(rows: Rows) -> dict[int, int]:
    return {row: len(labels.ranks) for row, labels in zip(rows.indices, rows.labels, strict=True)}


def _split(rows: Rows, values: torch.Tensor) -> dict[int, torch.Tensor]:
    return dict(zip(rows.indices, values.split(list(_sizes(rows).values())), strict=True))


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


@dataclass(frozen=True)
class Comparisons:
    """The comparisons within a batch's rows: one for every two responses. Each tensor is (comparisons,)."""

    higher: torch.Tensor
    lower: torch.Tensor
    weight: torch.Tensor
    """The weights of a row add up to 1, so that a large group counts no more than a pair."""
    is_tie: torch.Tensor
    margin: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor, labels: Sequence[Labels], settings: LossSection) -> "Comparisons":
        found: list[tuple[int, int, float, bool, float]] = []
        start = 0
        for row in labels:
            pairs = row.comparisons(with_ties=settings.ties == "train")
            margin = settings.margin + settings.margin_scale * row.margin
            for high, low in pairs:
                is_tie = row.ranks[high] == row.ranks[low]
                found.append((start + high, start + low, 1 / len(pairs), is_tie, 0.0 if is_tie else margin))
            start += len(row.ranks)
        types = (torch.long, torch.long, None, torch.bool, None)
        high_at, low_at, *rest = (
            tensor_like(values, [each[i] for each in found], dtype) for i, dtype in enumerate(types)
        )
        return cls(values.index_select(0, high_at), values.index_select(0, low_at), *rest)

    def cross_entropy(self, label_smoothing: float) -> torch.Tensor:
        """The Bradley-Terry loss of each comparison. A tie has a target probability of one half."""
        gap = self.higher - self.lower - self.margin
        flip_chance = torch.full_like(gap, label_smoothing).masked_fill(self.is_tie, 0.5)
        return -(1 - flip_chance) * logsigmoid(gap) - flip_chance * logsigmoid(-gap)

    def accuracy(self) -> dict[str, float]:
        is_right = (self.higher > self.lower)[~self.is_tie]
        return {"accuracy": is_right.double().mean().item()} if len(is_right) else {}
