"""Takes a few steps of TRL's GRPOTrainer with the reward file in the working folder. It runs in TRL's environment."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

sys.path.insert(0, str(Path.cwd()))
from scorewright_reward import scorewright_reward

rollouts = []


def record(prompts, completions, **columns):
    """A second reward of 0, which sees what the first was asked."""
    rollouts.append([{"prompt": prompt, "response": each} for prompt, each in zip(prompts, completions, strict=True)])
    return [0.0] * len(prompts)


policy = AutoModelForCausalLM.from_pretrained(sys.argv[1])
before = policy.lm_head.weight.detach().clone()
settings = GRPOConfig(
    output_dir="trl",
    max_steps=3,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=12,
    learning_rate=1e-3,
    gradient_checkpointing=False,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
prompts = [{"prompt": [{"role": "user", "content": f"is wire {number} safe"}]} for number in range(6)]
trainer = GRPOTrainer(policy, [scorewright_reward, record], settings, Dataset.from_list(prompts))
trainer.train()
steps = [entry for entry in trainer.state.log_history if "reward" in entry]
moved = (policy.lm_head.weight - before).abs().max().item()
Path("found.json").write_text(json.dumps({"steps": steps, "rollouts": rollouts, "moved": moved}))
