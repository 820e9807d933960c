"""Turns sharing off. It is appended to a copy of trainer/stages/train.py."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from trainer.algorithms import rollout
from trainer.models.row_scorer import RowScorer
from trainer.sampling.generator import Generator, Request, Response

generate_shared = Generator.generate


def generate_unshared(self: Generator, requests: Sequence[Request], on_progress: Any) -> list[list[Response]]:
    """All the responses are still decoded in one batch."""
    alone = [replace(request, streams=[name]) for request in requests for name in request.streams]
    found = (response for (response,) in generate_shared(self, alone, on_progress))
    return [list(islice(found, len(request.streams))) for request in requests]


Generator.generate = generate_unshared  # type: ignore[method-assign]
rollout._parts = lambda group, pretrained, max_tokens: [[number] for number in range(len(group.responses))]
RowScorer.parts = lambda self, sequences: ([number] for number in sequences)  # type: ignore[method-assign]
