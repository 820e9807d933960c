"""The pinned pretrained models on public data. They are downloaded on first use."""

import pytest
from PIL import Image, ImageOps

from tests.support.command import lines_of, receipt_of, scorewright, users
from tests.support.models import scorer_from_card

pytestmark = pytest.mark.slow
BRIEFLY = [
    "train.precision=fp32",
    "train.max_steps=2",
    "train.batch_rows=2",
    "data.limit_train=4",
    "data.limit_eval=3",
    "checkpoint.keep=0",
]


def trained(tmp_path, *arguments, dtype="auto"):
    scorewright("train", *arguments, *BRIEFLY, "--cpu-ranks", 2, "--out", tmp_path / "run", env=users("HF_HUB_OFFLINE"))
    inputs = receipt_of(tmp_path / "run")["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert {each["annotations"]["pinned"] for each in inputs if each["name"].startswith("base-model/")} == {True}
    return scorer_from_card(tmp_path / "run" / "model", dtype), lines_of(tmp_path / "run" / "eval_scores.jsonl")


def test_a_smolvlm_export_gives_the_trainers_scores(models, shared_data, tmp_path):
    path = shared_data / "photo-descriptions" / "pairs.jsonl"
    score, recorded = trained(tmp_path, "rm", "--recipe", "smolvlm-256m", f"data.train={path}")
    assert len(recorded) == 3
    for each in recorded:
        row = lines_of(path)[each["row"] - 1]
        image = ImageOps.exif_transpose(Image.open(path.parent / row["image"])).convert("RGB")
        assert [score(row["question"], row[side], image) for side in ("chosen", "rejected")] == pytest.approx(
            each["scores"], abs=1e-4
        )


# In fp32, transformers' own attention kernels disagree about Pythia by over 2e-4, so its reference is float64.
@pytest.mark.parametrize(
    ("source", "dtype", "tolerance"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "auto", 1e-4), ("EleutherAI/pythia-70m", "float64", 2e-5)],
)
def test_a_text_export_gives_the_trainers_scores(models, shared_data, tmp_path, source, dtype, tolerance):
    folder = shared_data / "pku-safety"
    data = f"data.train={folder}", f"data.eval={folder}"
    score, recorded = trained(tmp_path, "cm", f"model.source={source}", *data, dtype=dtype)
    assert len(recorded) == 3
    for each in recorded:
        row = lines_of(folder / each["file"])[each["row"] - 1]
        assert [score(row["prompt"], row[f"response_{side}"]) for side in (0, 1)] == pytest.approx(
            each["scores"], abs=tolerance
        )
