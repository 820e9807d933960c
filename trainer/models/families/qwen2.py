"""Qwen2: Llama's layers, with biases inside the projections."""

from trainer.models.families.llama import Llama

FAMILY = Llama
