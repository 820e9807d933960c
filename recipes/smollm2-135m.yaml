# A pretrained text model that trains on a CPU. Give it your own pairs with data.train=FILE.
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: null
train:
  epochs: 1
  batch_rows: 8
  precision: auto
optimizer:
  lr: 1e-4
  schedule: cosine
compute:
  gpus: auto
  micro_batch_tokens: auto
  bucket_elements: 10000000
kinds:
  grpo, ppo:
    optimizer:
      lr: 2e-5
    generation:
      max_new_tokens: 64
