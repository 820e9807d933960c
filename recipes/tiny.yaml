# A small random LLaVA and synthetic images, both generated locally. It needs no download and no GPU.
model:
  source: tiny-llava
data:
  train: tiny-pictures:train
  eval: tiny-pictures:evaluation
train:
  epochs: 3
  precision: auto
optimizer:
  lr: 1e-3
compute:
  gpus: auto
  bucket_elements: 1000000
kinds:
  cm:
    optimizer:
      lr: 6e-4 # at 1e-3 in fp32, this seed stalls at 93.5%
  grpo, ppo:
    train:
      epochs: 1
    optimizer:
      lr: 3e-4
    generation:
      max_new_tokens: 16
    eval:
      every_steps: 16
  ppo:
    generation:
      responses: 4
