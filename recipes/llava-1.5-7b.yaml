# The published Safe RLHF-V settings (arXiv 2503.17682), for 4 GPUs of 80 GB. BeaverTails-V is licensed CC BY-NC 4.0.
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
  zero_stage: 2
kinds:
  # Safe RLHF-V's policy stage, with the paper's rule for the multiplier. Its SFT term needs data.sft.
  grpo, ppo:
    optimizer:
      lr: 5e-7
    loss:
      kl: 0.02
      clip: 0.2
    cost:
      limit: -0.5
      lambda: 10
      lambda_lr: 0.1
      lambda_max: 20
      window: 1024 # published as 128 on each GPU, which takes 2 prompts a step
      delay: 1
    generation:
      max_new_tokens: 512
    compute:
      frozen_on_host: true
  ppo:
    rl:
      whiten: false
      # The published critics are fully trained, at 5e-7. That takes ZeRO-3, as in llava-1.5-7b-ppo.
      critic_rank: 16
      critic_lr: 1e-5
