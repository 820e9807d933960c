# LLaVA-1.5-7B with LoRA, for one GPU of 24 GB, or of 80 GB for RL.
# Add lora.quantize=nf4 to store the frozen layers in 4 bits.
extends: llava-1.5-7b
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 2e-4
compute:
  gpus: 1
kinds:
  grpo, ppo:
    optimizer:
      lr: 1e-5
