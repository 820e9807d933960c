"""However the data lies on disk, a bundle gives the same rows, images and names once the original is gone."""

import shutil
from types import SimpleNamespace

import pytest

from core.kinds import RM
from core.reading.reader import SampleReader
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.recipe.sources import anchor_source
from harness.commands.bundle import BundledInputs
from harness.data.staging import RecordedData, gather_data
from harness.host.cache import Cache
from harness.inputs.input import hashes_of, listed_files
from harness.receipts.record import RunRecord
from harness.receipts.statement import Receipt
from harness.report.reporter import QuietReporter
from tests.support.command import write_lines
from tests.support.data import graded_rows
from tests.support.models import noise_image

IMAGES = (
    "a.png",
    "./b.png",
    "sub/../c.png",
    "sub\\d.png",
    "../e.png",
    "../files/a.png",
    "../../../f.png",
    "{home}/g.png",
)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("set/rows [1].jsonl", ["set/rows [1].jsonl", "set/other.jsonl"]),
        ("set/*.jsonl", ["set/train.jsonl", "set/test.jsonl"]),
        ("set/*/rows.jsonl", ["set/b/rows.jsonl", "set/a/rows.jsonl", "set/a/other.jsonl"]),
        ("set", ["set/one.jsonl", "set/deep/two.jsonl"]),
        ("set:valid", ["set/train.jsonl", "set/valid-0.jsonl", "set/valid/part.jsonl"]),
    ],
)
def test_the_bundles_source_reads_as_the_original(tmp_path, monkeypatch, source, files):
    monkeypatch.setenv("SCOREWRIGHT_CACHE", str(tmp_path / "cache"))
    home, bundle = tmp_path / "original", tmp_path / "bundle"
    for seed, path in enumerate(home / "x" / "y" / name for name in files):
        (path.parent / "sub").mkdir(parents=True, exist_ok=True)
        named = [each.format(home=home) for each in IMAGES]
        for index, name in enumerate(named):
            (image := path.parent / name.replace("\\", "/")).parent.mkdir(exist_ok=True)
            noise_image(8, 8, 10 * seed + index).save(image)
        write_lines(
            path, [row | {"image": name} for row, name in zip(graded_rows(len(named), seed), named, strict=True)]
        )

    def read(source, recorded=None):
        recipe = override_recipe(Recipe(), [f"data.train={source}", "data.eval_fraction=0"])
        return recipe, gather_data(SampleReader(RM, recipe, True), tmp_path, cache, QuietReporter(), recorded)

    with Cache(tmp_path, QuietReporter()) as cache:
        recipe, original = read(home / "x" / "y" / source)
        receipt = Receipt(RM, recipe, RunRecord(legs=[]))
        receipt.add_inputs(listed_files(original.inputs))
        session = SimpleNamespace(run=SimpleNamespace(work=tmp_path), cache=cache, reporter=QuietReporter())
        inputs = BundledInputs(SimpleNamespace(receipt=receipt, moved_images={}), recipe, session)
        for name, item in inputs.data().items():
            assert (bundle / name).resolve().is_relative_to(bundle)
            (bundle / name).parent.mkdir(parents=True, exist_ok=True)
            item.write(bundle / name)
    for folder in (home, tmp_path / "cache"):
        shutil.rmtree(folder)

    moved = {
        file: {path: bundle / name for path, name in images.items()} for file, images in inputs.moved_images.items()
    }
    with Cache(tmp_path, QuietReporter()) as cache:
        _, found = read(anchor_source("data.train", inputs.sources["data.train"], bundle), RecordedData(receipt, moved))
    assert found.staged == original.staged and not found.staged.splits["train"].counts.broken
    assert list(hashes_of(found.inputs).items()) == list(hashes_of(original.inputs).items())
    assert {name.split("/")[0] for name in hashes_of(found.inputs)} == {"data", "pictures"}
