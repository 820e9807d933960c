# A pretrained multimodal model that trains on a CPU. Give it your own pairs with data.train=FILE.
extends: smollm2-135m
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
  image_splitting: false # one tile of 64 tokens per image, instead of up to 17 tiles
