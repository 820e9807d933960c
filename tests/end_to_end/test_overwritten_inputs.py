"""A file that is overwritten after it was hashed changes no result, or stops the command by its name."""

import base64

import pytest

from tests.support.command import (
    evaluation_of,
    finish,
    lines_of,
    losses_of,
    processes_of,
    scorewright,
    sha256,
    start,
    wait_until,
)
from tests.support.data import STUDY
from tests.support.errors import assert_refused
from tests.support.faults import flip_a_byte, newest_checkpoint, ranks_of, wait_for_step
from tests.support.serving import serving

LONG = [
    *STUDY,
    "lora.rank=2",
    "train.max_steps=60",
    "data.limit_eval=4",
    "eval.every_steps=null",
    "checkpoint.every_steps=20",
]


def overwrite(*paths):
    for path in paths:
        with path.open("r+b") as file:
            file.write(b"\x3c" * path.stat().st_size)


@pytest.mark.slow
def test_a_scorer_overwritten_under_serve_changes_no_score(copy):
    row = lines_of(copy / "eval.jsonl")[0]
    image = "data:image/png;base64," + base64.b64encode((copy / row["image"]).read_bytes()).decode()
    with serving("run") as client:
        before = client.post("/v1/score", json=row | {"image": image}).json()
        overwrite(*(copy / "run" / "model").iterdir())
        assert client.post("/v1/score", json=row | {"image": image}).json() == before
        (copy / "run" / "model" / "model.safetensors").write_bytes(b"")
        assert client.post("/v1/score", json=row | {"image": image}).json() == before
    assert before["scores"] == pytest.approx(lines_of(copy / "run" / "eval_scores.jsonl")[0]["scores"], abs=1e-4)


def paused_at(step, run, process):
    wait_for_step(run, step, process)
    (rank,) = ranks_of(run)
    rank.suspend()
    assert not (run / "model").exists()
    return rank


@pytest.mark.slow
def test_a_base_model_data_and_images_overwritten_during_a_run_change_no_output(copy):
    scorewright("train", "cm", *LONG, "--out", "calm")
    process = start("train", "cm", *LONG, "--out", "disturbed", env={"SCOREWRIGHT_CACHE": copy / "cache"})
    rank = paused_at(2, copy / "disturbed", process)
    for path in copy.glob("cache/prepared/*/content/*"):  # as against a purge of scratch space
        path.touch()
    overwrite(*copy.glob("base/*"), *copy.glob("pictures/*"), *copy.glob("*.jsonl"))
    rank.resume()
    finish(process)
    calm, disturbed = (
        {
            path.relative_to(run): sha256(path)
            for path in (*run.glob("model/*"), *run.glob("adapter/*"))
            if path.name != "receipt.json"
        }
        for run in (copy / "calm", copy / "disturbed")
    )
    assert calm == disturbed and losses_of(copy / "calm") == losses_of(copy / "disturbed")
    assert evaluation_of(copy / "calm") == evaluation_of(copy / "disturbed")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_cut"), [("images.bin", False), ("train.arrow", False), ("train.arrow", True)])
def test_the_cached_rows_overwritten_during_a_run_stop_it_by_name(copy, tmp_path, name, is_cut):
    process = start("train", "cm", *LONG, "--out", "new", "--json", env={"SCOREWRIGHT_CACHE": tmp_path / "cache"})
    rank = paused_at(2, copy / "new", process)
    (path,) = tmp_path.glob(f"cache/prepared/*/content/{name}")
    path.write_bytes(b"") if is_cut else overwrite(path)
    rank.resume()
    assert_refused(finish(process, expect=2), "changed_file", str(path))
    assert not (copy / "new" / "model").exists()


def change_as_the_ranks_start(path, run, process):
    """This is after the harness's last look at the file, and seconds before the trainer reads it."""
    launcher = wait_until(lambda: processes_of(run, "train"), process)[0]
    launcher.suspend()
    flip_a_byte(path, 0.99)
    launcher.resume()
    return finish(process, expect=2)


@pytest.mark.slow
def test_a_base_model_or_a_checkpoint_overwritten_just_before_it_is_loaded_stops_the_run_by_name(copy):
    weights, run = copy / "base" / "model.safetensors", copy / "new"
    done = change_as_the_ranks_start(weights, run, start("train", "cm", *LONG, "--out", run, "--json"))
    assert_refused(done, "changed_file", str(weights))
    assert not (run / "metrics.jsonl").exists()

    flip_a_byte(weights, 0.99)
    process = start("resume", run)
    wait_for_step(run, 2, process)
    process.terminate()
    finish(process, expect=4)
    shard = newest_checkpoint(run) / "rank-0-00000.safetensors"
    done = change_as_the_ranks_start(shard, run, start("resume", run, "--json"))
    assert_refused(done, "changed_file", str(shard.relative_to(run)))
