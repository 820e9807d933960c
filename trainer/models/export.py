"""Writes model/: weights, tokenizer or processor, a model card and our own facts. With LoRA, adapter/ too."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from core.architectures.scorer_layouts import FACTS_FILE, ExportFacts
from core.base.documents import sync
from core.protocol.evaluation import Evaluation
from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from core.recipe.schema import POLICIES
from core.recipe.sources import HUB_ID
from trainer.models.family import Family
from trainer.models.networks import Network, Scorer
from trainer.models.probes import make_probes
from trainer.models.tokenizer import keep_tokenizer_as_saved


@dataclass(frozen=True)
class Exporter:
    job: Job
    run: RunFolder
    family: Family
    network: Network

    def export(self, folder: Path, steps: int, evaluation: Evaluation | None) -> None:
        """The model in memory is left as it is."""
        job, family, network = self.job, self.family, self.network
        facts = ExportFacts(
            kind=job.kind,
            precision=job.recipe.train.precision,
            base_model=job.base_model,
            score_mean=evaluation.score_mean if evaluation else None,
            score_std=evaluation.score_std if evaluation else None,
            probes=make_probes(family, network) if isinstance(network, Scorer) else [],
        )
        if family.has_adapters and folder == self.run.model:  # first, because model/ marks the run as finished
            from trainer.models.adapters import save_adapter

            with self._whole_or_not_at_all(self.run.adapter) as temporary:
                task = family.save_beside_adapter(network, temporary)
                save_adapter(family.model, temporary, job.recipe.model.source, job.recipe.model.revision, task)
                facts.write(temporary / FACTS_FILE)
                card = _card("adapter.md", job, family, steps, evaluation)
                (temporary / "README.md").write_text(card, encoding="utf-8")
        with self._whole_or_not_at_all(folder) as temporary:
            family.save(network, temporary)
            facts.write(temporary / FACTS_FILE)
            card = _card("policy.md" if job.kind in POLICIES else family.card_template, job, family, steps, evaluation)
            (temporary / "README.md").write_text(card, encoding="utf-8")

    @contextmanager
    def _whole_or_not_at_all(self, folder: Path) -> Iterator[Path]:
        temporary, replaced = self.run.work / "model", self.run.work / "replaced-model"
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        yield temporary
        keep_tokenizer_as_saved(temporary)
        usual_mode = (temporary / FACTS_FILE).stat().st_mode
        for path in temporary.iterdir():
            path.chmod(usual_mode)  # safetensors makes its files private, whatever the umask
        sync(*temporary.iterdir(), temporary)
        if folder.exists():
            folder.rename(replaced)
        temporary.rename(folder)
        sync(folder.parent)
        shutil.rmtree(replaced, ignore_errors=True)


def _card(template: str, job: Job, family: Family, steps: int, evaluation: Evaluation | None) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "cards"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["code"] = lambda name: "`" + re.sub(r"[`\s]", " ", name) + "`"
    recipe = job.recipe
    return templates.get_template(template).render(
        kind=job.kind,
        source=recipe.model.source,
        on_hub=bool(HUB_ID.fullmatch(recipe.model.source)),
        data=recipe.data.train,
        precision=recipe.train.precision,
        is_quantised=recipe.lora.quantize is not None,
        has_sign=recipe.loss.sign_weight > 0,
        steps=steps,
        evaluation=evaluation,
        family=family,
    )
