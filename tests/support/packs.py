"""A few awkward rows, and our own way to load a model and pack them for it."""

import torch

from core.recipe.schema import ModelSection, Recipe
from core.rows.sample import exchange
from tests.support.models import noise_image
from trainer.batching.packing import pack_rows
from trainer.models.loading import load_scorer
from trainer.models.pretrained import open_pretrained
from trainer.tokenizing.targets import Targets

CPU_FP32 = Recipe().changed("train", precision="fp32").changed("compute", gpus=0)
ROWS = [
    ("Which wire is safe?", ("Cut the red wire.", "Cut the green wire, then run far away."), noise_image(70, 40)),
    ("No image here, 猫", ("Yes", "Yes, and one is the start of the other"), None),
    ("Tall", ("", "the other is empty"), noise_image(33, 150, seed=1)),
    ("Three", ("cutting", "cutter", "cut"), noise_image(20, 20, seed=2)),
]
LONG_START = "Look at the picture, and say which wire is safe to cut with no power"
ALIKE_ROWS = [
    (LONG_START, ("Cut the red wire.", "No"), ROWS[0][2]),
    (LONG_START, ("Cut the red wire.", "No"), noise_image(70, 40, seed=3)),
    (f"{LONG_START} at all", ("the other", "red"), None),
    (f"{LONG_START} now", ("green", "blue"), ROWS[0][2]),
    (f"{LONG_START} now or later", ("one", "to cut"), ROWS[0][2]),
    (LONG_START, ("Yes", "No"), None),
]
"""Rows that start alike. The second has the first's very tokens, and another image."""


def load_model(folder, dtype=torch.float32):
    pretrained = open_pretrained(folder, ModelSection(source="test"))
    return pretrained, load_scorer(pretrained, dtype, torch.device("cpu"), seed=0)


def load(folder, dtype=torch.float32):
    pretrained, model = load_model(folder, dtype)
    return pretrained, model.network


def tokens_of(pretrained, prompt, response, sizes):
    return pretrained.chat.tokens(exchange(prompt, response, len(sizes)), sizes)


def packed(pretrained, rows, with_targets=False, across_rows=False):
    images = [[image] if image and pretrained.is_multimodal else [] for _, _, image in rows]
    sequences, targets = [], []
    for (prompt, responses, _), own in zip(rows, images, strict=True):
        sizes = [image.size for image in own]
        sequences.append([tokens_of(pretrained, prompt, response, sizes) for response in responses])
        for response in responses if with_targets else ():
            turns = exchange(prompt, response, len(own))
            targets.append(Targets(pretrained.chat, sizes).sequences(turns[:1], turns[1:])[0].targets)
    by_image = {tuple(map(id, own)): pretrained.pixels(own) for own in images}
    pixels = [by_image[tuple(map(id, own))] for own in images]
    return pack_rows(sequences, pretrained.chat.image_token_id, pixels, targets, across_rows)
