"""Images that repeat: decoded once, encoded once, and the same bits whether or not their features were kept."""

import io
from types import SimpleNamespace

import pytest
import torch

from core.reading.image_store import ImageStoreWriter
from tests.support.models import noise_image
from tests.support.packs import load
from trainer.models.backbones import image_encoder
from trainer.training import loader as images


class Split(list):
    def row(self, index):
        return SimpleNamespace(images=self[index])


@pytest.fixture
def rows(tmp_path):
    with (tmp_path / "store").open("wb") as file:
        writer, stored = ImageStoreWriter(file), []
        for seed in range(3):
            noise_image(70, 40, seed=seed).save(encoded := io.BytesIO(), "PNG")
            stored.append(writer.add(encoded.getvalue(), None))
    return Split([stored[at]] for at in (0, 1, 0, 2, 2))


@pytest.mark.parametrize(("cost_to_keep", "kept"), [(0, [True, False, True, True, True]), (1e9, [False] * 5)])
def test_only_costly_images_that_repeat_are_kept(models, rows, tmp_path, monkeypatch, cost_to_keep, kept):
    monkeypatch.setattr(images, "MIN_COST_TO_KEEP", cost_to_keep)
    pixels = images.Images(tmp_path / "store", load(models("idefics3"))[0], [rows], True).of_rows(rows)
    assert [bool(image.kept_as) for (image,) in pixels] == kept
    assert pixels[0][0] is pixels[2][0] and not torch.equal(pixels[0][0].values, pixels[1][0].values)


def test_kept_features_spare_the_encoder_and_change_no_bit(models, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MIN_COST_TO_KEEP", 0)

    def encoded(max_bytes):
        monkeypatch.setattr(image_encoder, "MAX_KEPT_BYTES", max_bytes)
        (pretrained, scorer), calls = load(models("idefics3")), []
        pixels = [each for (each,) in images.Images(tmp_path / "store", pretrained, [rows], True).of_rows(rows)]
        encoder = scorer.backbone.image_encoder
        encoder.tower.embeddings.patch_embedding.register_forward_hook(
            lambda _, inputs, __: calls.append(len(inputs[0]))
        )
        return encoder(pixels), sum(calls) / len(pixels[0].values)

    (kept, with_room), (recomputed, with_none) = encoded(1 << 30), encoded(0)
    assert torch.equal(kept, recomputed) and (with_room, with_none) == (3, 5)
