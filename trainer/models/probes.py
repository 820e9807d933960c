"""Probes: fixed rows whose tokens and scores are saved with an export, to detect a changed template or library."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from core.base.errors import BadInput
from core.stored.export import ExportMetadata, Probe
from trainer.batching.packing import pack_rows
from trainer.encoding.chat import Chat
from trainer.models.networks import Scorer
from trainer.models.pretrained import Pretrained
from trainer.models.probe_inputs import ProbeRow

FP32_TOLERANCE, BF16_TOLERANCE = 2e-3, 0.2
"""Relative to the scale of the scores. The bf16 tolerance applies if either the export or the check uses bf16."""


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[Any]:
    was_training = network.training
    with torch.no_grad():
        yield network.eval()
    network.train(was_training)


def _row(probe: Probe) -> ProbeRow:
    return ProbeRow(probe.prompt, probe.response, probe.has_image)


def _digest(tokens: list[int]) -> str:
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def framed_as_trained(pretrained: Pretrained, metadata: ExportMetadata) -> Pretrained:
    """A vision scorer may have been trained with a BOS or EOS beside its template's own. Its probes show that."""
    probe = next((each for each in metadata.probes if not each.has_image), None)
    if not (probe and pretrained.is_multimodal):
        return pretrained
    chat = pretrained.chat
    for writes_bos, adds_eos in product((chat.template_writes_bos, False), (chat.ends_with_eos, True)):
        framed = replace(chat, template_writes_bos=writes_bos, ends_with_eos=adds_eos)
        if _digest(_row(probe).tokens(framed)) == probe.tokens_sha256:
            return replace(pretrained, chat=framed)
    return pretrained


def recorded_probes(chat: Chat, rows: list[ProbeRow], scores: list[float]) -> list[Probe]:
    return [
        Probe(
            prompt=row.prompt,
            response=row.response or "",
            has_picture=row.has_image,
            tokens_sha256=_digest(row.tokens(chat)),
            score=score,
        )
        for row, score in zip(rows, scores, strict=True)
    ]


def check_probes(
    pretrained: Pretrained, scorer: Scorer, metadata: ExportMetadata, name: str, precision: str | None
) -> None:
    """Checks that the probes give the exported tokens and scores. With no `precision` (quantized), only the tokens."""
    scale = max(1.0, metadata.score_std or 0, *(abs(probe.score) for probe in metadata.probes))
    tolerance = scale * (FP32_TOLERANCE if precision == metadata.precision == "fp32" else BF16_TOLERANCE)
    hint = "Its files or the libraries have changed since it was exported. Use --skip-probes to score anyway."
    for probe in metadata.probes:
        row = _row(probe)
        if _digest(tokens := row.tokens(pretrained.chat)) != probe.tokens_sha256:
            raise BadInput(
                f"{name} fails its probes: its chat template or tokenizer gives other tokens.",
                hint,
                cause="probe_tokens",
            )
        pack = pack_rows([[tokens]], pretrained.chat.image_token_id, [pretrained.pixels(row.images)])
        with evaluating(scorer):
            score = scorer(pack.to(scorer.head.weight.device)).scores.item()
        if precision and not abs(score - probe.score) <= tolerance:
            raise BadInput(
                f"{name} fails its probes: one scores {score:.4f} instead of {probe.score:.4f}.",
                hint,
                cause="probe_scores",
            )
