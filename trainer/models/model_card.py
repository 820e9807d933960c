"""Writes the README.md of an export from the templates in cards/."""

import re
from pathlib import Path

import transformers
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from core.protocol.evaluation import Evaluation
from core.protocol.evidence import describe_errors
from core.protocol.job import Job
from core.recipe.schema import POLICIES
from core.recipe.sources import HUB_ID
from trainer.models.chat import PairChat
from trainer.models.model import Model
from trainer.models.networks import Network
from trainer.models.pretrained import Pretrained
from trainer.models.stacks.current import STACK


def model_card(
    job: Job, pretrained: Pretrained, model: Model[Network], steps: int, evaluation: Evaluation | None, is_adapter: bool
) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "cards"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["code"] = lambda name: "`" + re.sub(r"[`\s]", " ", name) + "`"
    recipe = job.recipe
    scorer = (
        "vision.md" if pretrained.is_multimodal else "pair.md" if isinstance(pretrained.chat, PairChat) else "text.md"
    )
    merged = "policy.md" if job.kind in POLICIES else scorer
    return templates.get_template("adapter.md" if is_adapter else merged).render(
        kind=job.kind,
        source=recipe.model.source,
        on_hub=bool(HUB_ID.fullmatch(recipe.model.source)),
        data=[each.train for each in recipe.data.sets().values()],
        precision=recipe.train.precision,
        is_quantized=recipe.lora.quantize is not None,
        has_sign=recipe.loss.sign_weight > 0,
        cost_limit=recipe.cost.limit if recipe.cost.model else None,
        steps=steps,
        evaluation=evaluation,
        is_multimodal=pretrained.is_multimodal,
        model_class=type(model.module).__name__,
        has_separate_head=model.has_separate_head,
        bias=model.bias,
        errors=describe_errors((evaluation and (evaluation.cost_models or [evaluation])) or ()),
        is_encoder=pretrained.architecture.is_encoder,
        chat=pretrained.chat,
        stack=STACK,
        version=transformers.__version__,
    )
