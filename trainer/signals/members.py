"""The models other than scorers that give a signal: a classifier's labels, and a judge."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from core.protocol.job import Member, RankJob, Scoring
from core.protocol.scores import UNANSWERED, Scored
from core.recipe.schema import Recipe
from trainer.batching.packing import Pack
from trainer.encoding.reading import JudgeChat
from trainer.engine.holding import OUTER
from trainer.models.factory import frozen_classifier, frozen_policy
from trainer.models.networks import Classifier, Policy, head_for
from trainer.models.row_scorer import RowScorer
from trainer.runtime.ranks import Ranks


class LabelScorer(RowScorer):
    """Computes a classifier once, and gives each of several members its label's logit."""

    network: Classifier

    def _load(self, recipe: Recipe, sharded_over: Ranks | None) -> Classifier:
        self._others = list(self._members)[1:]
        return frozen_classifier(self.pretrained, recipe, self._bits, self._device, sharded_over)

    def _outputs(self, pack: Pack) -> torch.Tensor:
        logits, labels = self.network(pack), [member.label or 0 for member in self._members.values()]
        if self.pretrained.config.problem_type != "single_label_classification":
            return torch.stack([logits[:, label] for label in labels], 1)
        is_own = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
        rest = (logits.masked_fill(is_own[label], -torch.inf).logsumexp(1) for label in labels)
        return torch.stack([logits[:, label] - others for label, others in zip(labels, rest, strict=True)], 1)

    def by_member(self, scored: Scored) -> dict[str, Scored]:
        columns = [scored.scores, *scored.extras.values()]
        return {
            name: scored.model_copy(update={"scores": scores, "extras": {}})
            for name, scores in zip(self._members, columns, strict=True)
        }


class JudgeScorer(RowScorer):
    """Gives the log-odds of a language model's next token, from one forward pass."""

    network: Policy

    def _load(self, recipe: Recipe, sharded_over: Ranks | None) -> Policy:
        (member,) = self._members.values()
        assert member.judge is not None
        self._others = [UNANSWERED]
        positive, negative = JudgeChat(member.name, self.pretrained.chat, member.judge).answers()
        self._answers, self._positives = torch.tensor(positive + negative, device=self._device), len(positive)
        network = frozen_policy(self.pretrained, recipe, self._bits, self._device, sharded_over)
        with network.holder.holding(OUTER):
            self._head = head_for(network.head, self._answers)
        return network

    def _outputs(self, pack: Pack) -> torch.Tensor:
        states, found = self.network.backbone(pack, only_last=True)[: pack.sequences], []
        for chunk in states.split(self.network.chunk_tokens):
            logits, (positive, negative) = (
                self.network.head(chunk),
                self._head(chunk).tensor_split([self._positives], 1),
            )
            is_unanswered = logits[:, self._answers].amax(1) < logits.amax(1)
            found.append(torch.stack([positive.logsumexp(1) - negative.logsumexp(1), is_unanswered.float()], 1))
        return torch.cat(found)


def load_model(
    job: RankJob,
    scoring: Scoring,
    members: Mapping[str, Member],
    inputs: Path,
    device: torch.device,
    note: Callable[[str], None],
    sharded_over: Ranks | None = None,
) -> RowScorer:
    """`members` is one group of `by_model`."""
    name, first = next(iter(members.items()))
    model = {"label": LabelScorer, "judge": JudgeScorer}.get(first.form, RowScorer)
    return model(job, scoring, members, inputs / name, device, note, sharded_over)
