"""Finds the family of a `model_type`."""

import importlib

from core.architectures.table import architecture_of
from trainer.models.family import Family


def family_of(model_type: object, model_name: str) -> Family:
    """Imports only the family that is needed, because each imports its model's code from transformers."""
    family: Family = importlib.import_module(f"{__package__}.{architecture_of(model_type, model_name).family}").FAMILY
    return family
