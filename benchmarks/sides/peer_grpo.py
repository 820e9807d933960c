"""TRL's GRPOTrainer, with no vLLM and no activation checkpointing. It runs in an environment of its own."""

from pathlib import Path

import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.sides.clock import Clock
from benchmarks.sides.task import DEVICE, DTYPE, TASK, finish

responses = TASK["batch"] * TASK["responses"]
settings = trl.GRPOConfig(
    output_dir=str(Path(TASK["out"]).parent / "trl"),
    model_init_kwargs={"dtype": DTYPE},
    per_device_train_batch_size=responses,
    num_generations=TASK["responses"],
    max_completion_length=TASK["new_tokens"],
    generation_kwargs={"min_new_tokens": TASK["new_tokens"]},
    beta=TASK["kl"],
    loss_type="grpo",
    shuffle_dataset=False,
    num_train_epochs=1,
    learning_rate=TASK["lr"],
    lr_scheduler_type="constant",
    adam_beta2=0.95,
    disable_dropout=True,
    gradient_checkpointing=False,
    use_vllm=False,
    bf16=TASK["precision"] == "bf16",
    use_cpu=DEVICE.type == "cpu",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = trl.GRPOTrainer(
    TASK["model"],
    reward_funcs=AutoModelForSequenceClassification.from_pretrained(TASK["reward"], dtype=DTYPE),
    args=settings,
    train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in TASK["prompts"]]),
    reward_processing_classes=AutoTokenizer.from_pretrained(TASK["reward"]),
    callbacks=[clock := Clock()],
)
trainer.train()
lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "loss" in entry]
seconds = clock.seconds()
finish(seconds=seconds, generated=[round(each * responses) for each in lengths], version=trl.__version__)
