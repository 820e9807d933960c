"""Adapters made by plain peft, and the files that the harness gives the trainer for a model."""

import peft
import torch

from core.recipe.schema import ModelSection
from harness.inputs.model import open_model
from harness.report.reporter import QuietReporter


def save_adapter(model, folder, task=None, **settings):
    """Returns the adapted model, whose trained weights are random."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings, task_type=task)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


def as_given_to_trainer(source, folder, **settings):
    folder.mkdir()
    for file in open_model(ModelSection(source=str(source), **settings), QuietReporter()).verified_files(
        QuietReporter()
    ):
        (folder / file.name).symlink_to(file.path)
    return folder
