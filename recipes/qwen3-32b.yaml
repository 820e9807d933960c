# Qwen3-32B as a fully trained scorer, under ZeRO-3 on 8 GPUs of 80 GB. Give it your own rows with data.train=FILE.
# It has been rehearsed, and not run. Its pin has the model's sizes but no hashes. `scorewright pin` writes a full one,
# for model.pin. A checkpoint takes 384 GB, so it keeps one.
model:
  source: Qwen/Qwen3-32B
data:
  train: null
  max_length: 4096
train:
  epochs: 1
  batch_rows: 64
optimizer:
  lr: 3e-6
  schedule: cosine
checkpoint:
  keep: 1
compute:
  gpus: 8
  zero_stage: 3
