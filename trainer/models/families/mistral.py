"""Mistral. Within its sliding window, which limits a sequence's length here, it computes as Llama does."""

from trainer.models.families.llama import Llama

FAMILY = Llama
