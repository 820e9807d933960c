"""Turns sharing off. It is appended to a copy of trainer/stages/train.py."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from core.rows.balancing import rollout_micro_batches
from trainer.algorithms import rollout
from trainer.models.row_scorer import RowScorer
from trainer.sampling.policy_sampler import PolicySampler
from trainer.sampling.sampler import Query, Response

sample_shared = PolicySampler.sample


def sample_unshared(self: PolicySampler, queries: Sequence[Query], on_progress: Any) -> list[list[Response]]:
    """All the responses are still decoded in one batch."""
    alone = [replace(query, streams=[name]) for query in queries for name in query.streams]
    found = (response for (response,) in sample_shared(self, alone, on_progress))
    return [list(islice(found, len(query.streams))) for query in queries]


PolicySampler.sample = sample_unshared  # type: ignore[method-assign]
vars(rollout)["rollout_micro_batches"] = lambda prompts, _, limit: rollout_micro_batches(prompts, False, limit)
RowScorer.parts = lambda self, sequences: ([number] for number in sequences)  # type: ignore[method-assign]
