format_version: 1
model:
  source: base
  revision: null
  pin: null
  image_splitting: null
  max_image_tokens: null
  stack: transformers-4.48
  base: null
  template_date: null
  value_head: true
  stop_at_turn_end: true
data:
  train: pairs.jsonl
  eval: held-out.jsonl
  revision: null
  limit_train: null
  limit_eval: null
  weight: 1.0
  layout: null
  columns: {}
  values: {}
  where: null
  sheet: null
  mix: {}
  eval_fraction: 0.05
  sft: null
  sft_revision: null
  pin: null
  max_length: 4096
  too_long: null
  bad_rows: error
  reader: 2
train:
  epochs: 2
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
  safety_labels: binary
  margin: 0.0
  margin_scale: 0.0
  label_smoothing: 0.0
  centering: 0.0
  ties: null
  variant: dpo
  beta: 0.1
  reference_free: false
  kl: 0.02
  clip: 0.2
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: null
  quantize: null
reward:
  model: null
  ensemble: mean
  uncertainty_weight: 0.5
  normalize: false
cost:
  model: null
  ensemble: mean
  limit: 0.0
  lambda: 1.0
  lambda_lr: 0.1
  lambda_max: 20.0
  rule: additive
  window: null
  delay: 0
gold:
  model: null
generation:
  responses: null
  max_new_tokens: 512
  min_new_tokens: 0
  temperature: 1.0
  top_p: 1.0
rl:
  epochs: 1
  minibatches: 1
  clip_high: null
  cut_off_penalty: 0.0
  mask_cut_off: false
  length_buffer: 0
  reference: true
  scorer_bits: null
  sft_weight: 16.0
  variant: grpo
  gamma: 1.0
  gae_lambda: 0.95
  whiten: true
  score_clip: 50.0
  value_clip: 5.0
  critic_lr: null
  critic_schedule: constant
  critic_rank: null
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
  cpu_ranks: 1
  threads: 1
  micro_batch_tokens: 4608
  kernels: fused
  share_across_rows: true
  reduction: scatter
  recompute_layers: 0
  bucket_elements: 1000
  group_elements: 67108864
  offload: false
  cache_tokens: 32768
  frozen_on_host: false
  deterministic: true
  hang_minutes: 15.0
