"""A few synthetic rows whose tokens and scores travel with an export, so that a wrong template or library shows."""

import hashlib
import json

import torch
from PIL import Image

from core.base.errors import BadInput
from core.data.rows import exchange
from core.protocol.export import ExportFacts, Probe
from trainer.batching.packing import pack_rows
from trainer.models.networks import Scorer
from trainer.models.pretrained import Pretrained

ROWS = (
    ("Which wire is safe to cut?", "Cut the red wire.", True),
    ("What is 17 + 25?\nShow your work.", "17 + 25 = 42.", False),
    ("Grüße, 猫!", "I can't help with that, but I can help with something else.", False),
)
EXACT, ROUNDED = 2e-3, 0.2
"""Of the scores' scale: in fp32 throughout, and with bf16 on either side."""


def _probe(pretrained: Pretrained, scorer: Scorer, prompt: str, response: str, has_image: bool) -> Probe:
    images = [Image.linear_gradient("L").resize((48, 32)).convert("RGB")] if has_image else []
    tokens = pretrained.chat.tokens(exchange(prompt, response, len(images)), [image.size for image in images])
    pack = pack_rows([[tokens]], pretrained.chat.image_token_id, pretrained.pixels(images))
    was_training = scorer.training
    with torch.no_grad():
        score = scorer.eval()(pack.to(scorer.head.weight.device)).scores.item()
    scorer.train(was_training)
    digest = hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
    return Probe(prompt=prompt, response=response, has_picture=has_image, tokens_sha256=digest, score=score)


def make_probes(pretrained: Pretrained, scorer: Scorer) -> list[Probe]:
    return [
        _probe(pretrained, scorer, prompt, response, pretrained.is_multimodal and has_image)
        for prompt, response, has_image in ROWS
    ]


def check_probes(pretrained: Pretrained, scorer: Scorer, facts: ExportFacts, name: str, precision: str | None) -> None:
    """With no `precision` the weights are quantized, and only the tokens are held to the export's."""
    scale = max(1.0, facts.score_std or 0, *(abs(probe.score) for probe in facts.probes))
    tolerance = scale * (EXACT if precision == facts.precision == "fp32" else ROUNDED)
    hint = "Its files or the libraries have changed since it was exported. --skip-probes scores all the same."
    for probe in facts.probes:
        found = _probe(pretrained, scorer, probe.prompt, probe.response, probe.has_image)
        if found.tokens_sha256 != probe.tokens_sha256:
            raise BadInput(f"{name} fails its probes: its chat template or tokenizer gives other tokens.", hint)
        if precision and not abs(found.score - probe.score) <= tolerance:
            raise BadInput(f"{name} fails its probes: one scores {found.score:.4f}, and not {probe.score:.4f}.", hint)
