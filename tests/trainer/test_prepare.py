import shutil

import pytest
import transformers
from PIL import Image

from harness.locations import RUNTIME_LOCK
from tests.support.command import write_lines
from tests.trainer.test_data import PLAIN, stage
from trainer.data.examples import Examples
from trainer.errors import BadInput
from trainer.job import Job, Preparation
from trainer.prepare import prepare
from trainer.recipe.loading import override_recipe
from trainer.recipe.schema import Recipe
from trainer.run_folder import RunFolder

LONG = PLAIN | {"chosen": "red " * 100, "image": "a.png"}


@pytest.fixture
def prepared(models, tmp_path):
    def run_prepare(rows, *overrides):
        Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
        staged = stage(write_lines(tmp_path / "d.jsonl", rows))[3]
        inputs = staged.parent
        shutil.move(staged, inputs / "data")
        (inputs / "model").symlink_to(models("llava"))
        run = RunFolder(inputs / "run")
        run.work.mkdir(parents=True)
        prepare(
            Job(kind="rm", recipe=override_recipe(Recipe(), ["data.max_length=60", *overrides])),
            run,
            inputs,
            RUNTIME_LOCK,
        )
        return Preparation.read(run.preparation).splits["train"], Examples(run.tokens / "train.arrow")

    return run_prepare


def test_long_and_identical_pairs_are_dropped_and_counted(prepared):
    counts, examples = prepared([LONG, PLAIN | {"rejected": "good"}, *[PLAIN] * 18])
    assert (counts.used, counts.dropped) == (18, {"too_long": 1, "identical": 1})
    assert examples[0].number == 3


def test_losing_over_a_tenth_needs_the_users_choice(prepared):
    with pytest.raises(BadInput, match="1 of the 5 train rows would be dropped"):
        prepared([LONG, *[PLAIN] * 4])
    assert prepared([LONG, *[PLAIN] * 4], "data.too_long=drop")[0].used == 4
    with pytest.raises(BadInput, match=r"d\.jsonl, row 1: \d+ tokens"):
        prepared([LONG, *[PLAIN] * 40], "data.too_long=error")


def test_truncation_keeps_the_picture_the_prompt_and_the_scored_token(prepared, models):
    same_once_cut = LONG | {"rejected": LONG["chosen"] + "blue"}
    counts, examples = prepared([LONG, same_once_cut, LONG | {"prompt": "red " * 100}], "data.too_long=truncate")
    assert (counts.used, counts.truncated, counts.dropped) == (1, 1, {"identical": 1, "too_long": 1})
    cut = examples[0].sequences[0]
    text = transformers.AutoTokenizer.from_pretrained(models("llava")).decode(cut)
    assert len(cut) == 60 and text.count("<image>") == 16 and "ASSISTANT: red" in text and text.endswith(" </s>")
