import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.base.errors import BadInput
from harness.commands.archive import pack, restore, write_durably
from tests.support.command import scorewright
from tests.support.errors import refused
from tests.support.faults import flip_a_byte


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode & 0o100) if path.is_file() else None
        for path in folder.rglob("*")
    }


def fill(folder, sizes):
    (folder / "empty").mkdir(parents=True)
    for index, size in enumerate(sizes):
        path = folder / f"folder {index % 2}" / f"é{index}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(random.Random(index).randbytes(size))
        path.chmod(0o755 if index == 1 else 0o644)
    return folder


@given(st.lists(st.sampled_from([0, 1, 15, 16, 17, 32, 70]), max_size=6))
def test_any_folder_comes_back_as_it_was(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        source, archive, copy = fill(Path(scratch, "source"), sizes), Path(scratch, "archive"), Path(scratch, "copy")
        before = contents(source)
        assert len(pack(source, archive, part_bytes=16).parts) == -(-sum(sizes) // 16)
        restore(archive, copy)
        assert contents(copy) == contents(source) == before


@pytest.fixture
def archive(tmp_path):
    pack(fill(tmp_path / "source", [40, 40, 40]), tmp_path / "archive", part_bytes=16)
    return tmp_path / "archive"


def test_every_missing_or_damaged_part_is_named(archive, tmp_path):
    (archive / "part-000001").unlink()
    flip_a_byte(archive / "part-000006")
    with refused("damaged_parts", "part-000001", "part-000006"):
        restore(archive, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("path", ["../outside", "{}/outside", "a/../../outside", "", "."])
def test_a_manifest_cannot_write_outside_the_target(archive, tmp_path, path):
    manifest = json.loads((archive / "archive.json").read_text())
    manifest["files"][0]["path"] = path.format(tmp_path)
    (archive / "archive.json").write_text(json.dumps(manifest))
    with refused("bad_document", "files.0.path"):
        restore(archive, tmp_path / "copy")
    assert not (tmp_path / "outside").exists()


def test_other_folders_are_never_written_into(archive, tmp_path):
    for work, source, target in [
        (pack, "source", "source/inside"),
        (pack, "source", "archive"),
        (restore, "archive", "source"),
    ]:
        with pytest.raises(BadInput):
            work(tmp_path / source, tmp_path / target)


@pytest.mark.parametrize("command", [pack, restore])
def test_interrupted_work_goes_on_where_it_was(archive, tmp_path, monkeypatch, command):
    target, written, write = tmp_path / "again", [], write_durably

    def write_or_stop(path, temporary, chunks):
        written.append(path)
        if len(written) == 3:
            temporary.write_bytes(b"half")
            raise KeyboardInterrupt
        write(path, temporary, chunks)

    def work():
        return pack(tmp_path / "source", target, 16) if command is pack else restore(archive, target)

    monkeypatch.setattr("harness.commands.archive.write_durably", write_or_stop)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert not (target / "archive.json").exists()
    work()
    assert written[3] == written[2] and len(set(written)) == len(written) - 1
    assert contents(target) == contents(archive if command is pack else tmp_path / "source")


def test_a_real_deepspeed_checkpoint_is_described_and_its_pickles_are_not_run(one_rank, tmp_path):
    import deepspeed

    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    model = torch.nn.Linear(4, 4)
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    for _ in range(3):
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()
    engine.save_checkpoint(tmp_path, "last", client_state={"trap": MakesAFile()})
    report = json.loads(scorewright("archive", "inspect", tmp_path, "--json").stdout)
    assert (report["format"], report["step"], report["ranks"], report["deepspeed_version"]) == (
        "deepspeed",
        3,
        1,
        "0.16.2",
    )
    assert len(report["contents"]) == 4 and report["bytes"] == sum(
        path.stat().st_size for path in tmp_path.glob("last/*")
    )
    assert not (tmp_path / "ran").exists()
