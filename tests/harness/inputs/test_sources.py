"""Which files a source on disk names."""

import pytest

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from harness.data.staging import open_sources
from harness.inputs.data import open_data
from harness.report.terminal import PlainReporter
from tests.support.errors import refused

NAMES = ["data/a/train.parquet", "data/a/evaluation-0.parquet", "data/restraint/evaluation.parquet", "README.md"]


@pytest.mark.parametrize(
    ("split", "source", "names"),
    [
        ("train", "set", NAMES[:1]),
        ("eval", "set", NAMES[1:3]),
        ("train", "set:evaluation", NAMES[1:3]),
        ("train", "set/data/*/eval*.parquet", ["a/evaluation-0.parquet", "restraint/evaluation.parquet"]),
        ("train", "set/data/a/train.parquet", ["train.parquet"]),
        ("train", "set/data/restraint", ["evaluation.parquet"]),
    ],
)
def test_a_local_source(tmp_path, monkeypatch, split, source, names):
    root = tmp_path / "odd [name]: here"
    for name in NAMES:
        (root / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "set" / name).touch()
    monkeypatch.chdir(root)
    settings = override_recipe(Recipe(), [f"data.{split}={source}"]).data
    files = open_data(settings, split, PlainReporter()).files()
    assert [file.name for file in files] == names and all(file.path.exists() for file in files)
    with refused("no_such_split", "data.train", "tset"):
        open_data(override_recipe(Recipe(), ["data.train=set:tset"]).data, "train", PlainReporter())


def test_a_folder_never_mixes_splits_or_drops_a_shard_in_silence(tmp_path, capsys):
    for name in ("data.jsonl", "test.jsonl", "train-2.xlsx"):
        (tmp_path / name).touch()
    settings = override_recipe(Recipe(), [f"data.train={tmp_path}"]).data
    with refused("mixed_splits", "data.train", "test.jsonl"):
        open_data(settings, "train", PlainReporter())
    (tmp_path / "train-1.jsonl").touch()
    assert open_data(settings, "train", PlainReporter()).names == ["train-1.jsonl"]
    assert "leaves out 1 file in other formats: train-2.xlsx" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "source", "used", "left_out"),
    [
        (["a.xlsx", "b.jsonl.zst", "~$a.xlsx"], "", ["a.xlsx", "b.jsonl.zst"], None),
        (["a.xlsx", "~$a.xlsx"], "/*.xlsx", ["a.xlsx"], None),
        (["train.csv.xz", "test.csv.xz"], "", ["train.csv.xz"], None),
        (["data.csv", "data.xlsx", "~$data.xlsx"], "", ["data.csv"], "data.xlsx"),
        (["data.csv", "train.xlsx"], "", ["data.csv"], "train.xlsx"),
        (["train.jsonl.zst", "test.jsonl"], "", ["train.jsonl.zst"], None),
        (["train.csv", "extra.csv.bz2"], ":extra", ["extra.csv.bz2"], None),
    ],
)
def test_other_formats_count_only_where_there_is_no_other_file(tmp_path, capsys, files, source, used, left_out):
    for name in files:
        (tmp_path / name).touch()
    settings = override_recipe(Recipe(), [f"data.train={tmp_path}{source}"]).data
    assert open_data(settings, "train", PlainReporter()).names == used
    warning = capsys.readouterr().err
    assert f"leaves out 1 file in other formats: {left_out}" in warning if left_out else not warning


def test_a_file_that_is_left_out_for_its_format_must_be_a_copy_by_its_name(tmp_path):
    def used(source, **options):
        settings = override_recipe(Recipe(), [f"data.train={source}"]).data
        return open_sources(settings, tmp_path, PlainReporter(), **options)["train"].names

    for name in ("a.jsonl", "a.xlsx", "notes.txt"):
        (tmp_path / name).touch()
    assert used(tmp_path) == ["a.jsonl"]
    (tmp_path / "b.jsonl.zst").touch()
    with refused("mixed_formats", "data.train", "b.jsonl.zst"):
        used(tmp_path)
    assert used(f"{tmp_path}/*.jsonl*") == ["a.jsonl", "b.jsonl.zst"]
    assert used(tmp_path, recorded={"train": ["a.jsonl"]}) == ["a.jsonl"]
