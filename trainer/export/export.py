"""Exports model/, and with LoRA also adapter/. Each folder is proved, and then published atomically.

Reference: files > Exported models

A run's `model/` loads with plain transformers, and its README.md has the code.

- When batching, pad on the right and use the exported tokenizer's pad token. If the base model's pad token also ends a
  turn, the export has a new one.
- Plain transformers treats a turn's marker that is written inside a response as that token, whereas training treats it
  as text.
- A policy's generation_config.json is its base's, and also stops at the token that closes a turn.
- Under ZeRO-3 the weights are written a few layers at a time, or one at a time if they are large, each into a file.
- In bf16, scores differ from the trainer's by rounding error.
- An export of a type that transformers 4 knows computes the same there, whichever stack trained it. The exception is
  YaRN with an `original_max_position_embeddings` other than `max_position_embeddings`, a setting that 4.48 ignores in
  any model.
- The card's `base_model` is the hub model at the root of the chain of runs and adapters. It is left out if that is a
  local folder with no built-in pin.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from core.base.documents import sync
from core.base.errors import RunFailed
from core.metrics import SCORE_MEAN, SCORE_STD
from core.protocol.job import ExportingJob
from core.stored.evaluation import Evaluation
from core.stored.export import METADATA_FILE, ExportMetadata
from core.stored.faults import Faults
from core.stored.run_folder import RunFolder
from core.stored.trained_rows import export_trained_rows
from trainer.export.model_card import Fp32Merge, model_card, root_model
from trainer.export.proof import ExportProof
from trainer.export.saving import parts_of, save_adapter, save_model
from trainer.models.networks import Model, Network, Scorer
from trainer.models.pretrained import Pretrained
from trainer.models.probe_inputs import ExportDiffers
from trainer.models.probes import recorded_probes
from trainer.models.weights import KEPT_ENOUGH


@dataclass(frozen=True)
class Exporter:
    job: ExportingJob
    run: RunFolder
    pretrained: Pretrained
    model: Model[Network]
    note: Callable[[str], None] = print

    def export(self, folder: Path, steps: int, evaluation: Evaluation | None, faults: Faults | None = None) -> None:
        """Writes the weights, the tokenizer, a model card and scorewright.json. The model in memory is unchanged."""
        job, pretrained, model = self.job, self.pretrained, self.model
        proof = ExportProof(pretrained, model, next(model.network.parameters()).device)
        is_scorer, kept = isinstance(model.network, Scorer), self._share_kept_in_bf16()
        metadata = ExportMetadata(
            kind=job.kind,
            precision=job.recipe.train.precision,
            step=steps,
            base_model=job.base_model,
            root_model=root_model(job, pretrained),
            score_mean=evaluation.get(SCORE_MEAN) if evaluation else None,
            score_std=evaluation.get(SCORE_STD) if evaluation else None,
            error_rates=evaluation.error_rates() if evaluation and evaluation.counted_rates else None,
            probes=recorded_probes(pretrained.chat, proof.rows, proof.expected.tolist()) if is_scorer else [],
        )
        # The adapter comes first, because model/ marks the run as finished.
        if model.has_adapters and folder == self.run.model and not pretrained.is_adapted:
            card = model_card(job, pretrained, model, steps, evaluation, is_adapter=True, in_training=faults)
            try:
                with self._publishing(self.run.adapter, metadata, card) as temporary:
                    save_adapter(proof, temporary, job.recipe.model, self._is_in_parts)
                    export_trained_rows(self.run, temporary, steps)
            except ExportDiffers as error:  # peft misreads the adapters of a few types, whose merged model is right
                self.note(f"warning: the run has model/ and no adapter/, which would be wrong in peft: {error}")
        inherits = pretrained.is_merged_in_fp32 and model.module.dtype == torch.float32
        metadata.merged_in_fp32 = kept < KEPT_ENOUGH or inherits or None
        has_adapter = folder == self.run.model and self.run.adapter.exists() and not pretrained.is_merged_in_fp32
        merge = Fp32Merge(kept if kept < KEPT_ENOUGH else None, has_adapter) if metadata.merged_in_fp32 else None
        card = model_card(
            job, pretrained, model, steps, evaluation, is_adapter=False, fp32_merge=merge, in_training=faults
        )
        with self._keeping_if_unproved(folder), self._publishing(folder, metadata, card) as temporary:
            save_model(
                proof, temporary, torch.float32 if metadata.merged_in_fp32 else model.module.dtype, self._is_in_parts
            )
            export_trained_rows(self.run, temporary, steps)
        if kept < KEPT_ENOUGH and folder == self.run.model:
            self.note(f"The model is saved in fp32. Merged in bf16, it would hold {kept:.0%} of what was learned.")

    def _share_kept_in_bf16(self) -> float:
        if not self.model.has_adapters:
            return 1.0
        from trainer.models.adapters import share_kept_in_bf16  # peft takes a second to import

        return share_kept_in_bf16(self.model.module, parts_of(self.model, self._is_in_parts))

    @property
    def _is_in_parts(self) -> bool:
        return self.job.recipe.compute.is_sharded

    @property
    def _temporary(self) -> Path:
        return self.run.work / "model"

    @contextmanager
    def _keeping_if_unproved(self, folder: Path) -> Iterator[None]:
        shutil.rmtree(self.run.unproved_model, ignore_errors=True)
        try:
            yield
        except ExportDiffers as error:
            self._temporary.rename(self.run.unproved_model)
            raise RunFailed(
                f"loaded with plain transformers, {folder.name}/ would not be the model that was trained: {error}",
                f"Its files are in {self.run.unproved_model.name}/. This is a fault in Scorewright: please report it.",
                cause="unproved_export",
            ) from error

    @contextmanager
    def _publishing(self, folder: Path, metadata: ExportMetadata, card: str) -> Iterator[Path]:
        temporary, replaced = self._temporary, self.run.work / "replaced-model"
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
