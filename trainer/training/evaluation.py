"""Scores the held-out rows, each exactly once, and writes the results."""

import json
from dataclasses import dataclass, field

import torch

from core.base.documents import FORMAT_VERSION, write_atomically
from core.base.errors import RunFailed
from core.data.balancing import fill_in_order
from core.protocol.evaluation import Evaluation, EvaluationReport
from core.protocol.job import append_line
from core.protocol.run_folder import RunFolder
from trainer.algorithms.base import Objective
from trainer.loader.batches import Batcher, Outputs, prefetch
from trainer.models.networks import Network
from trainer.runtime.lifetime import StopRequest
from trainer.runtime.ranks import Ranks


@dataclass
class Evaluator:
    batcher: Batcher
    objective: Objective
    ranks: Ranks
    run: RunFolder
    max_tokens: int
    history: list[Evaluation] = field(default_factory=list)

    @property
    def latest(self) -> Evaluation | None:
        return self.history[-1] if self.history else None

    def evaluate(self, network: Network, step: int, epoch: float, stop: StopRequest | None = None) -> bool:
        """False if `stop` was made before it ended. Nothing is recorded then."""
        rows, objective = len(self.batcher.examples), self.objective
        if rows == 0:
            return True
        if (outputs := self.outputs(network, stop)) is None:
            return False
        gathered = outputs.gathered()
        if not gathered.isfinite().all():
            raise RunFailed(
                f"the evaluation after {step} updates gave scores that are not finite.",
                "Lower optimizer.lr." if step else "Look for NaN in the base weights.",
            )
        labels = [self.batcher.labels(row) for row in range(rows)]
        figures = objective.metrics(gathered, labels)
        figures["loss"] = objective.loss_sum(gathered.double(), labels).item() / objective.count(labels)
        pairs = sum(len(each.comparisons()) for each in labels)
        self.history = [each for each in self.history if each.step < step]
        self.history.append(Evaluation(step=step, epoch=epoch, pairs=pairs, rows=rows, **figures))
        if self.ranks.is_first:
            self._write(outputs.by_row(objective.scores(gathered, labels)))
        return True

    @torch.no_grad()
    def outputs(self, network: Network, stop: StopRequest | None = None) -> Outputs | None:
        """None if `stop` cut any rank short. A forward pass needs no other rank, so shares may be unequal."""
        lengths, was_training = self.batcher.examples.packed_lengths, network.training
        rows = range(len(lengths))
        outputs = Outputs(rows, [self.batcher.labels(row) for row in rows], self.ranks)
        mine = fill_in_order(lengths, self.max_tokens)[self.ranks.rank :: self.ranks.count]
        network.eval()
        is_cut_short = False
        for _, batch in prefetch(self.batcher.micro_batch, mine):
            if is_cut_short := stop is not None and stop.is_made():
                break
            outputs.add(batch, network(batch.pack.to(self.ranks.device)))
            self.ranks.heartbeat.work()
        network.train(was_training)
        return None if self.ranks.sum(torch.tensor(int(is_cut_short))) else outputs

    def _write(self, scores: dict[int, tuple[float, ...]]) -> None:
        lines = []
        for index, own in scores.items():
            row = self.batcher.examples.row(index)
            in_file_order = row.labels.in_file_order(list(own))
            line = {"format_version": FORMAT_VERSION, "file": row.file, "row": row.number, "scores": in_file_order}
            lines.append(json.dumps(line) + "\n")
        write_atomically(self.run.evaluation_scores, "".join(lines))
        latest = self.history[-1]
        EvaluationReport(**dict(latest), history=self.history).write(self.run.evaluation)
        append_line(self.run.events, {"event": "evaluation", **latest.model_dump()})
