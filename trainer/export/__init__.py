"""Writes a trained model with its card, and proves that plain transformers loads it right."""
