"""Scores the held-out rows, each exactly once, and writes the results."""

import json
from dataclasses import dataclass, field

import torch

from trainer.backbones.scorer import Scorer
from trainer.balancing import fill_in_order
from trainer.batches import Batcher, one_ahead
from trainer.documents import FORMAT_VERSION, write_atomically
from trainer.errors import RunFailed
from trainer.job import append_line
from trainer.objectives.ranking import Ranking
from trainer.ranks import Ranks
from trainer.results import Evaluation, EvaluationReport
from trainer.run_folder import RunFolder


@dataclass
class Evaluator:
    batcher: Batcher
    objective: Ranking
    ranks: Ranks
    run: RunFolder
    most_tokens: int
    history: list[Evaluation] = field(default_factory=list)

    @property
    def latest(self) -> Evaluation | None:
        return self.history[-1] if self.history else None

    def evaluate(self, scorer: Scorer, step: int, epoch: float) -> None:
        examples = self.batcher.examples
        if len(examples) == 0:
            return
        scores = self._scores(scorer)
        if not scores.isfinite().all():
            raise RunFailed(
                f"the evaluation after {step} updates gave scores that are not finite.",
                "Lower optimizer.lr." if step else "Look for NaN in the base weights.",
            )
        labels = [examples.row(index).labels for index in range(len(examples))]
        metrics = self.objective.metrics(scores.flatten(), labels)
        self.history = [each for each in self.history if each.step < step]
        self.history.append(Evaluation(step=step, epoch=epoch, pairs=len(examples), **metrics))
        if self.ranks.is_first:
            self._write(scores)

    @torch.no_grad()
    def _scores(self, scorer: Scorer) -> torch.Tensor:
        """A forward pass needs no other rank under ZeRO-2, so ranks may take unequal shares."""
        lengths = self.batcher.examples.packed_lengths
        scores = torch.zeros(len(lengths), 2, device=self.ranks.device)
        mine = fill_in_order(lengths, self.most_tokens)[self.ranks.rank :: self.ranks.count]
        scorer.eval()
        for rows, batch in one_ahead(self.batcher.micro_batch, mine):
            scores[rows[0] : rows[-1] + 1] = scorer(batch.pack.to(self.ranks.device)).view(-1, 2)
            self.ranks.heartbeat.work()
        scorer.train()
        return self.ranks.sum(scores)

    def _write(self, scores: torch.Tensor) -> None:
        lines = []
        for index, pair in enumerate(scores.tolist()):
            row = self.batcher.examples.row(index)
            in_file_order = pair[::-1] if row.labels.swapped else pair
            line = {"format_version": FORMAT_VERSION, "file": row.file, "row": row.number, "scores": in_file_order}
            lines.append(json.dumps(line) + "\n")
        write_atomically(self.run.evaluation_scores, "".join(lines))
        latest = self.history[-1]
        EvaluationReport(**dict(latest), history=self.history).write(self.run.evaluation)
        append_line(self.run.events, {"event": "evaluation", **latest.model_dump()})
