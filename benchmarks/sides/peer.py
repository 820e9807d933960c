"""TRL's RewardTrainer or DPOTrainer, with activation checkpointing off. It runs in an environment of its own."""

from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.sides.clock import Clock
from benchmarks.sides.task import DEVICE, DTYPE, TASK, batches, finish

IS_DPO = TASK["kind"] == "dpo"
tokens: list[int] = []


class Trainer(trl.DPOTrainer if IS_DPO else trl.RewardTrainer):  # type: ignore[misc]
    def _get_train_sampler(self, *arguments: Any) -> SequentialSampler:
        """Our batches, in our order."""
        return SequentialSampler(self.train_dataset)

    def training_step(self, model: Any, inputs: Any, *arguments: Any) -> Any:
        tokens.append(int(inputs["attention_mask"].sum()))
        return super().training_step(model, inputs, *arguments)


rows = [
    {"prompt": row["prompt"]} | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for batch in batches()
    for row in batch
]
settings = (trl.DPOConfig if IS_DPO else trl.RewardConfig)(
    output_dir=str(Path(TASK["out"]).parent / "trl"),
    per_device_train_batch_size=len(batches()[0]),
    num_train_epochs=1,
    learning_rate=TASK["lr"],
    lr_scheduler_type="constant",
    adam_beta2=0.95,
    gradient_checkpointing=False,
    bf16=TASK["precision"] == "bf16",
    use_cpu=DEVICE.type == "cpu",
    max_length=None,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
model_class = AutoModelForCausalLM if IS_DPO else AutoModelForSequenceClassification
reference = {"ref_model": model_class.from_pretrained(TASK["model"], dtype=DTYPE)} if IS_DPO else {}
trainer = Trainer(
    model_class.from_pretrained(TASK["model"], dtype=DTYPE),
    args=settings,
    train_dataset=Dataset.from_list(rows),
    processing_class=AutoTokenizer.from_pretrained(TASK["model"]),
    callbacks=[clock := Clock()],
    **reference,
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
finish(seconds=clock.seconds(), losses=losses, tokens=tokens, version=trl.__version__)
