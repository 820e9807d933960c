format_version: 1
model:
  source: base
  revision: null
  pin: null
  image_splitting: null
data:
  train: train.jsonl
  eval: eval.jsonl
  eval_fraction: 0.05
  revision: null
  pin: null
  max_length: 4096
  limit_train: null
  limit_eval: null
  too_long: null
  bad_rows: error
  columns: {}
train:
  epochs: 3
  max_steps: null
  batch_rows: 4
  seed: 42
  precision: fp32
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  schedule: cosine
  warmup_ratio: 0.03
  clip: 1.0
loss:
  regularization: 0.001
  sign_weight: 1.0
  safety_labels: graded
eval:
  every_steps: null
checkpoint:
  every_steps: null
  every_minutes: 30.0
  every_epoch: false
  keep: 1
  keep_best: false
  shard_bytes: 500000000
compute:
  gpus: 0
  cpu_ranks: 2
  threads: 1
  micro_batch_tokens: 4608
  recompute_layers: 0
  bucket_elements: 1000
  offload: false
  deterministic: true
  hang_minutes: 15.0
