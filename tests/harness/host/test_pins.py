import json
import re
import shutil
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from core.base.package_versions import locked_versions, refuse_other_versions
from harness.host.paths import PINS
from harness.host.pins import built_in_manifests, find_manifest
from tests.support.command import ROOT, scorewright, sha256
from tests.support.data import text_data
from tests.support.errors import assert_refused, refused
from tests.support.faults import flip_a_byte

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
HOST = PROJECT["project"]["dependencies"]
RUNTIME = HOST + PROJECT["project"]["optional-dependencies"]["trainer"]
GROUPS = PROJECT["dependency-groups"]
LOCKS = {
    "host": HOST,
    "runtime": RUNTIME,
    "dev": RUNTIME + GROUPS["dev"],
    "bootstrap": GROUPS["bootstrap"],
    "build": GROUPS["build"] + PROJECT["build-system"]["requires"],
}


@pytest.mark.parametrize("name", LOCKS)
def test_each_lock_agrees_with_pyproject_and_the_others(name):
    lock = PINS / f"{name}.txt"
    versions, largest = locked_versions(lock), locked_versions(PINS / "dev.txt")
    for requirement in map(Requirement, LOCKS[name]):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier, "run `make lock`"
    assert all(largest.get(package, version) == version for package, version in versions.items())
    assert "://" not in lock.read_text()
    assert len(re.findall(r"^\w.*\\\n +--hash=sha256:", lock.read_text(), re.M)) == len(
        re.findall(r"^\w", lock.read_text(), re.M)
    )


def test_the_image_is_built_from_the_pins():
    dockerfile, base = (ROOT / "Dockerfile").read_text(), (PINS / "base-image").read_text().strip()
    assert re.fullmatch(r"nvidia/cuda:12\.8\.\S+@sha256:[0-9a-f]{64}", base)
    assert f"ARG BASE_IMAGE={base}\n" in dockerfile
    assert dockerfile.count("pip install") == dockerfile.count("--require-hashes") == 3
    assert "-r /opt/locks/runtime.txt" in dockerfile and "-r /opt/locks/transformers-5.txt" in dockerfile
    assert locked_versions(PINS / "transformers-5.txt")["transformers"] == "5.27.1"
    versions = locked_versions(PINS / "runtime.txt")
    assert [versions[name] for name in ("torch", "transformers", "deepspeed")] == ["2.10.0", "4.48.3", "0.16.2"]
    assert "torch" not in locked_versions(PINS / "host.txt")


def test_the_trainer_refuses_other_versions(tmp_path):
    (tmp_path / "lock.txt").write_text((PINS / "runtime.txt").read_text().replace("torch==2.10.0", "torch==2.9.0"))
    with refused("packages_differ", "torch is 2.10.0", "2.9.0"):
        refuse_other_versions(tmp_path / "lock.txt")


def test_a_known_model_finds_its_pin_only_at_its_revision():
    known = built_in_manifests("models")["smollm2-135m"]
    assert find_manifest("models", None, known.source.lower(), None) == known
    assert find_manifest("models", None, known.source, "another") is None


@pytest.fixture
def pinned(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "base")
    scorewright("pin", folder, "--out", tmp_path / "pin.json")
    assert json.loads((tmp_path / "pin.json").read_text())["files"] == {
        path.name: sha256(path) for path in folder.iterdir()
    }
    return folder, ["train", "rm", "model.source=base", "model.pin=pin.json", *text_data(tmp_path), "--cpu-ranks", "1"]


def test_one_flipped_byte_stops_the_run_before_anything_is_launched(pinned, tmp_path):
    folder, command = pinned
    weights = folder / "model.safetensors"
    good = sha256(weights)
    flip_a_byte(weights)
    done = scorewright(*command, "--json", cwd=tmp_path, expect=2)
    assert_refused(done, "pin_mismatch", str(weights), good, sha256(weights))
    assert "runtime" not in done.stderr and "Tokenizing" not in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda folder: (folder / "added_tokens.json").write_text("{}"), "added_tokens.json"),
    ],
)
def test_a_missing_or_added_file_stops_it_too(pinned, tmp_path, change, name):
    change(pinned[0])
    assert_refused(scorewright(*pinned[1], "--json", cwd=tmp_path, expect=2), "not_as_pinned", name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_data_is_held_to_a_pin_in_sha256sum_form(tmp_path, encoding):
    data = text_data(tmp_path)
    (tmp_path / "sums.sha256").write_text(f"{'0' * 64}  train.jsonl\r\n", encoding)
    done = scorewright("train", "rm", *data, "data.pin=sums.sha256", "--json", cwd=tmp_path, expect=2)
    assert_refused(done, "pin_mismatch", "train.jsonl")
