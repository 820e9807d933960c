# Qwen3-8B as a scorer or a policy, for 4 GPUs of 80 GB. Give it your own rows with data.train=FILE.
# Its weights could not be fetched where this recipe was written, so it has only been rehearsed, and its pin has the
# model's sizes but no hashes. `scorewright pin` writes a full one, for model.pin.
model:
  source: Qwen/Qwen3-8B
data:
  train: null
  max_length: 4096
train:
  epochs: 1
  batch_rows: 64
optimizer:
  lr: 5e-6
  schedule: cosine
compute:
  gpus: 4
kinds:
  grpo, ppo:
    train:
      batch_rows: 16
    optimizer:
      lr: 1e-6
    compute:
      frozen_on_host: true
  ppo:
    rl:
      critic_rank: 16
      critic_lr: 1e-5
