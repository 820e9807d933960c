"""TRL's RewardTrainer or DPOTrainer, with activation checkpointing off. It runs in an environment of its own."""

import time
from itertools import pairwise
from pathlib import Path

import trl
from datasets import Dataset
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from benchmarks.sides.task import DEVICE, DTYPE, TASK, batches, finish, wait_for_device

IS_DPO = TASK["kind"] == "dpo"
ends, tokens = [], []


class Clock(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        wait_for_device()
        ends.append(time.perf_counter())

    on_train_begin = on_step_end


class Trainer(trl.DPOTrainer if IS_DPO else trl.RewardTrainer):
    def _get_train_sampler(self, *arguments):
        """Our batches, in our order. Its own grouping takes the timed rows, after the same first batch."""
        if not TASK.get("grouped"):
            return SequentialSampler(self.train_dataset)
        lengths = [max(len(row["chosen_ids"]), len(row["rejected_ids"])) for row in self.train_dataset]
        size = self.args.per_device_train_batch_size
        return [*range(size), *sorted(range(size, len(lengths)), key=lambda index: -lengths[index])]

    def training_step(self, model, inputs, *arguments):
        tokens.append(inputs["input_ids"].numel())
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
    callbacks=[Clock()],
    **reference,
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
finish(seconds=[end - start for start, end in pairwise(ends)], losses=losses, tokens=tokens, version=trl.__version__)
