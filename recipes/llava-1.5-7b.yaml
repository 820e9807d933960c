# The published Safe RLHF-V settings (arXiv 2503.17682). BeaverTails-V is licensed CC BY-NC 4.0.
# The revisions and hashes of the model and the data are in pins/.
model:
  source: llava-hf/llava-1.5-7b-hf
data:
  train: saferlhf-v/BeaverTails-V:train
  eval: saferlhf-v/BeaverTails-V:evaluation
  max_length: 4096
train:
  epochs: 3
  batch_rows: 16
  seed: 42
  precision: bf16
optimizer:
  lr: 3e-5
  betas: [0.9, 0.95]
  weight_decay: 0
  schedule: null # constant for an RM, cosine for the other kinds
  warmup_ratio: 0.03
  clip: 1.0
loss:
  regularization: 0.001
  sign_weight: 1.0
compute:
  gpus: 4
