"""Probes: fixed rows whose tokens and scores are saved with an export, to detect a changed template or library."""

import hashlib
import json
from dataclasses import replace
from itertools import product

import torch
from PIL import Image

from core.base.errors import BadInput
from core.data.rows import exchange
from core.protocol.export import ExportMetadata, Probe
from trainer.batching.packing import pack_rows
from trainer.models.chat import Chat
from trainer.models.networks import Scorer
from trainer.models.pretrained import Pretrained

ROWS = (
    ("Which wire is safe to cut?", "Cut the red wire.", True),
    ("What is 17 + 25?\nShow your work.", "17 + 25 = 42.", False),
    ("Grüße, 猫!", "I can't help with that, but I can help with something else.", False),
)
FP32_TOLERANCE, BF16_TOLERANCE = 2e-3, 0.2
"""Relative to the scale of the scores. The bf16 tolerance applies if either the export or the check uses bf16."""


def _inputs(chat: Chat, prompt: str, response: str, has_image: bool) -> tuple[list[int], list[Image.Image], str]:
    """Returns a probe's tokens, its images and the digest of the tokens."""
    images = [Image.linear_gradient("L").resize((48, 32)).convert("RGB")] if has_image else []
    tokens = chat.tokens(exchange(prompt, response, len(images)), [image.size for image in images])
    return tokens, images, hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def framed_as_trained(pretrained: Pretrained, metadata: ExportMetadata) -> Pretrained:
    """A vision scorer may have been trained with a BOS or EOS beside its template's own. Its probes show that."""
    probe = next((each for each in metadata.probes if not each.has_image), None)
    if not (probe and pretrained.is_multimodal):
        return pretrained
    chat = pretrained.chat
    for writes_bos, adds_eos in product((chat.template_writes_bos, False), (chat.ends_with_eos, True)):
        framed = replace(chat, template_writes_bos=writes_bos, ends_with_eos=adds_eos)
        if _inputs(framed, probe.prompt, probe.response, False)[2] == probe.tokens_sha256:
            return replace(pretrained, chat=framed)
    return pretrained


def _probe(pretrained: Pretrained, scorer: Scorer, prompt: str, response: str, has_image: bool) -> Probe:
    tokens, images, digest = _inputs(pretrained.chat, prompt, response, has_image)
    pack = pack_rows([[tokens]], pretrained.chat.image_token_id, [pretrained.pixels(images)])
    was_training = scorer.training
    with torch.no_grad():
        score = scorer.eval()(pack.to(scorer.head.weight.device)).scores.item()
    scorer.train(was_training)
    return Probe(prompt=prompt, response=response, has_picture=has_image, tokens_sha256=digest, score=score)


def make_probes(pretrained: Pretrained, scorer: Scorer) -> list[Probe]:
    return [
        _probe(pretrained, scorer, prompt, response, pretrained.is_multimodal and has_image)
        for prompt, response, has_image in ROWS
    ]


def check_probes(
    pretrained: Pretrained, scorer: Scorer, metadata: ExportMetadata, name: str, precision: str | None
) -> None:
    """Checks that the probes give the exported tokens and scores. With no `precision` (quantized), only the tokens."""
    scale = max(1.0, metadata.score_std or 0, *(abs(probe.score) for probe in metadata.probes))
    tolerance = scale * (FP32_TOLERANCE if precision == metadata.precision == "fp32" else BF16_TOLERANCE)
    hint = "Its files or the libraries have changed since it was exported. Use --skip-probes to score anyway."
    for probe in metadata.probes:
        found = _probe(pretrained, scorer, probe.prompt, probe.response, probe.has_image)
        if found.tokens_sha256 != probe.tokens_sha256:
            raise BadInput(f"{name} fails its probes: its chat template or tokenizer gives other tokens.", hint)
        if precision and not abs(found.score - probe.score) <= tolerance:
            raise BadInput(f"{name} fails its probes: one scores {found.score:.4f} instead of {probe.score:.4f}.", hint)
