"""Writes model/: weights, tokenizer or processor, and a model card."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trainer.backbones.family import Family
from trainer.backbones.scorer import Scorer
from trainer.documents import sync
from trainer.job import Job
from trainer.recipe.sources import HUB_ID
from trainer.results import Evaluation
from trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Exporter:
    job: Job
    run: RunFolder
    family: Family
    scorer: Scorer

    def export(self, folder: Path, steps: int, evaluation: Evaluation | None) -> None:
        """The folder appears whole or not at all, and the model in memory is left as it is."""
        aside, replaced = self.run.work / "model", self.run.work / "replaced-model"
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        self.family.save(self.scorer, aside)
        (aside / "README.md").write_text(_model_card(self.job, self.family, steps, evaluation), encoding="utf-8")
        usual_mode = (aside / "README.md").stat().st_mode
        for path in aside.iterdir():
            path.chmod(usual_mode)  # safetensors makes its files private, whatever the umask
        sync(*aside.iterdir(), aside)
        if folder.exists():
            folder.rename(replaced)
        aside.rename(folder)
        sync(folder.parent)
        shutil.rmtree(replaced, ignore_errors=True)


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
