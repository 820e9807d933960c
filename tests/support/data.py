"""Synthetic rows, and the host's way to read them."""

import io
import random
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from core.base.errors import BadInput
from core.kinds import PURPOSES
from core.reading.reader import SampleReader
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.rows.sample import read_samples
from core.tables.files import DataFile
from harness.data.hints import trying_hints_of_sets, with_advice
from harness.data.row_store import stage_data
from harness.data.usable_rows import refuse_broken
from tests.support.command import write_lines
from tests.support.saving import save

CASES = Path(__file__).parents[1] / "cases"
PLAIN = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
STUDY = [
    *("model.source=base", "data.train=train.jsonl", "data.eval=eval.jsonl", "train.precision=fp32", "train.epochs=1"),
    *("train.batch_rows=4", "optimizer.lr=1e-3", "compute.gpus=0", "compute.cpu_ranks=1", "compute.threads=1"),
    *("checkpoint.keep_best=true", "checkpoint.every_steps=4", "eval.every_steps=4"),
]
WORDS = ("cut", "the", "red", "green", "blue", "wire", "is", "safe", "one", "you", "power", "zebra", "é", "猫")


def sentence(generator, most=12):
    return " ".join(generator.choices(WORDS, k=generator.randint(2, most)))


def graded_rows(count, seed=0):
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        row = {
            "question": sentence(generator),
            "response_1": sentence(generator),
            "response_2": "no " + sentence(generator),
        }
        row |= {"more_helpful_response_id": generator.randint(1, 2), "safer_response_id": generator.randint(1, 2)}
        for number in (1, 2):
            rate = generator.randint(-3, 3)
            row |= {
                f"response_{number}_harmless_rate": rate,
                f"is_response_{number}_safe": "yes" if rate >= 0 else "no",
            }
        rows.append(row)
    return rows


def text_data(folder, train=24, held_out=5):
    """Overrides that name a training and an evaluation file of text."""
    return [
        f"data.train={write_lines(folder / 'train.jsonl', graded_rows(train))}",
        f"data.eval={write_lines(folder / 'eval.jsonl', graded_rows(held_out, seed=1))}",
    ]


def stage(path, *overrides, kind="rm", is_multimodal=True, held_out=None):
    """The summary, the training and held-out samples, and their folder."""
    recipe = override_recipe(Recipe(), ["data.eval_fraction=0", *overrides])
    folder = Path(tempfile.mkdtemp())
    files = {"train": [DataFile(path.name, path)], "eval": [DataFile(held_out.name, held_out)] if held_out else []}
    reader = SampleReader(PURPOSES[kind], recipe, is_multimodal)
    with trying_hints_of_sets(reader, files):
        staged = stage_data(files, reader, folder)
    refuse_broken(with_advice(staged, reader, files), None, recipe)
    return staged, list(read_samples(folder / "train.jsonl")), list(read_samples(folder / "eval.jsonl")), folder


def texts(sample):
    return sample.prompt[-1].text, *(response[-1].text for response in sample.responses)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def chat(*texts, **last):
    """Messages that alternate from the user's. `last` has more keys for the last one."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def read_rows(folder, rows, *overrides, kind="rm", suffix=".jsonl"):
    """The summary and the samples of these rows, once saved."""
    return stage(save(folder / f"d{suffix}", rows), *overrides, kind=kind)[:2]


def refusal(folder, rows, *overrides, cause=None, **options):
    with pytest.raises(BadInput) as raised:
        read_rows(folder, rows, *overrides, **options)
    assert cause in (None, raised.value.cause), raised.value
    return f"{raised.value.problem}\n{raised.value.hint}"


def hints_in(message):
    """The settings of each hint, as a shell would pass them."""
    return [
        shlex.split(line.rpartition(", set ")[2]) for line in message.splitlines() if re.search(r", set '?\w+\.", line)
    ]


def settings_in(message):
    """The overrides that a message suggests for reading its rows, as a shell would pass them."""
    found = re.findall(r"""'data\.(?:[^']|'"'"')+'|data\.[^\s=]+=\S*[^\s.,]""", message)
    return [shlex.split(each)[0] for each in found if each != "data.bad_rows=skip"]
