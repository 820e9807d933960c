"""`bundle`, and `verify` and `replay` of what it makes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness.provenance.runs import find_receipt_folder
from harness.provenance.verify import verify
from tests.support.command import USERS_ENVIRONMENT, lines_of, record_of, scorewright, write_lines
from tests.support.data import STUDY
from tests.support.engines import own_engine
from tests.support.errors import assert_refused, refused
from tests.support.faults import flip_a_byte


def differences(bundle):
    return set(verify(find_receipt_folder(bundle), None, {}).differences)


def test_a_bundle_verifies_and_replays_with_its_recorded_source_once_all_else_is_gone(copy, tmp_path):
    bundle, key = tmp_path / "a [bundle]", shutil.copy(copy / "key.pub", tmp_path)
    said = scorewright("bundle", "run", "--without", "packages", "--out", bundle).stdout
    assert said.index("Total") < said.index("--without data") < said.index("Wrote")
    os.chdir(tmp_path)
    shutil.rmtree(copy)

    verified = json.loads(scorewright("verify", bundle, "--key", key, "--json").stdout)
    assert verified["signature"] == "good" and sum(name.startswith("pictures/") for name in verified["checked"]) == 32
    done = scorewright(
        "replay", bundle, "--source", "recorded", "--json", env={"SCOREWRIGHT_CACHE": tmp_path / "cache"}
    )
    found = json.loads(done.stdout)
    assert done.stderr.startswith("warning: --source runs the code")
    assert (found["verdict"], found["coverage"]["whole"], found["coverage"]["source"]) == (
        "identical",
        True,
        "recorded",
    )

    manifest = json.loads((bundle / "bundle.json").read_text())
    assert str(tmp_path) not in json.dumps(manifest)
    for name in (each for each in manifest["files"] if each != "receipt.json" and "eval-" not in each):
        flip_a_byte(bundle / name)
        assert differences(bundle), name
        flip_a_byte(bundle / name)
    (bundle / "inputs" / "added").touch()
    assert differences(bundle) == {"inputs/added"}
    (bundle / "bundle.json").unlink()
    with refused("incomplete_bundle", "bundle.json"):
        differences(bundle)


def test_private_data_can_be_left_out_and_is_then_asked_for(copy, tmp_path, tmp_path_factory):
    shutil.rmtree(copy / "pictures")
    (bundle := tmp_path / "bundle").symlink_to(tmp_path_factory.mktemp("disk"))
    done = scorewright("bundle", "run", "--without", "packages", "--out", bundle, "--json", expect=2)
    assert_refused(done, "changed_input", "pictures/train-0.png")
    assert not any(bundle.iterdir())
    made = json.loads(
        scorewright("bundle", "run", "--without", "data", "--without", "packages", "--out", bundle, "--json").stdout
    )
    assert made["left_out"] == ["data", "packages"] and made["bytes"] == sum(made["parts"].values())
    prompt = lines_of(copy / "train.jsonl")[1]["question"].encode()
    assert not any(prompt in path.read_bytes() for path in bundle.rglob("*.json*"))
    done = scorewright("replay", bundle, "--json", cwd=tmp_path, expect=2)
    assert_refused(done, "missing_input", "Add data.train=PATH data.eval=PATH to")
    assert_refused(scorewright("bundle", "run", "--out", bundle, "--json", expect=2), "output_exists")


@pytest.mark.slow
def test_a_bundle_takes_an_image_that_exists_and_never_builds_or_pulls_one(copy):
    with own_engine(with_hook=False) as (address, _):
        done = scorewright(
            "bundle", "run", "--runtime", "docker", "--dry-run", "--json", env={"DOCKER_HOST": address}, expect=3
        )
    assert_refused(done, "no_image", "scorewright image --runtime docker")


@pytest.mark.slow
def test_images_by_absolute_path_and_a_parent_run_travel_too(copy, tmp_path):
    rows = lines_of(copy / "train.jsonl")
    write_lines(
        copy / "train.jsonl", [row | ({"image": str(copy / row["image"])} if "image" in row else {}) for row in rows]
    )
    scorewright("train", "cm", *STUDY, "model.source=run", "--out", "child")
    scorewright("bundle", "child/model", "--without", "packages", "--out", tmp_path / "bundle")
    os.chdir(tmp_path)
    shutil.rmtree(copy)
    assert len(json.loads(scorewright("verify", "bundle", "--json").stdout)["chain"]) == 3
    assert scorewright("replay", "bundle").stdout.startswith("identical")
    scorewright("train", "cm", "--recipe", "bundle", "--out", "again")
    assert record_of(tmp_path / "again")["updates"] == record_of(tmp_path / "bundle")["updates"]


@pytest.mark.slow
def test_scorewright_installs_from_a_bundle_and_replays_it_with_an_empty_cache_and_no_network(study, tmp_path):
    """The commands are in docs/guides/verify-and-ship.md. The test downloads 4 GB and installs 8."""
    offline = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    if not shutil.which("ip") or subprocess.run([*offline, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare --net` and `ip`, to take the network away")
    script = f"""
        ip link set lo up
        {sys.executable} -m zipfile -e bundle/scorewright.zip scorewright
        {sys.executable} -m venv env
        env/bin/pip install --quiet --no-index --find-links bundle/wheels --require-hashes -r scorewright/pins/host.txt
        PYTHONPATH=scorewright env/bin/python -m harness replay bundle --json
    """
    try:
        scorewright("bundle", study / "run", "--out", tmp_path / "bundle")
        settings = {"PATH": USERS_ENVIRONMENT["PATH"], "HOME": str(tmp_path / "home")}
        done = subprocess.run(
            [*offline, "sh", "-ec", script], cwd=tmp_path, env=settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "Installing the training stack" in done.stderr
        assert (json.loads(done.stdout)["verdict"], json.loads(done.stdout)["coverage"]["whole"]) == ("identical", True)
    finally:
        for folder in ("bundle", "env", "home"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
