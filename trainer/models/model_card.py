"""Writes the README.md of an export from the templates in cards/."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from core.protocol.evaluation import Evaluation
from core.protocol.job import Job
from core.recipe.schema import POLICIES
from core.recipe.sources import HUB_ID
from trainer.models.pretrained import Pretrained


def model_card(job: Job, pretrained: Pretrained, steps: int, evaluation: Evaluation | None, is_adapter: bool) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "cards"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["code"] = lambda name: "`" + re.sub(r"[`\s]", " ", name) + "`"
    recipe = job.recipe
    merged = "policy.md" if job.kind in POLICIES else "vision.md" if pretrained.is_multimodal else "text.md"
    return templates.get_template("adapter.md" if is_adapter else merged).render(
        kind=job.kind,
        source=recipe.model.source,
        on_hub=bool(HUB_ID.fullmatch(recipe.model.source)),
        data=recipe.data.train,
        precision=recipe.train.precision,
        is_quantized=recipe.lora.quantize is not None,
        has_sign=recipe.loss.sign_weight > 0,
        steps=steps,
        evaluation=evaluation,
        is_multimodal=pretrained.is_multimodal,
        family=pretrained.family,
    )
