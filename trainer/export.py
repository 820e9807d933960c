"""Writes model/: weights, tokenizer or processor, and a model card."""

import os
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trainer.backbones.family import Family
from trainer.backbones.scorer import Scorer
from trainer.job import Job
from trainer.recipe.sources import HUB_ID
from trainer.results import Evaluation
from trainer.run_folder import RunFolder


def export(job: Job, run: RunFolder, family: Family, scorer: Scorer, steps: int, history: list[Evaluation]) -> None:
    """model/ appears whole or not at all."""
    aside = run.work / "model"
    aside.mkdir()
    family.save(scorer, aside)
    card = _model_card(job, family, steps, history[-1] if history else None)
    (aside / "README.md").write_text(card, encoding="utf-8")
    usual_mode = (aside / "README.md").stat().st_mode
    for path in aside.iterdir():
        path.chmod(usual_mode)  # safetensors makes its files private, whatever the umask
        with path.open("rb") as file:
            os.fsync(file.fileno())
    aside.rename(run.model)


def _model_card(job: Job, family: Family, steps: int, evaluation: Evaluation | None) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "cards"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["code"] = lambda name: "`" + re.sub(r"[`\s]", " ", name) + "`"
    recipe = job.recipe
    return templates.get_template(family.card_template).render(
        kind=job.kind,
        source=recipe.model.source,
        on_hub=bool(HUB_ID.fullmatch(recipe.model.source)),
        data=recipe.data.train,
        precision=recipe.train.precision,
        has_sign=recipe.loss.sign_weight > 0,
        steps=steps,
        evaluation=evaluation,
        family=family,
    )
