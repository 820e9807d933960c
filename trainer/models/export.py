"""Exports model/, and with LoRA also adapter/. Each folder is written atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from core.base.documents import sync
from core.protocol.evaluation import Evaluation
from core.protocol.export import METADATA_FILE, ExportMetadata
from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from core.protocol.trained_rows import export_trained_rows
from trainer.models.model import Model
from trainer.models.model_card import model_card
from trainer.models.networks import Network, Scorer
from trainer.models.pretrained import Pretrained
from trainer.models.probes import make_probes
from trainer.models.saving import save_adapter, save_model


@dataclass(frozen=True)
class Exporter:
    job: Job
    run: RunFolder
    pretrained: Pretrained
    model: Model[Network]

    def export(self, folder: Path, steps: int, evaluation: Evaluation | None) -> None:
        """Writes the weights, the tokenizer, a model card and scorewright.json. The model in memory is unchanged."""
        job, pretrained, network = self.job, self.pretrained, self.model.network
        metadata = ExportMetadata(
            kind=job.kind,
            precision=job.recipe.train.precision,
            step=steps,
            base_model=job.base_model,
            score_mean=evaluation.score_mean if evaluation else None,
            score_std=evaluation.score_std if evaluation else None,
            error_rates=evaluation.error_rates() if evaluation and evaluation.counted_rates else None,
            probes=make_probes(pretrained, network) if isinstance(network, Scorer) else [],
        )
        # The adapter comes first, because model/ marks the run as finished.
        if self.model.has_adapters and folder == self.run.model and not pretrained.is_adapted:
            card = model_card(job, pretrained, self.model, steps, evaluation, is_adapter=True)
            with self._publishing(self.run.adapter, metadata, card) as temporary:
                save_adapter(pretrained, self.model, temporary, job.recipe.model)
                export_trained_rows(self.run, temporary, steps)
        card = model_card(job, pretrained, self.model, steps, evaluation, is_adapter=False)
        with self._publishing(folder, metadata, card) as temporary:
            save_model(pretrained, self.model, temporary)
            export_trained_rows(self.run, temporary, steps)

    @contextmanager
    def _publishing(self, folder: Path, metadata: ExportMetadata, card: str) -> Iterator[Path]:
        temporary, replaced = self.run.work / "model", self.run.work / "replaced-model"
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        yield temporary
        metadata.write(temporary / METADATA_FILE)
        (temporary / "README.md").write_text(card, encoding="utf-8")
        default_mode = (temporary / METADATA_FILE).stat().st_mode
        for path in temporary.iterdir():
            path.chmod(default_mode)  # safetensors makes its files private, whatever the umask
        sync(*temporary.iterdir(), temporary)
        if folder.exists():
            folder.rename(replaced)
        temporary.rename(folder)
        sync(folder.parent)
        shutil.rmtree(replaced, ignore_errors=True)
